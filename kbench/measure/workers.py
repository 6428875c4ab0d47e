"""The pool of workers for an asv suite."""

import contextlib
import dataclasses
import functools
import os
import shutil
import subprocess
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import KbenchError, MachineTrouble
from ..model.arms import Arm
from ..model.cases import Case
from ..project import suite_sources
from ..project.adapted import Adapted
from ..system import hardware, ignored
from ..system.ownership import Ownership
from ..system.processes import Child, Reply
from ..worker import preloading
from ..worker.adapters.worker import AdaptedWorker
from ..worker.suite import AsvWorker
from .deduplication import digest
from .fixed_paths import FixedPaths, commit_of
from .pool import MakeWorker, Pool
from .runner import Runner

SECONDS_TO_START = 300


@dataclasses.dataclass(frozen=True)
class Suite:
    """What workers need of asv's configuration and flags."""

    root: Path
    cache_folder: Path  # For `setup_cache`.
    attributes: Mapping[str, Any]
    launch_method: str | None
    adapted: Adapted
    project: str = ""
    left_behind: tuple[Path, ...] = ()  # What a worker on another machine lacks.

    @classmethod
    def of(
        cls,
        conf: Any,
        attributes: Mapping[str, Any] | None = None,
        launch_method: str | None = None,
    ) -> "Suite":
        root, caches = Path(os.path.abspath(conf.benchmark_dir)), Path(conf.env_dir, "setup_cache")
        method = launch_method or conf.launch_method
        project = getattr(conf, "project", "")
        return cls(root, caches.resolve(), attributes or {}, method, Adapted.of(conf), project)

    @functools.cached_property
    def places(self) -> tuple[Path, ...]:
        """The files and folders that are the suite's, even if a wheel ships them."""
        return self.root, *self.adapted.places(self.project)

    def ownership(self, arms: Collection[Arm]) -> Ownership:
        """Returns which files are the suite's, and which those arms' commits have to supply."""
        folders = (arm.built_packages for arm in arms)
        builds = frozenset(x for x in folders if x and x.exists())  # Old ones are pruned.
        environments = {folder for arm in arms for folder in arm.environments}
        return Ownership(self.project, self.places, (self.cache_folder, *environments), builds)

    def files(self) -> list[Path]:
        """Those that a worker on another machine needs."""
        named = {*self.places, *self.adapted.with_what_they_import(), *self.adapted.send_ignored}
        return sorted(path for path in named if named.isdisjoint(path.parents))

    def without_ignored_files(self) -> "Suite":
        """Returns the suite as a scheduler's workers get it."""
        allowed = [*self.adapted.every_file, *self.adapted.send_ignored]
        left_behind = ignored.among(self.files(), allowed)
        if self.root in left_behind:
            raise KbenchError(f"git ignores {self.root}; to send it to workers, {ignored.REMEDY}")
        return dataclasses.replace(self, left_behind=tuple(left_behind))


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


class Workers(Pool):
    """Starts the workers of an asv suite.

    As under asv, an ordinary class gets a new interpreter unless the launch method is `forkserver`.
    A harness class gets a fork unless the method is `spawn`.
    """

    def __init__(self, suite: Suite) -> None:
        root, self._launch_method = suite.root, suite.launch_method
        self._suite, self._cache_folder = suite, suite.cache_folder
        self._arms: dict[tuple[Any, ...], Arm] = {}
        self._fixed_paths = FixedPaths()
        self._caches: dict[tuple[Any, ...], Reply] = {}
        shutil.rmtree(self._cache_folder, ignore_errors=True)
        left_to_forks = suite_sources.modules_that_read_the_environment(root)
        preload = functools.partial(preloading.import_suite, str(root), left_to_forks)
        super().__init__(None if self._launch_method == "spawn" else preload)

    def serving(self, runner: Runner) -> Runner:
        return dataclasses.replace(
            runner, start=self.start, launch=self._launch_ahead, prepare=self.prepare
        )

    def would_fork(self, cases: Sequence[Case]) -> bool:
        """What the asv suite's imports have set in a server would change an adapted file."""
        is_adapted = any("adapter" in case.about for case in cases)
        is_asked_for = self._launch_method == "forkserver" and not is_adapted
        return bool(cases) and (is_asked_for or all(case.harness for case in cases))

    def _launch_ahead(self, arm: Arm, cases: Sequence[Case], blocks: int) -> None:
        self._note(arm)
        for number in range(blocks if any(self.would_fork([case]) for case in cases) else 0):
            self.launch(arm, number)

    def prepare(self, arms: Sequence[Arm], number: int) -> None:
        for arm in arms:
            self._note(arm)
        super().prepare(arms, number)

    def _note(self, arm: Arm) -> None:
        """A worker has to know the other commits' packages too, which its own may lack."""
        self._arms[arm.runtime, arm.build, arm.prefix] = arm

    def start(self, arm: Arm, number: int, cases: Sequence[Case]) -> Child:
        """A worker for these cases, in the block of that number. With none, it can discover."""
        require_the_accelerator(arm.python, frozenset(arm.variables.items()))
        self._note(arm)
        for case in cases:
            if self._fixed_paths.must_be_watched(arm, case):
                self._watch(arm, case)
        if objection := self._fixed_paths.objection(arm, cases):
            return Child.refusing(objection)
        keys = {key: case for case in cases if (key := case.about.get("setup_cache_key"))}
        caches = {key: self._cache(arm, key, case) for key, case in keys.items()}
        child = self._start(arm, number, cases, caches)
        self._fixed_paths.note_worker(arm, cases, child)
        return child

    def _start(
        self, arm: Arm, number: int, cases: Sequence[Case], caches: Mapping[str, Reply]
    ) -> Child:
        options: dict[str, Any] = {
            "attributes": self._suite.attributes,
            "root": str(self._suite.root),
            "ownership": self._suite.ownership(self._arms.values()),
            "caches": caches,
        }
        make: MakeWorker = functools.partial(AsvWorker, **options)
        if all("adapter" in case.about for case in cases):
            options["abouts"] = {case.benchmark: case.about for case in cases}
            make = functools.partial(AdaptedWorker, adapted=self._suite.adapted, **options)
        child = self.start_worker(make, arm, number, self.would_fork(cases))
        child.explain = functools.partial(ignored.explained, self._suite.left_behind)
        return child

    def _watch(self, arm: Arm, case: Case) -> None:
        """Learns what the case keeps at fixed paths, from a process that times nothing."""
        with contextlib.closing(self._start(arm, 0, [case], {})) as child:
            reply = child.ask(case.timeout, "fixed_paths", case.benchmark, case.index)
            child.ask(case.timeout, "tear_down")
        if reply.ok:
            self._fixed_paths.note_case(case, reply.value)

    def _cache(self, arm: Arm, key: str, case: Case) -> Reply:
        """Returns the folder of a `setup_cache`, which runs in a process of its own.

        It runs once for each commit, and again if another has since overwritten a file of its.
        """
        place = commit_of(arm), key
        if place in self._caches and not self._fixed_paths.is_overwritten(arm, key):
            return self._caches[place]
        folder = self._cache_folder / digest(place)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        seconds = case.about.get("setup_cache_timeout") or case.timeout
        with contextlib.closing(self._start(arm, 0, [case], {})) as child:
            reply = child.ask(seconds, "setup_cache", case.benchmark, folder)
            child.ask(seconds, "tear_down")
        self._fixed_paths.note_cache(arm, key, reply.value if reply.ok else ())
        self._caches[place] = Reply("ok", folder) if reply.ok else reply
        return self._caches[place]

    def close(self) -> None:
        super().close()
        self._caches.clear()
        shutil.rmtree(self._cache_folder, ignore_errors=True)
