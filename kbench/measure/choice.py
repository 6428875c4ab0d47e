"""The cases that -b chooses for a fresh comparison, and how many the whole suite has."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import NothingMatches
from ..model.arms import Arm
from ..model.cases import Case
from . import discovery as suite
from .runner import Runner


class Choice(NamedTuple):
    cases: list[Case]
    suite_cases: int


def _of(selection: suite.Selection) -> Choice:
    if not (cases := selection.cases()):
        patterns = " or ".join(map(repr, selection.patterns or [""]))
        raise NothingMatches(f"no benchmark matches {patterns}")
    benchmarks = selection._all_benchmarks.values()
    return Choice(cases, sum(math.prod(map(len, about["params"])) for about in benchmarks))


def discover(conf: Any, env: Any, commits: Sequence[str], patterns: Sequence[str] | None) -> Choice:
    """Returns the choice from the suite, as it imports beside the first commit that lets it."""
    return _of(suite.discover(conf, [env], commits, patterns))


def discover_in(
    conf: Any, runner: Runner, arm: Arm, patterns: Sequence[str] | None
) -> Choice | None:
    """Returns the same with nothing built, or None if the suite does not import there."""
    reply = suite.listed(conf, runner, arm)
    return _of(suite.Selection(conf, reply.value, patterns)) if reply.ok else None
