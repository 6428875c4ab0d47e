"""What the commands that store results share: each environment's run, stored and printed."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from asv import util
from asv.environment import Environment as AsvEnvironment
from asv.environment import get_environments

from ...history.ledger import Ledger
from ...history.recording import Recording
from ...history.store.writing import ResultFile
from ...measure.options import Options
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

    def begin_stretch(self, commits: Sequence[str]) -> None:
        self._builds = Builds(self.builder)
        self._order = self.recording.order(commits)

    def build_ahead(self) -> None:
        for commit in reversed(self._order.commits):
            self._builds.arm(commit)

    def measure(self, progress: Progress, tally: Tally) -> None:
        events = run(self._order, self._builds, self.ledger, self._testbed)
        with contextlib.closing(events):  # Its workers end, whatever stops the printing.
            stored = self.recording.store(self._order, events)
            progress.follow(tally.count(stored), self.env.name)

    def measure_alone(self, commit: str) -> ResultFile:
        """Serves a command that chooses one commit after another. Earlier ones are controls."""
        settings = self._testbed.project.settings
        self.begin_stretch([commit])
        self.measure(Progress(settings, self._options.show_stderr), Tally())
        return self.ledger.file(commit)
