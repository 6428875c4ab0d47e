"""The task of `asv run`: a batch of cases at all its commits, with evidence of their steps."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..model.arms import Arm
from ..model.cases import Case
from ..model.results import Result
from ..stats import levels
from . import pool
from .case_run import Found, measure
from .causes import inquiry
from .plans import Conditions, Plan
from .runner import Runner

# For each commit. Evidence starts an accelerator twice.
MOST_EXPLAINED_ON_A_DEVICE = 4


@dataclasses.dataclass(frozen=True)
class Family:
    """What was found for one family of cases."""

    results: Found
    seconds: Mapping[Case, float]
    steps: Sequence[inquiry.Findings]


def _bridged(plan: Plan, results: Mapping[Arm, Result]) -> dict[Arm, Result]:
    """Returns what was read again of the commits across a break."""
    arms = {arm.commit: arm for arm in plan.arms}
    return {
        arms[bridge.commit]: Result(bridge.value, record=result.record.across(bridge))
        for result in results.values()
        if result.record
        for bridge in result.record.bridges
        if bridge.commit in arms
    }


@dataclasses.dataclass
class BatchMeasurer:
    run: int
    deduplicate: bool
    least_blocks: int
    thresholds: Mapping[str, Any] | None  # Of the steps to explain. None: no cause is sought.
    with_profiles: bool
    digest_of_data: Callable[[Sequence[Path]], str] | None = None
    explained: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def __call__(self, plans: Sequence[Plan], runner: Runner) -> Iterator[Family]:
        by_case = {plan.case: plan for plan in plans}
        if arm := next((arm for plan in plans for arm in plan.arms), None):
            runner.launch(arm, list(by_case), 1 if runner.quick else pool.SERVERS)
        conditions = Conditions(
            runner, self.run, self.deduplicate, self.least_blocks, self.digest_of_data
        )
        for experiment, found in measure(plans, conditions):
            steps: list[inquiry.Findings] = []
            for arm, (case, before) in self._largest_steps(by_case, found).items():
                self.explained[arm.commit] += 1
                has_had_enough = self.explained[arm.commit] > MOST_EXPLAINED_ON_A_DEVICE
                if not (runner.is_slow_to_start and has_had_enough):
                    steps += inquiry.findings(case, before, arm, runner)
            for case, results in found.items() if self.with_profiles else ():
                for arm, result in results.items():
                    if result.record and not by_case[case].operands:
                        profile = experiment.profile(case, arm)
                        results[arm] = dataclasses.replace(result, profile=profile)
            yield Family(found, {case: experiment.seconds[case] for case in found}, steps)

    def _largest_steps(
        self, plans: Mapping[Case, Plan], found: Found
    ) -> dict[Arm, tuple[Case, Arm]]:
        """For each commit at which the family got worse: the case to explain, and from where.

        A time has the most evidence, so it comes before a count.
        """
        every = []
        for case, results in found.items():
            if (plan := plans[case]).operands or self.thresholds is None:
                continue
            known = {**plan.stored, **_bridged(plan, results), **results}
            arms = [arm for arm in plan.arms if arm.build and arm in known and known[arm].record]
            readings = [(known[arm].value, known[arm].record) for arm in arms]
            least = levels.threshold(self.thresholds, f"{case.name}@", case.unit)
            is_steady = all(len(set(known[arm].samples or ())) <= 1 for arm in arms)
            for stretch in levels.stretches(readings, least, is_steady and not case.is_noisy):
                for old, new in itertools.pairwise(stretch):
                    if new.value > old.value and (arm := arms[new.places[0]]) in results:
                        rank = case.is_timed, new.value / old.value if old.value else math.inf
                        every.append((rank, arm, case, arms[new.last_before or 0]))
        return {arm: (case, before) for _, arm, case, before in sorted(every, key=lambda x: x[0])}
