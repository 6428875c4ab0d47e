"""What the commands that store results share: each environment's run, stored and printed."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from asv import util
from asv.environment import Environment as AsvEnvironment
from asv.environment import get_environments

from ...history.ledger import Ledger
from ...history.recording import Recording
from ...history.store.writing import ResultFile
from ...measure.events import Deduplicated, Event, Measured
from ...measure.options import Options
from ...measure.plans import Order
from ...measure.run import run
from ...measure.testbed import Testbed
from ...project import machines
from ...project.building import Builder
from ...project.builds import Builds
from ...project.environment import platform_of
from ...project.project import Project
from ...project.selection import Selection
from ...report.progress import Progress
from ...report.tally import Tally


def machine_and_environments(
    project: Project, options: Options
) -> tuple[dict[str, Any], list[AsvEnvironment]]:
    _ = project.settings.deduplicate  # A wrong value is refused before anything is built.
    if project.pool and project.pool.machine:
        machine = machines.of_a_pool(project.pool.machine, options.machine, project.results_dir)
    else:
        machine = machines.load(
            project.settings, _path=options._machine_file, machine_name=options.machine
        )
    machine.save(project.asv.results_dir)
    environments = list(get_environments(project.asv, options.env_spec))
    if not environments:
        raise util.UserError("No environments selected")
    return vars(machine), environments


def without_git(testbed: Testbed) -> Testbed:
    """Returns the testbed for an existing environment, which needs no repository."""
    return dataclasses.replace(testbed, project=testbed.project.configured(dvcs="none"))


class Stretch(NamedTuple):
    order: Order
    builds: Builds


class EnvironmentRun:
    def __init__(
        self,
        testbed: Testbed,
        env: AsvEnvironment,
        machine: Mapping[str, Any],
        benchmarks: Selection,
        options: Options,
    ) -> None:
        project = testbed.project
        self.env, self._testbed, self._options = env, testbed, options
        self.builder = Builder(project, env)
        self.ledger = Ledger(project, env, machine, options)
        benchmarks.apply(options.attributes)
        self.recording = Recording(self.ledger, project, benchmarks, platform_of(env), options)
        self._next_stretch: Stretch | None = None

    def _stretch_of(self, commits: Sequence[str]) -> Stretch:
        return Stretch(self.recording.order(commits), Builds(self.builder))

    def begin_stretch(self, commits: Sequence[str], following: Sequence[str] = ()) -> None:
        self._stretch = self._next_stretch or self._stretch_of(commits)
        self._next_stretch, self._following = None, following

    def build_ahead(self) -> None:
        for commit in reversed(self._stretch.order.commits):
            self._stretch.builds.arm(commit)

    def prune(self) -> None:
        if not self._next_stretch:  # Or it would remove what has just been built.
            self.builder.prune()

    def _building_meanwhile(self, events: Iterable[Event]) -> Iterator[Event]:
        """Passes the events on, and builds the next stretch while other machines measure."""
        pool, is_free = ThreadPoolExecutor(1), False
        building: Iterable[object] = ()
        try:
            for event in events:
                if isinstance(event, Deduplicated):
                    is_free = bool(self._following) and not event.measures_here
                # By the first result the environment has been described, and a build may touch it.
                elif isinstance(event, Measured) and is_free and not self._next_stretch:
                    self._next_stretch = order, builds = self._stretch_of(self._following)
                    building = pool.map(builds.arm, reversed(order.commits))
                yield event
            list(building)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def measure(self, progress: Progress, tally: Tally) -> None:
        order, builds = self._stretch
        events = run(order, builds, self.ledger, self._testbed)
        with contextlib.closing(events):  # Its workers end, whatever stops the printing.
            stored = self._building_meanwhile(self.recording.store(order, events))
            progress.follow(tally.count(stored), self.env.name)

    def measure_alone(self, commit: str) -> ResultFile:
        """Serves a command that chooses one commit after another. Earlier ones are controls."""
        settings = self._testbed.project.settings
        self.begin_stretch([commit])
        self.measure(Progress(settings, self._options.show_stderr), Tally())
        return self.ledger.file(commit)
