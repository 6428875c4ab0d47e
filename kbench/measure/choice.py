"""The cases that -b chooses for a fresh comparison, and those of the whole suite."""

from collections.abc import Sequence
from typing import NamedTuple

from asv.environment import Environment as AsvEnvironment

from ..errors import NothingMatches
from ..model.arms import Arm
from ..model.cases import Case
from ..model.endings import Ending
from ..project.project import Project
from ..project.selection import Selection
from . import discovery
from .runner import Runner
from .testbed import Testbed


class Choice(NamedTuple):
    cases: list[Case]
    suite: list[Case]


def _of(selection: Selection) -> Choice:
    if not (cases := selection.cases()):
        patterns = " or ".join(map(repr, selection.patterns or [""]))
        raise NothingMatches(f"no benchmark matches {patterns}")
    benchmarks = selection.of_the_suite.values()
    return Choice(cases, [case for benchmark in benchmarks for case in Case.all_of(benchmark)])


def discover(
    testbed: Testbed, env: AsvEnvironment, commits: Sequence[str], patterns: Sequence[str] | None
) -> Choice:
    """Returns the choice from the suite, as it imports beside the first commit that lets it."""
    return _of(discovery.discover(testbed, [env], commits, patterns))


def discover_in(
    project: Project, runner: Runner, arm: Arm, patterns: Sequence[str] | None
) -> Choice | None:
    """Returns the same with nothing built, or None if the suite does not import there."""
    benchmarks = discovery.listed(project, runner, arm)
    return None if isinstance(benchmarks, Ending) else _of(Selection(project, benchmarks, patterns))
