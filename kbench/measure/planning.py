"""Chooses the stored commits that a run times again, to join its results to the history.

The *control* is the nearest stored commit. Each control adds its error to the scale, so a long
chain of them drifts. The *anchor* is an older commit that stays the same from run to run, and
holds the chain in place. A *neighbour* is the nearest stored commit on one side, if its result
cannot give a scale, as when the suite has changed since. The new commits are judged against it.
"""

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Protocol

from ..model import results
from ..model.arms import Arm
from ..model.cases import Case
from ..model.results import Record, Result, Strength, strength
from ..project.builds import Builds
from ..project.fingerprints import SuiteSources
from .plans import Anchor, Order, Plan

# How many stored commits are searched for controls, and how many of them may be built.
NEIGHBOURS, MOST_CONTROLS = 50, 4
# A chain of fewer controls has drifted too little to be worth timing the anchor.
LINKS_BEFORE_ANCHORING = 3


class StoredHistory(Protocol):
    """What the planner asks of the result files."""

    def relatives(self, commit: str) -> tuple[Sequence[str], Sequence[str]]:
        """Returns the ancestors and the descendants that have results, each nearest first."""

    def comparable(self, sources: SuiteSources, case: Case, commit: str) -> Result | None:
        """Returns a commit's stored number, with a fingerprint even if its release stored none."""


class Planner:
    """For one stretch of a run. `commits` are those that it measures, oldest first."""

    def __init__(
        self, stored: StoredHistory, builds: Builds, sources: SuiteSources, commits: Sequence[str]
    ) -> None:
        self._builds, self._sources, self._commits = builds, sources, commits
        self._relatives = functools.cache(stored.relatives)
        self._result = functools.cache(functools.partial(stored.comparable, sources))
        self._controls: set[str] = set()

    def plans(self, order: Order) -> dict[Case, Plan]:
        """Returns a plan for each case that is wanted at some commit."""
        options, plans = order.options, {}
        for case, commits in order.wanted.items():
            if options.append_samples:
                commits = [commit for commit in commits if self._can_add_to(case, commit)]
            if not commits:
                continue
            arms = list(filter(None, map(self._builds.arm, commits)))
            operands = case.operands(order.benchmarks, order.platform)
            plan = Plan(
                case, arms, operands, suite=self._sources.fingerprint(case), commits=commits
            )
            if order.is_stored:
                plan = self.with_nearest(plan, commits)
            if options.append_samples:
                plan = self.with_own_results(plan)
            plans[case] = plan if options.quick else self.with_control(plan, commits)
        # An anchor only serves comparisons with results that are stored much later or earlier.
        return self.with_anchors(plans) if order.is_stored else plans

    def _can_add_to(self, case: Case, commit: str) -> bool:
        """`--append-samples` must not cost the samples of an earlier method or suite."""
        stored = self._result(case, commit)
        record = stored.record if stored and strength(stored) > Strength.QUICK else None
        if not (record and record.suite):
            return True
        is_outdated = case.is_noisy and record.method != results.METHOD
        return not is_outdated and self._sources.fingerprint(case).continues(record.suite)

    def _joinable(self, plan: Plan, commit: str) -> Result | None:
        """Returns the commit's stored result, if new ones can go on its scale."""
        stored = self._result(plan.case, commit)
        if not (stored and stored.record and has_the_suite_of(plan, stored.record)):
            return None
        is_current = stored.record.method == results.METHOD and stored.record.is_paired
        return stored if is_current or not plan.case.is_noisy else None

    def with_own_results(self, plan: Plan) -> Plan:
        """Adds the results that `--append-samples` adds the new samples to."""
        stored = {}
        for arm in plan.arms:
            result = self._result(plan.case, arm.commit)
            if result and result.record and (self._joinable(plan, arm.commit) or not arm.build):
                stored[arm] = result
        return dataclasses.replace(plan, stored=stored)

    def _records(
        self, plan: Plan, commits: Sequence[str], replaced: Collection[str]
    ) -> Iterator[tuple[str, Record]]:
        for commit in commits[:NEIGHBOURS]:
            stored = None if commit in replaced else self._result(plan.case, commit)
            if stored and stored.record:
                yield commit, stored.record

    def with_nearest(self, plan: Plan, replaced: Collection[str]) -> Plan:
        """Adds the nearest stored record, of a commit other than those that the run replaces."""
        for side in self._relatives(plan.arms[0].commit) if plan.arms else ():
            for _, record in self._records(plan, side, replaced):
                return dataclasses.replace(plan, nearest=record)
        return plan

    def _built(self, commit: str) -> Arm | None:
        is_built = commit in self._commits or commit in self._controls
        if not is_built:
            if len(self._controls) == MOST_CONTROLS:
                return None
            self._controls.add(commit)
        return self._builds.arm(commit)

    def _nearest_to_time(
        self, plan: Plan, side: Sequence[str], replaced: Collection[str]
    ) -> Iterator[str]:
        """Yields the commits on one side that could be timed again, the best first.

        A weak result of today's suite, such as a quick one, gives way to a joinable one beyond it.
        """
        weak = []
        for commit, record in self._records(plan, side, replaced):
            if self._joinable(plan, commit):
                yield commit
            elif has_the_suite_of(plan, record):
                weak.append(commit)
            else:
                yield from [*weak, commit]
                weak = []
        yield from weak

    def with_control(self, plan: Plan, replaced: Collection[str]) -> Plan:
        """Adds the control, and a neighbour on each side whose result cannot be one."""
        if plan.stored or not (plan.arms and plan.arms[0].build):
            return plan
        ancestors, descendants = self._relatives(plan.arms[0].commit)
        for side in (ancestors, descendants):
            for commit in self._nearest_to_time(plan, side, replaced):
                result = self._joinable(plan, commit)
                if result and plan.control:
                    if _have_one_scale(result, *plan.stored.values()):
                        break
                    result = None
                if not (arm := self._built(commit)):
                    continue
                arms = [arm, *plan.arms] if side is ancestors else [*plan.arms, arm]
                if result:
                    plan = dataclasses.replace(plan, arms=arms, control=arm, stored={arm: result})
                else:
                    plan = dataclasses.replace(plan, arms=arms, neighbours=[*plan.neighbours, arm])
                break
        return plan

    def with_anchors(self, plans: Mapping[Case, Plan]) -> dict[Case, Plan]:
        """A series keeps the anchor that its control names, as long as it can.

        At most two are built: the one that most series name, and the nearest of the others. That
        one serves all the rest, since a series that began later has no result at an older commit.
        """
        named = {case: _due_anchor(plan) for case, plan in plans.items()}
        due = {case: commit for case, commit in named.items() if commit}
        if not due:
            return dict(plans)
        ancestors, descendants = self._relatives(self._commits[0])
        nearest_first = [*ancestors, *descendants]
        related = set(nearest_first).difference(self._commits)
        usable = {
            case: commit
            for case, commit in due.items()
            if commit in related and self._anchor_result(plans[case], commit)
        }
        by_popularity = [commit for commit, _ in collections.Counter(usable.values()).most_common()]
        second = min(by_popularity[1:], key=nearest_first.index, default="")

        anchored = dict(plans)
        for case in due:
            anchor = None
            if case in usable:
                commit = usable[case] if usable[case] == by_popularity[0] else second
                anchor = self._anchor(plans[case], commit)
            anchored[case] = dataclasses.replace(
                plans[case], anchor=anchor, anchor_is_lost=not anchor
            )
        return anchored

    def _anchor(self, plan: Plan, commit: str) -> Anchor | None:
        result = self._anchor_result(plan, commit)
        arm = self._builds.arm(commit) if result else None
        return Anchor(arm, result) if arm and result else None

    def _anchor_result(self, plan: Plan, commit: str) -> Result | None:
        """Returns None if it was removed, failed, or lies across a break from the control."""
        result = self._joinable(plan, commit)
        return result if result and _have_one_scale(result, *plan.stored.values()) else None


def _have_one_scale(*stored: Result) -> bool:
    return len({results.origin(result.record) for result in stored}) == 1


def has_the_suite_of(plan: Plan, record: Record) -> bool:
    return not (plan.suite and record.suite) or plan.suite.continues(record.suite)


def _due_anchor(plan: Plan) -> str | None:
    """Returns the anchor that the control names, if it is to be timed beside the control."""
    if not plan.control:
        return None
    if len({arm.build for arm in plan.arms}) == 1 and not plan.case.reads_its_commit:
        return None
    record = plan.stored[plan.control].record
    return record.anchor if record and record.links >= LINKS_BEFORE_ANCHORING else None
