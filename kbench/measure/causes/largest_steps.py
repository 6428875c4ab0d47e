"""Chooses the steps of a run that are to be explained, and collects their evidence."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ...model.arms import Arm
from ...model.cases import Case
from ...model.results import Result
from ...stats import levels
from ..host import Host
from ..plans import Plan
from . import inquiry
from .inquiry import Findings

# For each commit. Evidence starts an accelerator twice.
MOST_EXPLAINED_ON_A_DEVICE = 4


class Move(NamedTuple):
    case: Case
    before: Arm
    after: Arm
    factor: float  # At least 1.
    is_a_gain: bool


def _bridged(plan: Plan, results: Mapping[Arm, Result]) -> dict[Arm, Result]:
    """Returns what was read again of the commits across a break."""
    arms = {arm.commit: arm for arm in plan.arms}
    bridges = (bridge for result in results.values() for bridge in result.bridges())
    return {arms[commit]: again for commit, again in bridges if commit in arms}


def _moves(
    plan: Plan, results: Mapping[Arm, Result], thresholds: Mapping[str, Any]
) -> Iterator[Move]:
    """Yields each step at a commit that the run has measured."""
    case, known = plan.case, {**plan.stored, **_bridged(plan, results), **results}
    arms = [arm for arm in plan.arms if arm.build and arm in known and known[arm].record]
    readings = [(known[arm].value, known[arm].record) for arm in arms]
    threshold = levels.threshold(thresholds, f"{case.name}@", case.unit)
    is_exact = not (case.is_noisy or any(known[arm].varies for arm in arms))
    for stretch in levels.stretches(readings, threshold, is_exact):
        for old, new in itertools.pairwise(stretch):
            before, after = arms[new.last_before or 0], arms[new.places[0]]
            low, high = sorted((old.value, new.value))
            if after in results:
                factor = high / low if low > 0 else math.inf
                yield Move(case, before, after, factor, is_a_gain=new.value < old.value)


class Witness:
    """For one batch. With no `thresholds`, it explains nothing."""

    def __init__(self, host: Host, thresholds: Mapping[str, Any] | None) -> None:
        self._host, self._thresholds = host, thresholds
        self._explained: collections.Counter[tuple[str, bool]] = collections.Counter()

    def of_family(
        self, plans: Iterable[Plan], results: Mapping[Case, Mapping[Arm, Result]]
    ) -> list[Findings]:
        """Returns the evidence of the family's largest rise, and largest fall, at each commit."""
        if self._thresholds is None:
            return []
        moves: list[Move] = []
        for plan in plans:
            if not plan.operands:
                moves += _moves(plan, results[plan.case], self._thresholds)
        # A time has the most evidence, so it wins over a count.
        moves.sort(key=lambda move: (move.case.is_timed, move.factor))
        largest = {(move.after, move.is_a_gain): move for move in moves}

        evidence: list[Findings] = []
        for case, before, after, _, is_a_gain in largest.values():
            self._explained[after.commit, is_a_gain] += 1
            has_had_enough = self._explained[after.commit, is_a_gain] > MOST_EXPLAINED_ON_A_DEVICE
            if not (self._host.conditions.is_slow_to_start and has_had_enough):
                evidence += inquiry.findings(case, before, after, is_a_gain, False, self._host)
        return evidence
