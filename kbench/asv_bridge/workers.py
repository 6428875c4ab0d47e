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

from ..engine.arms import Arm
from ..engine.pool import Pool
from ..engine.runner import Runner
from ..errors import MachineTrouble
from ..model.cases import Case
from ..system import hardware
from ..system.ownership import Ownership
from ..system.processes import Child, Reply
from . import preloading, suite_sources
from .adapters.configuration import Adapted
from .adapters.worker import AdaptedWorker
from .worker import AsvWorker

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
        return [self.root, *self.adapted.with_what_they_import()]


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
        self._make_worker = functools.partial(
            AsvWorker, attributes=suite.attributes, root=str(root)
        )
        self._cache_folder, self._adapted = suite.cache_folder, suite.adapted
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
        for number in range(blocks if any(self.would_fork([case]) for case in cases) else 0):
            self.launch(arm, number)

    def start(self, arm: Arm, number: int, cases: Sequence[Case]) -> Child:
        """A worker for these cases, in the block of that number. With none, it can discover."""
        require_the_accelerator(arm.python, frozenset(arm.variables.items()))
        keys = {key: case for case in cases if (key := case.about.get("setup_cache_key"))}
        caches = {key: self._cache(arm, key, case) for key, case in keys.items()}
        make: Any = functools.partial(self._make_worker, caches=caches)
        if all("adapter" in case.about for case in cases):
            abouts = {case.benchmark: case.about for case in cases}
            make = functools.partial(
                AdaptedWorker, adapted=self._adapted, abouts=abouts, **make.keywords
            )
        return self.start_worker(make, arm, number, self.would_fork(cases))

    def _cache(self, arm: Arm, key: str, case: Case) -> Reply:
        """`setup_cache` runs once for each commit that is measured, in a process of its own."""
        place = arm.runtime, arm.prefix or arm.commit, key
        if place not in self._caches:
            (folder := self._cache_folder / str(len(self._caches))).mkdir(parents=True)
            seconds = case.about.get("setup_cache_timeout") or case.timeout
            child = self.start_worker(self._make_worker, arm, 0, self.would_fork([case]))
            with contextlib.closing(child):
                reply = child.ask(seconds, "setup_cache", case.benchmark, folder)
                child.ask(seconds, "tear_down")
            self._caches[place] = Reply("ok", folder) if reply.ok else reply
        return self._caches[place]

    def close(self) -> None:
        super().close()
        self._caches.clear()
        shutil.rmtree(self._cache_folder, ignore_errors=True)
