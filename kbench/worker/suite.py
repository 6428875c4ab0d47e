"""The worker for an asv suite: it runs ordinary benchmarks and those of the harness."""

import contextlib
import cProfile
import dataclasses
import hashlib
import importlib
import io
import json
import marshal
import os
import pickle
import resource
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from asv_runner._aux import set_cpu_affinity_from_params
from asv_runner.discovery import disc_benchmarks, get_benchmark_from_name, list_benchmarks

from ..measure.deduplication import ExecutedCode
from ..model.arms import Arm
from ..system.ownership import Ownership
from ..system.processes import Refusal, Reply
from . import evidence, ordinary, tracing
from .base import NEEDS_THE_BUILD, Worker, threads_in_place
from .imports import Imports
from .preloading import Withhold
from .watching import OpenedFiles

PROFILE_SECONDS = 0.2
CACHE_FILE = "cache.pickle"  # asv's name for it.
SHARED_CACHES = ("KBENCH_DATA_CACHE", "JAX_COMPILATION_CACHE_DIR")


def _has_had_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt > 0
    return True


def _inputs_of_cache(folder: Path) -> Path:
    """Returns the file that lists what a `setup_cache` read. The folder is the benchmark's own."""
    return folder.with_suffix(".inputs")


class AsvWorker(Worker):
    """`caches` has the folder of each `setup_cache` that it needs, or why there is none."""

    def __init__(
        self,
        arm: Arm,
        scratch: Path,
        lap: int | None,
        *,
        attributes: Mapping[str, Any],
        root: str,
        ownership: Ownership,
        caches: Mapping[str, Reply] = MappingProxyType({}),
    ) -> None:
        super().__init__(arm, scratch, lap)
        self._root, self._caches = root, caches
        self._attributes = {key: x for key, x in attributes.items() if key != "cpu_affinity"}
        self._hook = Withhold(arm.withheld)
        self._instances: dict[Any, Any] = {}
        self._ordinary: dict[tuple[str, int], Any] = {}
        self._to_tear_down: list[Any] = []
        set_cpu_affinity_from_params(attributes)
        sys.meta_path.insert(0, self._hook)  # type: ignore[arg-type]
        self._scratch = scratch
        self._imports = Imports.of(arm, ownership)
        self._steer_imports()

    def _steer_imports(self) -> None:
        """Call it again after moving to another folder."""
        if self._imports and self._arm.built_packages:
            self._imports.steer(self._arm.built_packages)

    def _check_imports(self) -> None:
        if self._imports:
            self._imports.check()

    def _at_fixed_paths(self, opened: OpenedFiles, *own_folders: Path) -> list[Path]:
        of_the_commit = [self._arm.prefix.path] if self._arm.prefix else []
        # These caches name each file by its content.
        caches = (os.environ.get(name) for name in SHARED_CACHES)
        shared_safely = [Path(folder) for folder in caches if folder]
        return opened.at_fixed_paths([self._scratch, *own_folders, *of_the_commit, *shared_safely])

    def _benchmark(self, name: str, index: int) -> Any:
        benchmark = get_benchmark_from_name(self._root, name, self._attributes)
        benchmark.set_param_idx(index)
        return benchmark

    @contextlib.contextmanager
    def _without_the_build(self, name: str) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            if refusal.args[0] == NEEDS_THE_BUILD:  # Nothing hid it, so the next case starts clean.
                self._hook.asked = False
            raise
        finally:
            # Another process could have used the project unseen.
            if self._arm.withheld and (self._hook.asked or _has_had_children()):
                raise Refusal(NEEDS_THE_BUILD, name)

    @contextlib.contextmanager
    def _case(self, name: str, index: int) -> Any:
        """asv's object for the case, with the harness's instance if it has one."""
        with self._without_the_build(name):
            benchmark = self._ordinary.get((name, index)) or self._benchmark(name, index)
            params = tuple(benchmark._current_params)
            if params in benchmark._skip_tuples:
                raise Refusal("skipped", "it is in skip_params")
            if not hasattr(benchmark, "harness"):
                self._ordinary[name, index] = benchmark
                yield benchmark, None, params
                return
            own = benchmark.func.__self__
            instance = self._instances.setdefault((type(own), repr(params)), own)
            try:
                if not self._arm.withheld:
                    instance.device_count(*params)  # A case that this skips is spared the import.
                    # Before JAX starts, as in a user's program.
                    importlib.import_module("kbench.harness.library").import_libraries()
                yield benchmark, instance, params
            except NotImplementedError as skip:
                raise Refusal("skipped", str(skip)) from None

    def setup_cache(self, name: str, folder: Path) -> list[Path]:
        """Runs it in the folder, and returns the files that it has left at fixed paths."""
        os.chdir(folder)
        opened = OpenedFiles()
        with self._without_the_build(name):
            cache = get_benchmark_from_name(self._root, name).do_setup_cache()
        self._check_imports()
        fixed_paths = self._at_fixed_paths(opened, folder)
        _inputs_of_cache(folder).write_bytes(pickle.dumps(opened.inputs()))
        Path(CACHE_FILE).write_bytes(pickle.dumps(cache))
        return fixed_paths

    def _load_cache(self, benchmark: Any) -> None:
        if key := benchmark.setup_cache_key:
            if not (made := self._caches[key]).ok:
                raise Refusal(made.status, made.value)
            os.chdir(made.value)
            benchmark.set_cache(pickle.loads(Path(CACHE_FILE).read_bytes()))

    def _set_up(self, benchmark: Any, instance: Any, params: tuple[Any, ...]) -> None:
        """A harness class is set up once. An ordinary one is set up for each request."""
        self._load_cache(benchmark)
        if instance is None:
            return
        ordinary.run_setups(benchmark, (x for x in benchmark._setups if not hasattr(x, "__self__")))
        instance.before_case(benchmark.name.rpartition(".")[2], *params)
        if instance is benchmark.func.__self__:
            self._to_tear_down.append(benchmark)

    def load(self, name: str, index: int) -> None:
        """Imports what an ordinary case needs, which other processes may do at the same time."""
        with self._case(name, index):
            pass

    def open(self, name: str, index: int) -> dict[str, Any]:
        """Makes a timed case ready to be sampled."""
        with self._case(name, index) as (benchmark, instance, params):
            self._set_up(benchmark, instance, params)
            if instance is None:
                self._samplers[name, index] = ordinary.sampler(benchmark)
                return {"seconds": None, "repeat": None, "counts_its_samples": True}
            benchmark._load_vars()  # asv's -a, and whatever `setup` has set.
            sampler = instance.timed_sampler(name.rpartition(".")[2], *params)
            return self.opened(name, index, sampler, benchmark.repeat)

    def take_sample(
        self, name: str, index: int, calls: int, warm_up: int, round_: int
    ) -> dict[str, Any]:
        if (name, index) not in self._ordinary:
            return super().take_sample(name, index, calls, warm_up, round_)
        with self._without_the_build(name):
            with threads_in_place(round_):
                pass
            return self._samplers[name, index].take_sample()

    def read(self, name: str, index: int) -> Any:
        """The value of a case that is not timed."""
        with self._case(name, index) as (benchmark, instance, params):
            self._set_up(benchmark, instance, params)
            if instance is not None:
                benchmark.func = getattr(instance, name.rpartition(".")[2])
                return ordinary.value_of(benchmark.do_run())
            with ordinary.set_up(benchmark):
                return ordinary.value_of(benchmark.do_run())

    def _may_have_loaded_native_code(self) -> bool:
        with contextlib.suppress(OSError):
            return os.fsencode(self._arm.packages or "") in Path("/proc/self/maps").read_bytes()
        return True

    def programs(
        self, cases: Sequence[tuple[str, int]]
    ) -> tuple[ExecutedCode, list[tuple[str | None, bool]]]:
        """Lowers the cases, for deduplication.

        Returns the code of the build that ran meanwhile. For each case it also returns a digest of
        its program, and whether native code was loaded by then.
        """
        codes: set[Any] = set()
        digests: list[tuple[str | None, bool]] = []
        sys.settrace(lambda frame, *_: codes.add(frame.f_code))
        for name, index in cases:
            digests.append((None, True))
            with contextlib.suppress(Refusal, Exception), self._case(name, index) as case:
                _, instance, params = case
                text = instance.lowered_program(name.rpartition(".")[2], *params)
                text = text.replace(str(self._arm.packages), "")
                if "callback" not in text:  # A call back into Python could run any of the build.
                    program = hashlib.sha256(text.encode()).hexdigest()
                    digests[-1] = program, self._may_have_loaded_native_code()
        sys.settrace(None)
        if _has_had_children():
            raise Refusal("failed", "what another process ran is unknown")
        entered: dict[str, set[int]] = {}
        folder = f"{self._arm.packages}{os.sep}"
        for code in codes:
            if code.co_filename.startswith(folder):
                lines = entered.setdefault(code.co_filename.removeprefix(folder), set())
                lines.update([] if code.co_name == "<module>" else [code.co_firstlineno])
        return {name: frozenset(lines) for name, lines in entered.items()}, digests

    def profile(self, name: str, index: int) -> bytes:
        with self._case(name, index) as (benchmark, instance, params):
            if instance is None or benchmark.type != "time":
                self._set_up(benchmark, instance, params)
                with contextlib.nullcontext() if instance else ordinary.set_up(benchmark):
                    benchmark.do_profile("profile")
                return Path("profile").read_bytes()
        return self._profile_of_samples(name, index)

    def _profile_of_samples(self, name: str, index: int) -> bytes:
        self.open(name, index)
        deadline = time.monotonic() + PROFILE_SECONDS
        with cProfile.Profile() as profile:
            while time.monotonic() < deadline:
                self._samplers[name, index].sample()
        profile.create_stats()
        return marshal.dumps(profile.stats)

    def _is_timed(self, name: str, index: int) -> bool:
        with self._case(name, index) as (benchmark, _, _):
            return benchmark.type == "time"

    def _run_once(self, name: str, index: int) -> None:
        if not self._is_timed(name, index):
            self.read(name, index)
            return
        self.open(name, index)
        if (name, index) in self._ordinary:
            self._samplers[name, index].sample()

    def fixed_paths(self, name: str, index: int) -> list[Path]:
        """Returns the files that the case keeps between its turns, where every commit would."""
        opened = OpenedFiles()
        self.load(name, index)
        if (name, index) not in self._ordinary:  # An ordinary class is set up anew for each turn.
            self._run_once(name, index)
        return self._at_fixed_paths(opened)

    def inputs(self, name: str, index: int) -> list[Path]:
        """Runs the case once, and returns the files and folders that it read."""
        opened = OpenedFiles()
        self._run_once(name, index)
        paths = opened.inputs()
        for cache in self._caches.values():
            paths += pickle.loads(_inputs_of_cache(cache.value).read_bytes())
        return paths

    def run_for_evidence(self, name: str, index: int) -> None:
        self.load(name, index)
        with evidence.executables() as self._compiled, tracing.compiled_names() as self._jitted:
            self._run_once(name, index)

    @property
    def _own_folders(self) -> list[Path]:
        return [Path(self._root).parent]

    def evidence(self, name: str, index: int) -> evidence.Evidence:
        """What it took to run the case."""
        build = self._arm.packages
        project = self._arm.prefix.project if self._arm.prefix else ""
        places = evidence.Places(build, project, *self._own_folders)
        sampler = self._samplers.get((name, index))
        profiled = evidence.profile(sampler, places) if sampler else evidence.Evidence()
        libraries = evidence.loaded_libraries(build)  # Before asking for choices can load one.
        with self._case(name, index) as (_, instance, params):
            choices = instance.choices(*params) if instance else {}
        return dataclasses.replace(
            profiled,
            choices=choices,
            compiled=frozenset(self._jitted),
            programs=evidence.programs(self._compiled, places),
            libraries=libraries,
            packages=evidence.packages(),
        )

    def discover(self) -> list[dict[str, Any]]:
        """The suite's benchmarks, as asv lists them. A project may have only adapted files."""
        if not Path(self._root, "__init__.py").exists():
            return []
        list_benchmarks(self._root, listed := io.StringIO())
        return json.loads(listed.getvalue())

    def check(self) -> bool:
        """Whether all benchmarks pass `asv check`. Each prints its own complaints."""
        passed = [benchmark.check(self._root) for benchmark in disc_benchmarks(self._root)]
        return all(passed)

    def tear_down(self) -> int:
        """By now every import has happened, also one inside the timed call."""
        peak_bytes = super().tear_down()
        self._check_imports()
        return peak_bytes

    def _end_cases(self) -> None:
        while self._to_tear_down:
            self._to_tear_down.pop().do_teardown()
        self._ordinary.clear()
        self._instances.clear()
