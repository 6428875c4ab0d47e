"""The worker for an asv suite: it runs ordinary benchmarks and those of the harness."""

import contextlib
import dataclasses
import functools
import importlib
import io
import json
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from asv_runner._aux import set_cpu_affinity_from_params
from asv_runner.discovery import disc_benchmarks, get_benchmark_from_name, list_benchmarks

from ..model.cases import Benchmark, CaseKey
from ..model.endings import NEEDS_THE_BUILD, SKIPPED, Ending, Refusal
from ..model.evidence import Evidence, Recordings
from . import descendants, evidence, ordinary, recording, tracing
from .base import Worker, threads_in_place
from .imports import Imports
from .preloading import Withhold, import_suite
from .protocol import (
    Birth,
    Opened,
    Sampled,
    SuiteRequests,
    SuiteSetup,
    Turn,
    Watched,
    WatchedCase,
)
from .usage import Usage, calls_back
from .watching import OpenedFiles

CACHE_FILE = "cache.pickle"  # asv's name for it.
SHARED_CACHES = ("KBENCH_DATA_CACHE", "JAX_COMPILATION_CACHE_DIR")


def _inputs_of_cache(folder: Path) -> Path:
    """Returns the file that lists what a `setup_cache` read. The folder is the benchmark's own."""
    return folder.with_suffix(".inputs")


class Loaded(NamedTuple):
    """A case whose module has been imported."""

    benchmark: Any  # asv's object for it.
    instance: Any  # The harness's object. None: it is an ordinary benchmark.
    params: tuple[Any, ...]


class SuiteWorker(Worker, SuiteRequests):
    def __init__(self, setup: SuiteSetup, birth: Birth) -> None:
        super().__init__(birth, setup.quick)
        self._setup, self._root, self._scratch = setup, str(setup.root), birth.scratch
        self._attributes = dict(setup.attributes)
        self._attributes.pop("cpu_affinity", None)
        self._hook = Withhold(birth.arm.withheld)
        self._instances: dict[tuple[type, str], Any] = {}
        self._ordinary: dict[CaseKey, Any] = {}
        self._to_tear_down: list[Any] = []
        if setup.runs_large:
            os.environ.setdefault("KBENCH_LARGE", "1")
        set_cpu_affinity_from_params(setup.attributes)
        sys.meta_path.insert(0, self._hook)
        self._imports = Imports.of(birth.arm, setup.ownership)
        self._steer_imports()

    def _steer_imports(self) -> None:
        """Call it again after moving to another folder."""
        if self._imports and self._arm.built_packages:
            self._imports.steer(self._arm.built_packages)

    def _check_imports(self) -> None:
        if self._imports:
            self._imports.check()

    @contextlib.contextmanager
    def _without_the_build(self, name: str) -> Iterator[None]:
        """Refuses the request if it has tried to use a project that is withheld."""
        try:
            yield
        except Refusal as refusal:
            if refusal.ending.status == NEEDS_THE_BUILD:
                self._hook.asked = False  # Nothing hid it, so the next case starts clean.
            raise
        finally:
            if self._arm.withheld and (self._hook.asked or descendants.may_have_run_a_program()):
                raise Refusal(NEEDS_THE_BUILD, name)

    def _benchmark(self, case: CaseKey) -> Any:
        if case in self._ordinary:
            return self._ordinary[case]
        benchmark = get_benchmark_from_name(self._root, case.benchmark, self._attributes)
        benchmark.set_param_idx(case.index)
        return benchmark

    @contextlib.contextmanager
    def _loaded(self, case: CaseKey) -> Iterator[Loaded]:
        with self._without_the_build(case.benchmark):
            benchmark = self._benchmark(case)
            params = tuple(benchmark._current_params)
            if params in benchmark._skip_tuples:
                raise Refusal(SKIPPED, "it is in skip_params")
            if not hasattr(benchmark, "harness"):
                self._ordinary[case] = benchmark
                yield Loaded(benchmark, None, params)
                return
            # asv makes an instance for each series. Those of one class share the first.
            fresh = benchmark.func.__self__
            instance = self._instances.setdefault((type(fresh), repr(params)), fresh)
            try:
                if not self._arm.withheld:
                    instance.device_count(*params)  # A case that this skips is spared the import.
                    # Before JAX starts, as in a user's program.
                    importlib.import_module("kbench.harness.library").import_libraries()
                yield Loaded(benchmark, instance, params)
            except NotImplementedError as skip:
                raise Refusal(SKIPPED, str(skip)) from None

    def _load_cache(self, benchmark: Any) -> None:
        if not benchmark.setup_cache_key:
            return
        folder = self._setup.caches[benchmark.setup_cache_key]
        if isinstance(folder, Ending):
            raise Refusal(folder.status, folder.cause)
        os.chdir(folder)
        benchmark.set_cache(pickle.loads(Path(CACHE_FILE).read_bytes()))

    def _set_up(self, case: CaseKey, loaded: Loaded) -> None:
        """A harness class is set up once. An ordinary one is set up for each request."""
        benchmark, instance, params = loaded
        self._load_cache(benchmark)
        if instance is None:
            return
        of_the_module = [setup for setup in benchmark._setups if not hasattr(setup, "__self__")]
        ordinary.run_setups(benchmark, of_the_module)
        instance.before_case(case.method, *params)
        if instance is benchmark.func.__self__:
            self._to_tear_down.append(benchmark)

    def _end_cases(self) -> None:
        while self._to_tear_down:
            self._to_tear_down.pop().do_teardown()
        self._ordinary.clear()
        self._instances.clear()

    def tear_down(self) -> int:
        peak_bytes = super().tear_down()
        self._check_imports()  # By now every import has happened, also one inside the timed call.
        return peak_bytes

    # Listing the suite.

    def discover(self) -> list[Benchmark]:
        if not (self._setup.root / "__init__.py").exists():  # It has only adapted files.
            return []
        listing = io.StringIO()
        list_benchmarks(self._root, listing)
        return list(json.loads(listing.getvalue()))

    def check(self) -> bool:
        passed = [benchmark.check(self._root) for benchmark in disc_benchmarks(self._root)]
        return all(passed)

    # Measuring.

    def setup_cache(self, benchmark: str, folder: Path) -> list[Path]:
        os.chdir(folder)
        opened = OpenedFiles()
        with self._without_the_build(benchmark):
            cache = get_benchmark_from_name(self._root, benchmark).do_setup_cache()
        self._check_imports()
        fixed_paths = self._at_fixed_paths(opened, folder)
        _inputs_of_cache(folder).write_bytes(pickle.dumps(opened.inputs()))
        Path(CACHE_FILE).write_bytes(pickle.dumps(cache))
        return fixed_paths

    def load(self, case: CaseKey) -> None:
        with self._loaded(case):
            pass

    def open(self, case: CaseKey) -> Opened:
        with self._loaded(case) as loaded:
            self._set_up(case, loaded)
            if loaded.instance is None:
                self._samplers[case] = ordinary.sampler(loaded.benchmark)
                return Opened(counts_its_samples=True)
            loaded.benchmark._load_vars()  # asv's -a, and whatever `setup` has set.
            sampler = loaded.instance.timed_sampler(case.method, *loaded.params)
            return self._keep_open(case, sampler, loaded.benchmark.repeat)

    def take_sample(self, case: CaseKey, turn: Turn) -> Sampled:
        sampler = self._samplers[case]
        if not isinstance(sampler, ordinary.OrdinarySampler):
            return super().take_sample(case, turn)
        with self._without_the_build(case.benchmark):
            with threads_in_place(turn.round_number):
                pass
            return sampler.take_turn()

    def read(self, case: CaseKey) -> Any:
        with self._loaded(case) as loaded:
            self._set_up(case, loaded)
            benchmark = loaded.benchmark
            if loaded.instance is not None:
                benchmark.func = getattr(loaded.instance, case.method)
                return ordinary.value_of(benchmark.do_run())
            with ordinary.set_up(benchmark):
                return ordinary.value_of(benchmark.do_run())

    # Looking at a case, in a process that times nothing.

    def early_skips(self, cases: Sequence[CaseKey]) -> dict[CaseKey, Ending]:
        named, skips = functools.cache(get_benchmark_from_name), {}
        for case in cases:
            try:
                with self._without_the_build(case.benchmark):
                    benchmark = named(self._root, case.benchmark)
                    benchmark.set_param_idx(case.index)
                    benchmark.func.__self__.device_count(*benchmark._current_params)
            except NotImplementedError as skip:
                skips[case] = Ending(SKIPPED, str(skip))
            except (Refusal, Exception):  # Its own process will say what is wrong.
                continue
        return skips

    def watch(self, cases: Sequence[CaseKey], are_programs: bool) -> Watched:
        opened = OpenedFiles()
        usage = Usage(self._arm, opened)
        with usage.following_calls():
            seen = [self._watch(case, is_a_program=are_programs, usage=usage) for case in cases]
        if descendants.has_had_children():  # What another process ran is unknown.
            seen = [None for _ in cases]
        return usage.watched(seen, self._outside(opened))

    def _watch(self, case: CaseKey, is_a_program: bool, usage: Usage) -> WatchedCase | None:
        try:
            with self._loaded(case) as loaded:
                usage.end_the_import()
                program = ""
                if is_a_program:
                    program = loaded.instance.lowered_program(case.method, *loaded.params)
                    is_never_run = hasattr(loaded.benchmark.func, "depends_on")
                    if is_never_run or not calls_back(program):
                        return usage.of_a_case(program, was_run=False)
            self._run_once(case)
            return usage.of_a_case(program, was_run=True)
        except Refusal as refusal:
            return usage.of_a_skip() if refusal.ending.status == SKIPPED else None
        except Exception:
            return None

    def _outside(self, opened: OpenedFiles) -> list[Path]:
        return opened.outside([*self._arm.environments, *self._own_places])

    def files_of_the_suite(self) -> list[Path]:
        opened = OpenedFiles()
        import_suite(self._setup.root, self._arm.withheld)
        return self._outside(opened)

    def profile(self, case: CaseKey) -> bytes:
        with self._loaded(case) as loaded:
            benchmark, instance, _ = loaded
            if instance is None or benchmark.type != "time":
                self._set_up(case, loaded)
                with contextlib.nullcontext() if instance else ordinary.set_up(benchmark):
                    benchmark.do_profile("profile")
                return Path("profile").read_bytes()
        return self._profile_of_samples(case)

    def _profile_of_samples(self, case: CaseKey) -> bytes:
        self.open(case)
        return recording.python_profile(self._samplers[case])

    def _run_once(self, case: CaseKey) -> None:
        with self._loaded(case) as loaded:
            is_timed = loaded.benchmark.type == "time"
        if not is_timed:
            self.read(case)
            return
        self.open(case)
        if case in self._ordinary:  # Opening any other case has called it.
            self._samplers[case].sample()

    @property
    def _own_places(self) -> list[Path]:
        """Where this process may write without troubling another commit's."""
        of_the_commit = [self._arm.prefix.path] if self._arm.prefix else []
        # These caches name each file by its content.
        caches = (self._arm.variables.get(name) for name in SHARED_CACHES)
        return [self._scratch, *of_the_commit, *(Path(folder) for folder in caches if folder)]

    def _at_fixed_paths(self, opened: OpenedFiles, *own_folders: Path) -> list[Path]:
        return opened.at_fixed_paths([*own_folders, *self._own_places])

    def fixed_paths(self, case: CaseKey) -> list[Path]:
        opened = OpenedFiles()
        self.load(case)
        if case not in self._ordinary:  # An ordinary class is set up anew for each turn.
            self._run_once(case)
        return self._at_fixed_paths(opened)

    def inputs(self, case: CaseKey) -> list[Path]:
        opened = OpenedFiles()
        self._run_once(case)
        paths = opened.inputs()
        for folder in self._setup.caches.values():
            if isinstance(folder, Path):
                paths += pickle.loads(_inputs_of_cache(folder).read_bytes())
        return paths

    def run_for_evidence(self, case: CaseKey) -> None:
        self.load(case)
        with (
            evidence.executables() as self._compiled,
            evidence.own_lines_kept(self._places),
            tracing.compiled_names() as self._jitted,
        ):
            self._run_once(case)

    @property
    def _own_folders(self) -> list[Path]:
        return [self._setup.root.parent]

    @property
    def _places(self) -> evidence.Places:
        project = self._arm.prefix.project if self._arm.prefix else ""
        return evidence.Places(self._arm.packages, project, *self._own_folders)

    def recordings(self, case: CaseKey) -> Recordings:
        return evidence.recordings(self._samplers.get(case), self._compiled, self._places)

    def evidence(self, case: CaseKey) -> Evidence:
        places, sampler = self._places, self._samplers.get(case)
        profiled = evidence.profile(sampler, places) if sampler else Evidence()
        libraries = evidence.loaded_libraries(self._arm.packages)  # Asking for choices loads more.
        with self._loaded(case) as loaded:
            choices = loaded.instance.choices(*loaded.params) if loaded.instance else {}
        return dataclasses.replace(
            profiled,
            choices=choices,
            compiled=frozenset(self._jitted),
            programs=evidence.programs(self._compiled, places),
            libraries=libraries,
            handlers=evidence.handlers(sampler, self._compiled) if sampler and libraries else {},
            packages=evidence.packages(),
        )
