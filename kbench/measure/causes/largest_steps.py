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


class Rise(NamedTuple):
    case: Case
    before: Arm
    after: Arm
    ratio: float


def _bridged(plan: Plan, results: Mapping[Arm, Result]) -> dict[Arm, Result]:
    """Returns what was read again of the commits across a break."""
    arms = {arm.commit: arm for arm in plan.arms}
    bridges = (bridge for result in results.values() for bridge in result.bridges())
    return {arms[commit]: again for commit, again in bridges if commit in arms}


def _rises(
    plan: Plan, results: Mapping[Arm, Result], thresholds: Mapping[str, Any]
) -> Iterator[Rise]:
    """Yields each step up to a commit that the run has measured."""
    case, known = plan.case, {**plan.stored, **_bridged(plan, results), **results}
    arms = [arm for arm in plan.arms if arm.build and arm in known and known[arm].record]
    readings = [(known[arm].value, known[arm].record) for arm in arms]
    threshold = levels.threshold(thresholds, f"{case.name}@", case.unit)
    is_exact = not (case.is_noisy or any(known[arm].varies for arm in arms))
    for stretch in levels.stretches(readings, threshold, is_exact):
        for old, new in itertools.pairwise(stretch):
            before, after = arms[new.last_before or 0], arms[new.places[0]]
            if new.value > old.value and after in results:
                yield Rise(case, before, after, new.value / old.value if old.value else math.inf)


class Witness:
    """For one batch. With no `thresholds`, it explains nothing."""

    def __init__(self, host: Host, thresholds: Mapping[str, Any] | None) -> None:
        self._host, self._thresholds = host, thresholds
        self._explained: collections.Counter[str] = collections.Counter()

    def of_family(
        self, plans: Iterable[Plan], results: Mapping[Case, Mapping[Arm, Result]]
    ) -> list[Findings]:
        """Returns the evidence of one case, for each commit at which the family got worse."""
        if self._thresholds is None:
            return []
        rises: list[Rise] = []
        for plan in plans:
            if not plan.operands:
                rises += _rises(plan, results[plan.case], self._thresholds)
        # A time has the most evidence, so it wins over a count.
        rises.sort(key=lambda rise: (rise.case.is_timed, rise.ratio))
        largest = {rise.after: rise for rise in rises}

        evidence: list[Findings] = []
        for case, before, after, _ in largest.values():
            self._explained[after.commit] += 1
            has_had_enough = self._explained[after.commit] > MOST_EXPLAINED_ON_A_DEVICE
            if not (self._host.conditions.is_slow_to_start and has_had_enough):
                evidence += inquiry.findings(case, before, after, self._host)
        return evidence
