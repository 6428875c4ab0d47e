"""The pool of workers for an asv suite."""

import contextlib
import functools
import shutil
import subprocess
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import MachineTrouble
from ..model.arms import Arm
from ..model.cases import Case
from ..model.endings import Ending
from ..project import suite_sources
from ..system import hardware
from ..system.digests import digest
from ..worker.protocol import AdaptedSetup, SuiteRequests, SuiteSetup
from ..worker.start import preload_suite, suite_worker
from .children import SERVER_SECONDS, Child, Process, Refusing
from .fixed_paths import FixedPaths, commit_of
from .footprint_cache import FootprintCache, surroundings
from .footprints import FootprintStore
from .host import Workers
from .pool import SERVERS, Pool
from .substitution import Substituting
from .suite import Suite

SECONDS_TO_START = 300


@functools.cache
def require_the_accelerator(python: str, variables: frozenset[tuple[str, str]]) -> None:
    """Stops the run where JAX, in any kind of environment, would not start on the device."""
    if (platform := dict(variables).get("KBENCH_DEVICE", "cpu")) == "cpu":
        return
    command = [python, "-c", "import jax; assert jax.default_backend() != 'cpu', jax.devices()"]
    options: dict[str, Any] = {"capture_output": True, "text": True, "errors": "replace"}
    try:
        done = subprocess.run(command, env=dict(variables), timeout=SECONDS_TO_START, **options)
        if not done.returncode:
            return
        cause = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
    except subprocess.TimeoutExpired:
        cause = f"it was still waiting after {SECONDS_TO_START} s"
    raise MachineTrouble(
        f"JAX cannot start on the {platform.upper()} ({cause}); mend that, {hardware.USE_THE_CPU}"
    )


class SuiteWorkers(Workers):
    """Starts the workers of an asv suite.

    As under asv, an ordinary class gets a new interpreter unless the launch method is `forkserver`.
    A harness class gets a fork unless the method is `spawn`.
    """

    def __init__(self, suite: Suite) -> None:
        self._suite, self._layout = suite, suite.layout
        self._arms: dict[Hashable, Arm] = {}
        self._fixed_paths = FixedPaths()
        self._caches: dict[Hashable, Path | Ending] = {}
        self._footprint_folders: dict[str, Path | None] = {}
        shutil.rmtree(self._layout.cache_folder, ignore_errors=True)
        left_to_forks = suite_sources.modules_that_read_the_environment(self._layout.root)
        preload = functools.partial(preload_suite, self._layout.root, left_to_forks)
        self.pool = Pool(None if suite.launch_method == "spawn" else preload)

    def would_fork(self, cases: Sequence[Case]) -> bool:
        # What the asv suite's imports have set in a server would change an adapted file.
        is_adapted = any(case.is_adapted for case in cases)
        is_asked_for = self._suite.launch_method == "forkserver" and not is_adapted
        return bool(cases) and (is_asked_for or all(case.harness for case in cases))

    def launch_servers(self, arm: Arm, cases: Sequence[Case]) -> None:
        self._note(arm)
        if any(self.would_fork([case]) for case in cases):
            for number in range(SERVERS):
                self.pool.launch(arm, number)

    def prepare(self, arms: Sequence[Arm], number: int) -> None:
        for arm in arms:
            self._note(arm)
        self.pool.prepare(arms, number)

    def footprints(self, arm: Arm, cases: Sequence[Case]) -> FootprintStore:
        if arm.runtime not in self._footprint_folders:
            self._footprint_folders[arm.runtime] = self._find_footprint_folder(arm)
        folder = self._footprint_folders[arm.runtime]
        return FootprintCache(folder, cases) if folder else FootprintStore()

    def _find_footprint_folder(self, arm: Arm) -> Path | None:
        if not arm.prefix:
            return None
        self._note(arm)
        with contextlib.closing(self._start(arm.without_project(), 0, [], {})) as child:
            listing = child.send(SuiteRequests.files_of_the_suite)
            self.pool.launch(arm, 0)  # The cases are about to need it.
            files = listing.result(SERVER_SECONDS)
        if isinstance(files, Ending):
            return None
        return self._layout.footprint_folder / surroundings(arm, files)

    def _note(self, arm: Arm) -> None:
        """A worker has to know the other commits' packages too, which its own may lack."""
        self._arms[arm.runtime, arm.build, arm.prefix] = arm

    def start(self, arm: Arm, number: int, cases: Sequence[Case]) -> Child:
        """With no cases, the worker can discover the suite."""
        if not arm.substitutes:
            return self._start_for(arm, number, cases)
        substitutes = {case.key: arm.substitutes[case] for case in cases}
        child = self._start_for(arm, number, list(substitutes.values()))
        return Substituting(child, {key: case.key for key, case in substitutes.items()})

    def _start_for(self, arm: Arm, number: int, cases: Sequence[Case]) -> Child:
        require_the_accelerator(arm.python, frozenset(arm.variables.items()))
        self._note(arm)
        for case in cases:
            if self._fixed_paths.must_be_watched(arm, case):
                self._watch(arm, case)
        if objection := self._fixed_paths.objection(arm, cases):
            return Refusing(objection)
        user_of_each_cache = {case.about.get("setup_cache_key"): case for case in cases}
        caches = {
            key: self._cache(arm, key, case) for key, case in user_of_each_cache.items() if key
        }
        child = self._start(arm, number, cases, caches)
        self._fixed_paths.note_worker(arm, cases, child)
        return child

    def _start(
        self, arm: Arm, number: int, cases: Sequence[Case], caches: Mapping[str, Path | Ending]
    ) -> Process:
        adapted = self._layout.adapted
        setup = SuiteSetup(
            root=self._layout.root,
            attributes=self._suite.attributes,
            quick=self._suite.quick,
            ownership=self._layout.ownership(self._arms.values()),
            caches=caches,
            adapted=AdaptedSetup(adapted.home, adapted.pytest_args),
            benchmarks={case.benchmark: case.about for case in cases if case.is_adapted},
            is_adapted=all(case.is_adapted for case in cases),
            runs_large=any(case.is_named for case in cases),
        )
        make = functools.partial(suite_worker, setup)
        child = self.pool.start_worker(make, arm, number, self.would_fork(cases))
        child.left_behind = self._suite.left_behind
        return child

    def _watch(self, arm: Arm, case: Case) -> None:
        """Learns what the case keeps at fixed paths, from a process that times nothing."""
        with contextlib.closing(self._start(arm, 0, [case], {})) as child:
            paths = child.ask(case.timeout, SuiteRequests.fixed_paths, case.key)
            child.ask(case.timeout, SuiteRequests.tear_down)
        if not isinstance(paths, Ending):
            self._fixed_paths.note_case(case, paths)

    def _cache(self, arm: Arm, key: str, case: Case) -> Path | Ending:
        """Returns the folder of a `setup_cache`, which runs in a process of its own.

        It runs once for each commit, and again if another has since overwritten a file of its.
        """
        place = commit_of(arm), key
        if place in self._caches and not self._fixed_paths.is_overwritten(arm, key):
            return self._caches[place]
        folder = self._layout.cache_folder / digest(place)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        seconds = case.about.get("setup_cache_timeout") or case.timeout
        with contextlib.closing(self._start(arm, 0, [case], {})) as child:
            paths = child.ask(seconds, SuiteRequests.setup_cache, case.benchmark, folder)
            child.ask(seconds, SuiteRequests.tear_down)
        self._fixed_paths.note_cache(arm, key, () if isinstance(paths, Ending) else paths)
        self._caches[place] = paths if isinstance(paths, Ending) else folder
        return self._caches[place]

    def close(self) -> None:
        self.pool.close()
        self._caches.clear()
        shutil.rmtree(self._layout.cache_folder, ignore_errors=True)
