"""The adapter for pytest-benchmark. pytest runs the test, and only the fixture's loop is ours."""

import contextlib
import importlib
import io
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytest
from pytest_benchmark import plugin
from pytest_benchmark.fixture import BenchmarkFixture

from ...engine.blocks import USUAL_REPEAT
from ...system.processes import Refusal
from . import guest
from .configuration import Adapted

# A project's usual options turn on coverage, type checkers and other processes. Its settings may
# also name plugins that this environment lacks.
ARGS = (
    *("--override-ini=addopts=", "--override-ini=required_plugins="),
    *("--override-ini=strict_config=false", "--override-ini=strict_markers=false"),
    *("-Wignore::pytest.PytestWarning", "-pno:cacheprovider", "-pno:faulthandler"),
    *("--capture=no", "--quiet", "--no-header", "--no-summary", "--tb=native", "--benchmark-only"),
)
WALL_CLOCKS = (time.perf_counter, time.monotonic, time.time)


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


class _Fixture(BenchmarkFixture):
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
            return seconds

        for _ in range(given["warmup_rounds"]):
            one_round(iterations)
        is_by_the_wall = self._timer in WALL_CLOCKS
        rules = guest.Rules(exactly=(rounds, iterations), is_by_the_wall=is_by_the_wall)
        guest.sample_with(one_round, rules)
        if iterations > 1:  # A loop keeps no result.
            one_round(1)
        return results[0]


def _listed(item: Any) -> guest.Listed:
    names = [x.name for x in item.listchain() if isinstance(x, pytest.Class)]
    argument = item.callspec.id if hasattr(item, "callspec") else ""
    options = _options(item)
    meaning = getattr(options.get("timer"), "__name__", ""), bool(options.get("disable_gc"))
    function, code = ".".join([*names, item.originalname]), guest.source_of(item.function)
    return guest.Listed(str(item.path), function, argument, code, repr(meaning))


class _Session:
    """A plugin that runs the one test that is `wanted`, or none, and keeps how it ended."""

    def __init__(self, wanted: tuple[str, str] | None) -> None:
        self._wanted, self.found = wanted, list[guest.Listed]()
        self.ending: Refusal | None = None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        marked = {x: _listed(x) for x in items if "benchmark" in getattr(x, "fixturenames", ())}
        self.found = list(marked.values())
        items[:] = [item for item, x in marked.items() if (x.function, x.argument) == self._wanted]
        del items[1:]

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

    def run(self, adapted: Adapted, files: Sequence[Path]) -> None:
        for name in ("PYTEST_ADDOPTS", "PYTEST_XDIST_WORKER"):  # Either can turn benchmarks off.
            os.environ.pop(name, None)
        plugin.BenchmarkFixture = _Fixture  # type: ignore[misc]
        sys.path.insert(0, str(adapted.home))  # As `python -m pytest` does.
        args = [*ARGS, f"--benchmark-storage={tempfile.mkdtemp()}", *_import_mode(files)]
        with contextlib.redirect_stderr(errors := io.StringIO()):  # Such as a conftest's.
            status = pytest.main([*args, *adapted.pytest_args, *map(str, files)], [self])
        print(errors.getvalue(), end="", file=sys.stderr)
        if self.ending:
            raise self.ending
        if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            raise Refusal("failed", errors.getvalue() or f"pytest ended with {status!r}")


def _import_mode(files: Sequence[Path]) -> Iterator[str]:
    """A test inside the project's package is the working tree's, and the package the commit's."""
    for file in files:
        inside = itertools.takewhile(lambda x: (x / "__init__.py").exists(), file.parents)
        top = [file, *inside][-1]
        spec = find_spec(top.name) if top != file and top.name.isidentifier() else None
        if spec and spec.origin and not Path(spec.origin).is_relative_to(top):
            importlib.import_module(top.name)
            yield "--import-mode=importlib"


def listed(adapted: Adapted, files: Sequence[Path]) -> list[guest.Listed]:
    (session := _Session(None)).run(adapted, files)
    return session.found


def run(adapted: Adapted, file: Path, function: str, argument: str) -> None:
    _Session((function, argument)).run(adapted, [file])
