"""What runs in asv's environments: a server imports the suite, and its forks measure.

The server never imports the project. So one server can fork for every build, and all the processes
of a set start from the same address layout and hash seed, whose bias then cancels.
"""

import contextlib
import cProfile
import fcntl
import gc
import hashlib
import importlib
import io
import json
import marshal
import math
import os
import pickle
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from asv_runner._aux import set_cpu_affinity_from_params, update_sys_path
from asv_runner.benchmarks._maxrss import get_maxrss
from asv_runner.benchmarks.mark import SkipNotImplemented
from asv_runner.discovery import get_benchmark_from_name, list_benchmarks

from ..causes import evidence
from ..measure.builds import Footprint, Side
from ..measure.processes import Child, Refusal, prepend
from ..measure.sampling import Sampling, heap_padding
from ..measure.trials import NEEDS_THE_BUILD

PROFILE_SECONDS = 0.2


class _Withhold:
    """An import hook that refuses the project, and remembers that it was asked."""

    def __init__(self, packages: Sequence[str]) -> None:
        self._packages, self.asked = packages, False

    def find_spec(self, name: str, *_: Any) -> None:
        if name in self._packages:
            self.asked = True
            raise Refusal(NEEDS_THE_BUILD, name)


def import_suite(root: str, withheld: Sequence[str]) -> None:
    """Imports the modules that can do without the project. Any other is left to the forks."""
    update_sys_path(root)
    suite = Path(root)
    for path in sorted(suite.rglob("*.py"), key=lambda path: path.with_suffix("").parts):
        if not (path.parent / "__init__.py").exists():
            continue
        name = ".".join(path.relative_to(suite.parent).with_suffix("").parts)
        before, hook = set(sys.modules), _Withhold(withheld)
        sys.meta_path.insert(0, hook)  # type: ignore[arg-type]
        with contextlib.suppress(Refusal, Exception):  # Its own cases will report the error.
            importlib.import_module(name.removesuffix(".__init__"))
        sys.meta_path.remove(hook)  # type: ignore[arg-type]
        if hook.asked:
            for module in sorted(sys.modules.keys() - before, reverse=True):
                if module.partition(".")[0] == suite.name:
                    parent, _, child = module.rpartition(".")
                    vars(sys.modules.get(parent, hook)).pop(child, None)
                    del sys.modules[module]


def _has_had_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt > 0
    return True


class _Ordinary:
    """Samples an ordinary asv benchmark by asv's own rules, one sample at a time."""

    def __init__(self, benchmark: Any) -> None:
        self._benchmark = benchmark

    @property
    def number(self) -> int:
        return self._benchmark.number

    def sample(self) -> float:
        self._benchmark.repeat, self._benchmark.min_run_count = 1, 1
        result = self._benchmark.do_run()
        # asv reads these anew after each `setup`.
        settled = {"number": result["number"], "warmup_time": 0}
        self._benchmark._attr_sources.insert(0, type("Settled", (), settled))
        self._benchmark._load_vars()
        return result["samples"][0]


class Worker(Sampling):
    """One process of a set."""

    def __init__(
        self,
        side: Side,
        attributes: Mapping[str, Any],
        root: str,
        scratch: Path,
        caches: Path,
        lap: int,
    ) -> None:
        super().__init__()
        self._padding = heap_padding(lap)
        self._root, self._side, self._caches = root, side, caches
        self._attributes = {key: x for key, x in attributes.items() if key != "cpu_affinity"}
        self._hook = _Withhold(side.withheld)
        self._instances: dict[Any, Any] = {}
        self._to_tear_down: list[Any] = []
        set_cpu_affinity_from_params(attributes)
        os.chdir(tempfile.mkdtemp(dir=scratch))
        sys.meta_path.insert(0, self._hook)  # type: ignore[arg-type]
        if side.commit:
            os.environ["ASV_COMMIT"] = side.commit
        if side.build:
            sys.path.insert(0, str(side.build))
            os.environ["PYTHONPATH"] = prepend(side.build, os.environ["PYTHONPATH"])

    @contextlib.contextmanager
    def _case(self, name: str, index: int) -> Any:
        """asv's object for the case, with the harness's instance if it has one."""
        benchmark = get_benchmark_from_name(self._root, name, self._attributes)
        benchmark.set_param_idx(index)
        params, instance = tuple(benchmark._current_params), None
        if params in benchmark._skip_tuples:
            raise Refusal("skipped", "it is in skip_params")
        if hasattr(benchmark, "harness"):
            own = benchmark.func.__self__
            instance = self._instances.setdefault((type(own), repr(params)), own)
        try:
            if instance is not None and not self._side.withheld:
                instance.device_count(*params)  # A case that this skips is spared the import.
                # Before JAX starts, as in a user's program.
                importlib.import_module("kbench.harness.library").import_libraries()
            yield benchmark, instance, params
        except Refusal as refusal:
            if refusal.args[0] == NEEDS_THE_BUILD:  # Nothing hid it, so the next case starts clean.
                self._hook.asked = False
            raise
        except SkipNotImplemented as skip:
            raise Refusal("skipped", str(skip)) from None
        except NotImplementedError as skip:
            if instance is None:
                raise
            raise Refusal("skipped", str(skip)) from None
        finally:
            # Another process could have imported the project unseen.
            if self._side.withheld and (self._hook.asked or _has_had_children()):
                raise Refusal(NEEDS_THE_BUILD, name)

    def _load_cache(self, benchmark: Any) -> None:
        """`setup_cache` runs once for each build, in a process of its own."""
        key = repr((self._side.runtime, self._side.build, benchmark.setup_cache_key))
        folder = self._caches / hashlib.sha256(key.encode()).hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
        with open("cache.pickle", "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not os.fstat(file.fileno()).st_size:
                with contextlib.closing(Child.forked(lambda: benchmark)) as child:
                    if not (reply := child.ask(None, "do_setup_cache")).ok:
                        raise Refusal(reply.status, reply.value)
                pickle.dump(reply.value, file)
        benchmark.set_cache(pickle.loads(Path("cache.pickle").read_bytes()))

    def _set_up(self, benchmark: Any, instance: Any, params: tuple[Any, ...]) -> None:
        if benchmark.setup_cache_key:
            self._load_cache(benchmark)
        try:
            for setup in benchmark._setups:
                if instance is None or getattr(setup, "__self__", None) is None:
                    setup(*benchmark._build_params())
        except NotImplementedError as skip:
            raise Refusal("skipped", str(skip) or "it gave no reason") from None
        if instance is not None:
            instance.before_case(benchmark.name.rpartition(".")[2], *params)
        if instance in (None, getattr(benchmark.func, "__self__", None)):
            self._to_tear_down.append(benchmark)

    def open(self, name: str, index: int) -> dict[str, Any]:
        """Sets a timed case up."""
        with self._case(name, index) as (benchmark, instance, params):
            self._set_up(benchmark, instance, params)
            benchmark._load_vars()  # asv's -a, and whatever `setup` has set.
            repeat = benchmark.repeat
            if instance is None:
                sampler = _Ordinary(benchmark)
            else:
                sampler = instance.timed_sampler(name.rpartition(".")[2], *params)
            return self.opened(name, index, sampler, repeat)

    def read(self, name: str, index: int) -> Any:
        """The value of a case that is not timed."""
        with self._case(name, index) as (benchmark, instance, params):
            self._set_up(benchmark, instance, params)
            if instance is not None:
                benchmark.func = getattr(instance, name.rpartition(".")[2])
            value = benchmark.do_run()
        if isinstance(value, dict) and "samples" in value:
            value = statistics.median(value["samples"])
        value = value.item() if hasattr(value, "item") else value
        if value is None:
            raise Refusal("failed", "ValueError: it returned None")
        if isinstance(value, float) and math.isnan(value):
            raise Refusal("skipped", "its value is NaN")
        return value

    def _may_have_loaded_native_code(self) -> bool:
        with contextlib.suppress(OSError):
            return os.fsencode(self._side.build or "") in Path("/proc/self/maps").read_bytes()
        return True

    def programs(
        self, cases: Sequence[tuple[str, int]]
    ) -> tuple[Footprint, list[tuple[str | None, bool]]]:
        """All that ran of the build to import and lower. And for each case, a digest of its program
        and whether native code was loaded by then."""
        codes: set[Any] = set()
        digests: list[tuple[str | None, bool]] = []
        sys.settrace(lambda frame, *_: codes.add(frame.f_code))
        for name, index in cases:
            digests.append((None, True))
            with contextlib.suppress(Refusal, Exception), self._case(name, index) as case:
                _, instance, params = case
                text = instance.lowered_program(name.rpartition(".")[2], *params)
                text = text.replace(str(self._side.build), "")
                if "callback" not in text:  # A call back into Python could run any of the build.
                    program = hashlib.sha256(text.encode()).hexdigest()
                    digests[-1] = program, self._may_have_loaded_native_code()
        sys.settrace(None)
        if _has_had_children():
            raise Refusal("failed", "what another process ran is unknown")
        entered: dict[str, set[int]] = {}
        folder = f"{self._side.build}{os.sep}"
        for code in codes:
            if code.co_filename.startswith(folder):
                lines = entered.setdefault(code.co_filename.removeprefix(folder), set())
                lines.update([] if code.co_name == "<module>" else [code.co_firstlineno])
        return {name: frozenset(lines) for name, lines in entered.items()}, digests

    def profile(self, name: str, index: int) -> bytes:
        with self._case(name, index) as (benchmark, instance, params):
            if instance is None or benchmark.type != "time":
                self._set_up(benchmark, instance, params)
                benchmark.do_profile("profile")
                return Path("profile").read_bytes()
        self.open(name, index)
        deadline = time.monotonic() + PROFILE_SECONDS
        with cProfile.Profile() as profile:
            while time.monotonic() < deadline:
                self._samplers[name, index].sample()
        profile.create_stats()
        return marshal.dumps(profile.stats)

    def run_for_evidence(self, name: str, index: int) -> None:
        with self._case(name, index) as (benchmark, _, _):
            is_timed = benchmark.type == "time"
        with evidence.executables() as self._compiled:
            (self.open if is_timed else self.read)(name, index)

    def evidence(self, name: str, index: int) -> evidence.Evidence:
        """What it took to run the case."""
        build, places = self._side.build, evidence.Places(self._side.build, Path(self._root).parent)
        sampler = self._samplers.get((name, index))
        seconds, functions = evidence.profile(sampler, places) if sampler else (0.0, {})
        libraries = evidence.loaded_libraries(build)  # Before asking for choices can load one.
        with self._case(name, index) as (_, instance, params):
            choices = instance.choices(*params) if instance else {}
        return evidence.Evidence(
            choices,
            evidence.programs(self._compiled, places),
            functions,
            seconds,
            libraries,
            evidence.packages(),
        )

    def discover(self) -> list[dict[str, Any]]:
        """The suite's benchmarks, as asv lists them."""
        list_benchmarks(self._root, listed := io.StringIO())
        return json.loads(listed.getvalue())

    def release(self) -> None:
        """Ends the cases that are open, and frees what they hold."""
        self.tear_down()
        self._samplers.clear()
        self._instances.clear()
        gc.collect()

    def startup(self) -> float:
        return getattr(sys.modules.get("kbench.harness.devices"), "startup_seconds", 0.0)

    def tear_down(self) -> int:
        """Returns the most memory that this process has held."""
        while self._to_tear_down:
            self._to_tear_down.pop().do_teardown()
        return get_maxrss()
