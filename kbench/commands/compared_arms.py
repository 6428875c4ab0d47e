"""Builds the two arms of `kbench compare`: two commits, JAX releases, settings or sets of cases."""

import argparse
import dataclasses
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from asv.environment import Environment as AsvEnvironment

from ..errors import KbenchError
from ..model.arms import Arm
from ..project.building import Builder
from ..project.environment import first_environment, jax_environments
from ..project.project import Project
from ..system import git, privacy
from ..system.labels import without_secret_values


def parse_settings(text: str) -> dict[str, str]:
    """Reads NAME=VALUE words. As in XLA_FLAGS, any other word continues the last value."""
    variables: dict[str, str] = {}
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise KbenchError(f"cannot read the setting {text!r}: {error}") from None
    for word in words:
        if assignment := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", word, re.DOTALL):
            name, value = assignment.groups()
            variables[name] = value
        elif variables:
            variables[name] += f" {word}"
        else:
            raise KbenchError(f"--settings takes NAME=VALUE, or '' for no change, and got {text!r}")
    if reserved := [name for name in variables if name.startswith(("KBENCH_", "ASV_"))]:
        raise KbenchError(
            f"{reserved[0]} is a setting of the whole run, so A and B cannot differ in it"
        )
    return variables


class DoesNotBuild(Exception):
    def __init__(self, title: str, commit: str, failure: str) -> None:
        super().__init__(f"{title} does not build")
        self.with_its_cause = f"{commit[:8]} {failure}"


class Side(NamedTuple):
    arm: Arm
    env: AsvEnvironment
    project: Project  # With its own settings.


def _build(project: Project, title: str, env: AsvEnvironment, commit: str) -> Side:
    if not (env.can_install_project() or project.builds_nothing):
        raise KbenchError(f"asv cannot install a commit into {env.name}; name a virtualenv")
    builder = Builder(project, env)
    arm = builder.arm(commit, title)
    if arm is None:
        raise DoesNotBuild(title, commit, builder.failure(commit))
    if commit:
        builder.prune()
    return Side(arm, env, project)


def _under_settings(project: Project, spec: str | None, texts: Sequence[str]) -> Iterator[Side]:
    parsed = list(map(parse_settings, texts))  # A slip in B is refused before A is built.
    commit = project.commit_to_run()
    for title, variables in zip(texts, parsed, strict=True):
        if any(map(privacy.says_secret, variables)):  # The title goes into the reports.
            title = " ".join(map("=".join, without_secret_values(variables).items()))
        changed = project.under(variables)
        yield _build(changed, title or "no change", first_environment(changed, spec), commit)


def _on_releases(project: Project, spec: str | None, releases: Sequence[str]) -> Iterator[Side]:
    commit = project.commit_to_run()
    for release, env in zip(releases, jax_environments(project, spec, releases), strict=True):
        yield _build(project, f"JAX {release}, Python {env.python}", env, commit)


def _for_cases(project: Project, spec: str | None, parts: Sequence[str]) -> Iterator[Side]:
    a, b = parts
    env = first_environment(project, spec)
    side = _build(project, "the working tree", env, project.commit_to_run())
    for title in (f"the cases that have {a}", f"the same with {b} in its place"):
        yield side._replace(arm=dataclasses.replace(side.arm, title=title))


def _at_commits(project: Project, spec: str | None, names: Sequence[str | None]) -> Iterator[Side]:
    """A name of None stands for the working tree."""
    project.require_builds()
    repo, env = project.repo, first_environment(project, spec)
    commits = [
        git.working_tree(repo) if name is None else git.resolve(repo, name) for name in names
    ]
    for name, commit in zip(names, commits, strict=True):
        yield _build(project, git.title(repo, commit) if name else "the working tree", env, commit)


def build_both(project: Project, args: argparse.Namespace) -> Iterator[Side]:
    if args.settings and args.b is None:
        raise KbenchError("--settings needs two, such as `--settings '' OMP_NUM_THREADS=1`")
    if args.jax and args.b is None:
        raise KbenchError("--jax needs two releases, such as `--jax 0.10.2 0.12.1`")
    if args.cases and args.b is None:
        raise KbenchError("--cases needs two parts of a name, such as `--cases xla native`")
    both = args.a, args.b
    if args.cases:
        return _for_cases(project, args.environment, both)
    if args.settings:
        return _under_settings(project, args.environment, both)
    return (_on_releases if args.jax else _at_commits)(project, args.environment, both)
