"""One case over a stretch of history: when it has had enough blocks, and what its results are."""

import collections
import dataclasses
import itertools
import math
import statistics
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..model.arms import Arm
from ..model.cases import Case
from ..model.endings import SKIPPED, Ending
from ..model.results import METHOD, NO_PROJECT_CODE, Bridge, Record, Result
from ..stats import block_model
from ..stats.design import HISTORY, PEAKS
from ..stats.estimates import KNOWN_DF, PEAK_ERROR
from . import joining
from .continuity import Continuity
from .experiment import Experiment
from .host import Conditions
from .plans import Anchor, Plan, Terms

# For a tracked value that does not repeat.
UNSTEADY_BLOCKS = 5
# Each block starts an accelerator once for each build.
MOST_BLOCKS_ON_A_DEVICE = 12


def _is_a_number(value: object) -> bool:
    return isinstance(value, int | float)


class CaseRun:
    """What an experiment knows so far of one planned case."""

    def __init__(
        self, plan: Plan, experiment: Experiment, terms: Terms, conditions: Conditions
    ) -> None:
        self.plan, self._case, self._experiment = plan, plan.case, experiment
        self._terms, self._conditions = terms, conditions
        self.measured, *self._divisors = plan.operands or [plan.case]
        self._design = PEAKS if plan.case.about["type"] == "peakmemory" else HISTORY
        # A quick time is no evidence anyway, and is spared the process that would watch it.
        is_a_quick_time = conditions.quick and plan.case.is_noisy
        is_watched = not (plan.case.harness or is_a_quick_time)
        suite_data = terms.suite_data if is_watched else None
        self._continuity = Continuity(plan, experiment, suite_data, self._readings)

    @property
    def _groups(self) -> dict[Arm, Arm]:
        return {arm: self._experiment.groups[self.measured][arm] for arm in self.plan.arms}

    @property
    def _anchor(self) -> Anchor | None:
        """The plan's anchor, as long as it and the control both run."""
        anchor, control = self.plan.anchor, self.plan.control
        if not (anchor and control) or self._ending(anchor.arm) or self._ending(control):
            return None
        return anchor

    def _ending(self, arm: Arm) -> Ending | None:
        endings = (self._experiment.ending(case, arm) for case in (self.measured, *self._divisors))
        return next(filter(None, endings), None)

    def _by_block(self, case: Case, arm: Arm) -> dict[int, Any]:
        group = self._experiment.groups[case][arm]
        rows = self._experiment.readings(case)
        return {number: row[group] for number, row in rows.items() if group in row}

    def _rows(self) -> list[dict[Arm, Any]]:
        """Returns each block's readings, by group. Those of a quotient are divided already."""
        groups = self._experiment.groups[self.measured]
        arms = self.plan.all_arms if self._anchor else self.plan.arms
        running = {groups[arm]: arm for arm in arms if not self._ending(arm)}
        rows = {
            number: {group: row[group] for group in running if group in row}
            for number, row in self._experiment.readings(self.measured).items()
        }
        for divisor, (group, arm) in itertools.product(self._divisors, running.items()):
            divisors = self._by_block(divisor, arm)
            for number, row in rows.items():
                if group in row:  # A divisor that all arms share is missing from later blocks.
                    row[group] /= divisors.get(number) or statistics.median(divisors.values())
        return [row for row in rows.values() if row]

    def _is_noisy(self) -> bool:
        """A tracked time that is not above zero has no logarithm, and is kept as it is."""
        values = (value for row in self._rows() for value in row.values())
        return self._case.is_noisy and all(_is_a_number(value) and value > 0 for value in values)

    def _fit(self) -> block_model.Fit[Arm]:
        fit = block_model.fit(self._rows(), self._experiment.sample_variance(self.measured))
        if self._design is not PEAKS or fit.df:
            return fit
        errors = dict.fromkeys(fit.errors, PEAK_ERROR)
        return dataclasses.replace(fit, errors=errors, df=KNOWN_DF)

    def _readings(self, arm: Arm) -> list[Any]:
        group = self._groups[arm]
        return [row[group] for row in self._rows() if group in row]

    def _is_the_controls(self) -> bool:
        """Whether every commit runs the control's program, so that its stored result serves."""
        groups = set(self._groups.values())
        if len(groups) != 1 or not self.plan.control or self._case.harness.get("every_run"):
            return False
        (group,) = groups
        record = self.plan.stored[self.plan.control].record
        if not (record and record.method == METHOD and not record.quick):
            return False
        if not self._rows() and self._has_to_run(group):
            return False
        return self.plan.control in self._continuity.still_valid()

    def _has_to_run(self, group: Arm) -> bool:
        """Whether only running the case can show that the control's result serves."""
        if not group.build:  # It has to have run without one, and with this very code.
            return self.plan.control_is_shared_for != NO_PROJECT_CODE
        if self._experiment.is_to_be_skipped(self.measured):
            return True
        # An ordinary count may rest on anything, and reading it again shows whether it does.
        is_an_ordinary_count = not (self._case.harness or self._case.is_noisy)
        return is_an_ordinary_count or self._continuity.failed_when_watched

    def wanted(self, blocks: int) -> dict[Case, set[Arm]]:
        """Returns the arms that need another block, when `blocks` have been taken."""
        arms = self._unsure(blocks)
        if not arms:
            return {}
        if self._anchor and self.plan.control in arms:
            arms.add(self._anchor.arm)
        wanted = {self.measured: arms}
        for divisor in self._divisors:
            # A divisor that all arms share cannot decide between them.
            groups = {self._experiment.groups[divisor][arm] for arm in arms}
            if len(groups) > 1 or blocks < HISTORY.least_blocks:
                wanted[divisor] = arms
        return wanted

    def _unsure(self, blocks: int) -> set[Arm]:
        groups = {arm: group for arm, group in self._groups.items() if not self._ending(arm)}
        if self._is_the_controls() or blocks >= self._most_blocks():
            return set()
        if blocks < max(self._least_blocks(), 1):
            return set(groups)
        if not self._is_noisy():
            return set()
        fit, unsure = self._fit(), set[Arm]()
        for earlier, later in itertools.pairwise(groups):
            a, b = groups[earlier], groups[later]
            if a is not b and not self._is_finished(fit, a, b):
                unsure |= {earlier, later}
        return unsure

    def _asked_blocks(self) -> int:
        return max(self._terms.least_blocks, int(self._case.about.get("rounds", 0)))

    def _most_blocks(self) -> int:
        is_on_a_device = self._conditions.is_slow_to_start
        usual = MOST_BLOCKS_ON_A_DEVICE if is_on_a_device else self._design.most_blocks
        most = 1 if self._conditions.quick else max(usual, self._asked_blocks())
        return min(most, int(self._case.about.get("most_sets", most)))

    def _least_blocks(self) -> int:
        if self._is_noisy():
            return max(self._asked_blocks(), self._design.least_blocks)
        # One block shows that counts agree. A difference has to show again.
        rows = self._rows()
        if any(row != rows[0] for row in rows):
            return UNSTEADY_BLOCKS
        if any(map(self._continuity.has_another_count, self.plan.stored)):
            return 2
        distinct = {repr(value) for row in rows for value in row.values()}
        return 2 if len(distinct) > 1 else 1

    def _is_finished(self, fit: block_model.Fit[Arm], a: Arm, b: Arm) -> bool:
        seconds = self._experiment.seconds[self._experiment.twin(self.measured)]
        return self._design.is_finished(fit.compare(a, b), seconds / len(fit.levels))

    def _noisy_results(self, valid: Mapping[Arm, Result]) -> dict[Arm, Result]:
        """Returns each group's level, on the scale of the stored results that are `valid`."""
        fit, groups = self._fit(), self._experiment.groups[self.measured]
        controls = {
            groups[arm]: stored for arm, stored in valid.items() if groups[arm] in fit.levels
        }
        is_paired = not self._conditions.quick and any(arm.build for arm in self.plan.arms)
        anchor = self._anchor and (groups[self._anchor.arm], self._anchor.result)
        return joining.joined(fit, controls, self._terms.began, is_paired, self._design, anchor)

    def _counted_results(self) -> dict[Arm, Result]:
        """Returns each group's value as it was read, for a case that needs no scale."""
        readings: dict[Arm, list[Any]] = {}
        for row in self._rows():
            for group, value in row.items():
                readings.setdefault(group, []).append(value)
        results = {}
        for group, values in readings.items():
            if all(map(_is_a_number, values)):
                record = Record(self._terms.began, joining.new_name())
                results[group] = Result(statistics.median_low(values), values, record=record)
            else:
                results[group] = Result(values[0])
        return results

    def _by_group(self) -> dict[Arm, Result]:
        control, valid = self.plan.control, self._continuity.still_valid()
        results = self._noisy_results(valid) if self._is_noisy() else self._counted_results()
        if not (control and control in valid) or self._ending(control):
            return results
        # The control's group keeps the control's result, with what was read of it now.
        group, stored = self._groups[control], valid[control]
        now = results.setdefault(group, stored)
        if now is not stored and now.record and now.record.is_paired:
            results[group] = stored.with_record(raw=now.record.raw, run=self._terms.began)
        return results

    def _with_anchor(self, result: Result) -> Result:
        """Records which commit later runs are to time as their anchor."""
        plan, record = self.plan, result.record
        if not (record and record.is_paired):
            return result
        if not record.anchor:  # The series begins here.
            newest = next(arm for arm in reversed(plan.arms) if not self._ending(arm))
            return result.with_record(anchor=newest.commit)
        if self._anchor:
            return result.with_record(anchor=self._anchor.arm.commit)
        if plan.control and (plan.anchor or plan.anchor_is_lost):
            old = plan.stored[plan.control].record or record
            links = record.links - old.links
            return result.with_record(anchor=plan.control.commit, links=links)
        return result

    def _bridges(self, by_group: Mapping[Arm, Result]) -> Iterator[Bridge]:
        """Yields what this run read at each stored commit that gave it no scale."""
        for arm in self._continuity.across_a_break():
            result = None if self._ending(arm) else by_group[self._groups[arm]]
            if result and result.record:
                yield Bridge(arm.commit, result.value, result.record.group, result.record.error)

    def _provenance(self, result: Result, edition: str, bridges: Sequence[Bridge]) -> Result:
        """Records which suite gave the result, and what it can be compared with."""
        if not (record := result.record):
            return result
        was_compared = record.freedom or record.control or bridges or not record.is_paired
        result = result.with_record(
            quick=self._conditions.quick,
            suite=self._continuity.suite,
            edition="" if record.is_paired else edition,
            bridges=tuple(bridges) or record.bridges,
        )
        return dataclasses.replace(result, is_cut_off=bool(self.plan.control and not was_compared))

    def _without_a_value(self, arm: Arm, ending: Ending) -> Result:
        if ending.status != SKIPPED:
            return Result(None, cause=ending.cause)
        earlier = self.plan.arms[: self.plan.arms.index(arm)]
        has_run_before = not all(map(self._ending, earlier))
        return Result(math.nan, cause=ending.cause, is_lost=has_run_before)

    def count_measured(self) -> int:
        """Returns how many of the results were measured. The others are carried over."""
        groups = self._groups
        of_the_control = groups[self.plan.control] if self.plan.control else None
        new = {groups[arm] for arm in self.plan.stored_arms}
        if self.plan.control in self._continuity.still_valid():
            new.discard(of_the_control)
        return len(new & {group for row in self._rows() for group in row})

    def results(self) -> dict[Arm, Result]:
        """Returns the result of each commit that the run is to store."""
        experiment, groups, by_group = self._experiment, self._groups, self._by_group()
        edition, valid = self._continuity.edition(), self._continuity.still_valid()
        bridges = list(self._bridges(by_group))
        group_sizes = collections.Counter(groups.values())
        results = {}
        for arm in self.plan.stored_arms:
            job = experiment.twin(self.measured), groups[arm]
            if ending := self._ending(arm):
                result = self._without_a_value(arm, ending)
            else:
                result = self._with_anchor(by_group[groups[arm]])
                result = result.with_record(
                    shared=group_sizes[groups[arm]] > 1,
                    shared_for=experiment.shared_for(self.measured),
                )
                if calls_made := experiment.calls_made.get(job):  # Else a control's count stays.
                    result = result.with_record(calls=calls_made)
                if arm in valid:
                    result = joining.appended(valid[arm], result)
                result = self._provenance(result, edition, bridges)
            calls, output = experiment.calls.get(job, result.calls), experiment.output.get(job, "")
            results[arm] = dataclasses.replace(result, calls=calls, output=output)
        return results


class UntilJudged:
    """The stopping rule of a run: a case goes on while two neighbouring commits are unsure."""

    def __init__(self, runs: Iterable[CaseRun]) -> None:
        self._waiting: dict[Hashable, list[CaseRun]] = {}
        self._finished: list[list[CaseRun]] = []
        for run in runs:
            self._waiting.setdefault(run.plan.case.family, []).append(run)

    def wanted(self, blocks: int) -> dict[Case, set[Arm]]:
        wanted: dict[Case, set[Arm]] = {}
        for family, runs in list(self._waiting.items()):
            wishes = [wish for run in runs for wish in run.wanted(blocks).items()]
            for case, arms in wishes:
                wanted.setdefault(case, set()).update(arms)
            if not wishes:
                self._finished.append(self._waiting.pop(family))
        return wanted

    def newly_finished(self) -> list[list[CaseRun]]:
        """Returns the families that have had all their blocks since this was last asked."""
        finished, self._finished = self._finished, []
        return finished
