"""The adapter for pytest-benchmark. pytest runs the test, and only the fixture's loop is ours."""

import contextlib
import importlib
import io
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from pytest_benchmark import plugin
from pytest_benchmark.fixture import BenchmarkFixture

from ...model.adapters import ASKS_BY_NAME
from ...model.endings import Refusal
from ...model.sampling import USUAL_REPEAT
from ..protocol import AdaptedSetup
from ..values import digest
from . import guest

# A project's usual options turn on coverage, type checkers and other processes. Its settings may
# also name plugins that this environment lacks.
ARGS = (
    *("--override-ini=addopts=", "--override-ini=required_plugins="),
    *("--override-ini=strict_config=false", "--override-ini=strict_markers=false"),
    *("-Wignore::pytest.PytestWarning", "-pno:faulthandler"),
    *("--capture=no", "--quiet", "--no-header", "--no-summary", "--tb=native", "--benchmark-only"),
)
WALL_CLOCKS = (time.perf_counter, time.monotonic, time.time)
NEVER_ASKS = "it never asks for the benchmark fixture, so pytest-benchmark would time nothing"


def _options(item: Any) -> dict[str, Any]:
    return dict(marker.kwargs) if (marker := item.get_closest_marker("benchmark")) else {}


def _untimed(function: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """What JAX traces under this name is no cause of a slowdown."""
    return function and function(*args, **kwargs)


class _NoStats:
    """pytest-benchmark's own statistics, which a test may read after its loop."""

    def __getattr__(self, name: str) -> Any:
        raise guest.refuse("benchmark.stats")

    __getitem__ = __getattr__


class _Fixture(BenchmarkFixture):  # type: ignore[misc]
    def __init__(self, node: Any, **options: Any) -> None:
        super().__init__(node, **options)
        self._marked, self.stats = _options(node), _NoStats()

    def _raw(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        marked, (least, _, seconds) = self._marked, USUAL_REPEAT
        limits = marked.get("min_rounds", least), sys.maxsize, marked.get("max_time", seconds)
        rules = guest.Rules(
            limits if marked.keys() & {"min_rounds", "max_time"} else None,
            warm_up_seconds=self._max_time if self._warmup else 0.0,
            is_by_the_wall=self._timer in WALL_CLOCKS,
        )
        runner = self._make_runner(function, args, kwargs)
        guest.sample_with(lambda calls: runner(range(calls)), rules)
        return function(*args, **kwargs)

    def _raw_pedantic(self, target: Callable[..., Any], **given: Any) -> Any:
        rounds, iterations, setup = given["rounds"], given["iterations"], given["setup"]
        if min(rounds, iterations) < 1 or (setup and iterations > 1):
            return super()._raw_pedantic(target, **given)  # It says what is wrong.
        results = [None]

        def one_round(calls: int) -> float:
            made = _untimed(setup)
            if made and (given["args"] or given["kwargs"]):
                raise TypeError("pedantic got arguments both from `setup` and from its caller")
            args, kwargs = made or (given["args"], given["kwargs"] or {})
            runner = self._make_runner(target, args, kwargs)
            seconds, results[0] = runner(None) if calls == 1 else (runner(range(calls)), None)
            _untimed(given.get("teardown"), *args, **kwargs)
            return float(seconds)

        for _ in range(given["warmup_rounds"]):
            one_round(iterations)
        is_by_the_wall = self._timer in WALL_CLOCKS
        rules = guest.Rules(exactly=(rounds, iterations), is_by_the_wall=is_by_the_wall)
        guest.sample_with(one_round, rules)
        if iterations > 1:  # A loop keeps no result.
            one_round(1)
        return results[0]


def _meaning(item: Any) -> str:
    """Returns the options that change what is timed, from the marker or else from the flags."""
    flags, marked = item.config._benchmarksession.options, _options(item)
    timer = marked.get("timer")
    if not timer and flags["timer"].target is not time.perf_counter:
        timer = flags["timer"].target
    disables_gc = bool(marked.get("disable_gc", flags["disable_gc"]))
    meaning: tuple[Any, ...] = getattr(timer, "__name__", ""), disables_gc
    if flags["warmup"] and "warmup" not in marked:
        meaning += ("warmup",)
    return repr(meaning)


def _function(item: Any) -> str:
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return ".".join([*classes, item.originalname])


def _argument(item: Any) -> str:
    return item.callspec.id if hasattr(item, "callspec") else ""


def _values(item: Any) -> str:
    is_parametrized = hasattr(item, "callspec")
    return digest(item.callspec.params, item.callspec.id) if is_parametrized else ""


def _listed(item: Any) -> guest.Listed:
    where = str(item.path), _function(item), _argument(item)
    code = guest.source_of(item.function)
    return guest.Listed(*where, code, _meaning(item), values=_values(item))


def _may_ask_by_name(item: Any) -> bool:
    """Returns whether the test or a fixture of its may call `getfixturevalue("benchmark")`."""
    if "request" in item._fixtureinfo.argnames:  # It may hand that to a helper.
        is_marked = item.get_closest_marker("benchmark")
        if is_marked or ASKS_BY_NAME.search(item.path.read_text("utf-8", errors="replace")):
            return True
    fixtures = itertools.chain.from_iterable(item._fixtureinfo.name2fixturedefs.values())
    sources = (
        guest.source_of(fixture.func) for fixture in fixtures if "request" in fixture.argnames
    )
    return any(map(ASKS_BY_NAME.search, sources))


def _is_a_benchmark(item: Any) -> bool:
    if not isinstance(item, pytest.Function):
        return False
    is_declared = "benchmark" in item.fixturenames or item.get_closest_marker("benchmark")
    return bool(is_declared) or _may_ask_by_name(item)


class _Wanted(NamedTuple):
    function: str
    argument: str
    values: str

    def among(self, items: Sequence[Any]) -> list[Any]:
        """Returns its item, if there is one.

        An id such as `shape0` is a position. If the parameters come from the project, the same
        values may have another id at this commit.
        """
        cases = [item for item in items if _function(item) == self.function]
        named = [item for item in cases if _argument(item) == self.argument][:1]
        if not self.values or (named and _values(named[0]) == self.values):
            return named
        return [item for item in cases if _values(item) == self.values][:1] or named


class _Session:
    """A plugin that runs the one test that is `wanted`, or lists all, and keeps how it ended."""

    def __init__(self, wanted: _Wanted | None) -> None:
        self._wanted, self.found = wanted, list[guest.Listed]()
        self._must_ask_by_name = False
        self.ending: Refusal | None = None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        benchmarks = list(filter(_is_a_benchmark, items))
        if not self._wanted:
            self.found = list(map(_listed, benchmarks))
        items[:] = self._wanted.among(benchmarks) if self._wanted else []
        if items and "benchmark" not in items[0].fixturenames:
            self._let_it_ask_by_name(items[0])

    def _let_it_ask_by_name(self, item: Any) -> None:
        """pytest-benchmark has marked it to be skipped, as a test that is no benchmark."""
        if not _may_ask_by_name(item):
            self.ending = Refusal("skipped", NEVER_ASKS)
            return
        self._must_ask_by_name = True
        for marker in list(item.own_markers):
            if "--benchmark-only" in str(marker.kwargs.get("reason")):
                item.own_markers.remove(marker)

    def pytest_fixture_setup(self, fixturedef: Any) -> None:
        if fixturedef.argname == "benchmark":
            self._must_ask_by_name = False

    def pytest_collection_finish(self, session: Any) -> None:
        if self._wanted and session.items:
            guest.imported()
        elif self._wanted:
            self.ending = self.ending or Refusal("skipped", "pytest does not collect it here")

    def _note(self, report: Any) -> None:
        if report.failed:
            self.ending = self.ending or Refusal("failed", report.longreprtext)
        elif report.skipped and self._wanted:
            why = getattr(report, "wasxfail", None)
            reason = f"it is expected to fail: {why}" if why is not None else report.longrepr[2]
            self.ending = self.ending or Refusal("skipped", reason.removeprefix("Skipped: "))

    def pytest_collectreport(self, report: Any) -> None:
        self._note(report)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._note(report)

    def pytest_runtest_makereport(self, call: Any) -> None:
        if call.excinfo and isinstance(call.excinfo.value, Refusal):
            self.ending = self.ending or call.excinfo.value

    def run(self, adapted: AdaptedSetup, files: Sequence[Path]) -> None:
        for name in ("PYTEST_ADDOPTS", "PYTEST_XDIST_WORKER"):  # Either can turn benchmarks off.
            os.environ.pop(name, None)
        plugin.BenchmarkFixture = _Fixture
        sys.path.insert(0, str(adapted.home))  # As `python -m pytest` does.
        if any(arg.endswith("importlib") for arg in adapted.pytest_args):
            _import_packages_above(files)
        scratch = tempfile.mkdtemp()  # No commit may find what another has left.
        args = [*ARGS, f"--benchmark-storage={scratch}/storage", f"--basetemp={scratch}/tmp"]
        args.append(f"--override-ini=cache_dir={scratch}/cache")
        with contextlib.redirect_stderr(errors := io.StringIO()):  # Such as a conftest's.
            status = pytest.main([*args, *adapted.pytest_args, *map(str, files)], [self])
        print(errors.getvalue(), end="", file=sys.stderr)
        if self.ending:
            raise self.ending
        if self._must_ask_by_name:
            raise Refusal("skipped", NEVER_ASKS)
        if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            raise Refusal("failed", errors.getvalue() or f"pytest ended with {status!r}")


def _import_packages_above(files: Sequence[Path]) -> None:
    """Imports them first. In `importlib` mode pytest would take them from the working tree."""
    for file in files:
        packages = list(
            itertools.takewhile(lambda folder: (folder / "__init__.py").exists(), file.parents)
        )
        if packages and packages[-1].name.isidentifier() and find_spec(packages[-1].name):
            importlib.import_module(".".join(folder.name for folder in reversed(packages)))


def listed(adapted: AdaptedSetup, files: Sequence[Path]) -> list[guest.Listed]:
    (session := _Session(None)).run(adapted, files)
    return session.found


def run(adapted: AdaptedSetup, file: Path, function: str, argument: str, values: str) -> None:
    _Session(_Wanted(function, argument, values)).run(adapted, [file])
