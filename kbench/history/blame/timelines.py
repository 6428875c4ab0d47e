"""The commits, and the JAX releases, that blame searches. asv builds them."""

import dataclasses
import re
import subprocess
import sys
from collections.abc import Iterator

from asv.environment import Environment as AsvEnvironment
from packaging.version import Version

from ...errors import KbenchError
from ...model.arms import Arm
from ...project.build_steps import build_cause
from ...project.building import Builder
from ...project.environment import (
    VERSION,
    NotInstallable,
    first_environment,
    index_for,
    jax_environments,
)
from ...project.project import Project
from ...project.settings import Settings
from ...system import git
from .timeline import Timeline


class Commits(Timeline):
    noun, width, most_built = "commit", 6, 128

    def __init__(self, project: Project, spec: str | None, good: str, bad: str) -> None:
        project.require_builds()
        self._repo = project.repo
        first, last = (git.resolve(self._repo, revision) for revision in (good, bad))
        if first == last or git.run(self._repo, "rev-list", "-1", f"{last}..{first}"):
            raise KbenchError(f"{good} is not an ancestor of {bad}; give the older commit first")
        # A commit that does not descend from GOOD would be blamed for lacking GOOD's work.
        descendants = set(self._between("--ancestry-path", first, last))
        path = [
            commit
            for commit in self._between("--first-parent", first, last)
            if commit in descendants
        ]
        super().__init__([first, *reversed(path)])
        self.env = first_environment(project, spec)
        if not self.env.can_install_project():
            raise KbenchError(f"asv cannot install a commit into {spec}; name a virtualenv")
        self.builder = Builder(project, self.env)

    def _between(self, how: str, first: str, last: str) -> list[str]:
        return git.run(self._repo, "rev-list", how, f"{first}..{last}").split()

    def title(self, place: int) -> str:
        return git.title(self._repo, self.names[place])

    def _build(self, place: int) -> Arm | None:
        return self.builder.arm(self.names[place], self.title(place))


def _published(settings: Settings, good: str, bad: str) -> Iterator[str]:
    """Returns JAX's versions on the index. Nightly builds count only if an end is one."""
    index = index_for(settings, good, bad)
    command = ["-m", "pip", "index", "versions", "jax", "--ignore-requires-python"]
    done = subprocess.run(
        [sys.executable, *command, *index, *(["--pre"] if index else [])],
        capture_output=True,
        text=True,
    )
    if not (listed := re.search(r"^Available versions: (.*)", done.stdout, re.MULTILINE)):
        raise KbenchError(f"pip cannot list JAX's releases: {build_cause(done.stderr, settings)}")
    return filter(VERSION.fullmatch, listed[1].split(", "))


def releases_between(
    project: Project, spec: str | None, good: str, bad: str
) -> dict[str, AsvEnvironment]:
    """Returns each with its environment, which is not made yet."""
    jax_environments(project, spec, [good, bad])  # Refuses what is no version.
    if Version(good) >= Version(bad):
        raise KbenchError(f"JAX {good} is not older than {bad}; give the older release first")
    published = sorted(_published(project.settings, good, bad), key=Version)
    for missing in sorted({good, bad}.difference(published)):
        raise KbenchError(f"the package index has no JAX {missing}")
    names = [name for name in published if Version(good) <= Version(name) <= Version(bad)]
    return dict(zip(names, jax_environments(project, spec, names), strict=True))


class Releases(Timeline):
    """With the project built at `commit`, or withheld if there is none."""

    # An environment takes most of a gigabyte.
    noun, width, most_built = "release", 3, 8

    def __init__(
        self, project: Project, environments: dict[str, AsvEnvironment], commit: str | None
    ) -> None:
        super().__init__(list(environments))
        self._project, self._environments, self._commit = project, environments, commit

    def title(self, place: int) -> str:
        return f"JAX {self.names[place]}"

    def _build(self, place: int) -> Arm | None:
        try:
            builder = Builder(self._project, self._environments[self.names[place]])
        except NotInstallable:
            if place in (0, len(self.names) - 1):
                raise
            return None
        arm = builder.arm(self._commit) if self._commit else builder.without_project()
        return arm and dataclasses.replace(arm, title=self.title(place))
