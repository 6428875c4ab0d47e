"""Measures one batch of cases over a stretch of history."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..model.arms import Arm
from ..model.cases import Case
from ..model.results import METHOD, Bridge, Record, Result
from ..stats import block_model
from ..stats.design import HISTORY, PEAKS
from ..stats.estimates import KNOWN_DF, PEAK_ERROR
from ..system.processes import Reply
from . import joining
from .continuity import Continuity
from .experiment import Experiment
from .plans import Anchor, Conditions, Plan

# For a tracked value that does not repeat.
UNSTEADY_BLOCKS = 5
# Each block starts an accelerator once for each build.
MOST_BLOCKS_ON_A_DEVICE = 12


class CaseRun:
    """What an experiment knows so far of one planned case."""

    def __init__(self, plan: Plan, experiment: Experiment, conditions: Conditions) -> None:
        self.plan, self._case, self._experiment, self._conditions = (
            plan,
            plan.case,
            experiment,
            conditions,
        )
        self.measured, *self._divisors = plan.operands or [plan.case]
        self._design = PEAKS if plan.case.about["type"] == "peakmemory" else HISTORY
        self._continuity = Continuity(plan, experiment, conditions, self._readings)

    @property
    def _groups(self) -> dict[Arm, Arm]:
        return {arm: self._experiment.groups[self.measured][arm] for arm in self.plan.arms}

    @property
    def _anchor(self) -> Anchor | None:
        """The plan's anchor, as long as it and the control both run."""
        anchor, control = self.plan.anchor, self.plan.control
        runs = anchor and control and not (self._ending(anchor.arm) or self._ending(control))
        return anchor if runs else None

    def _ending(self, arm: Arm) -> Reply | None:
        endings = (self._experiment.ending(x, arm) for x in (self.measured, *self._divisors))
        return next(filter(None, endings), None)

    def _rows(self) -> list[dict[Arm, Any]]:
        groups = self._experiment.groups[self.measured]
        arms = self.plan.all_arms if self._anchor else self.plan.arms
        standing = {groups[arm]: arm for arm in arms if not self._ending(arm)}
        rows = {
            number: {group: row[group] for group in standing if group in row}
            for number, row in self._experiment.readings(self.measured).items()
        }
        for divisor, (group, arm) in itertools.product(self._divisors, standing.items()):
            own = self._experiment.groups[divisor][arm]
            under = {
                n: row[own] for n, row in self._experiment.readings(divisor).items() if own in row
            }
            for number in (number for number, row in rows.items() if group in row):
                rows[number][group] /= under.get(number) or statistics.median(under.values())
        return [row for row in rows.values() if row]

    def _is_noisy(self) -> bool:
        """A tracked time that is not above zero has no logarithm, and is kept as it is."""
        values = (x for row in self._rows() for x in row.values())
        return self._case.is_noisy and all(isinstance(x, int | float) and x > 0 for x in values)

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
        (group, *others) = set(self._groups.values()) or [None]
        if not (group and self.plan.control) or others or self._case.harness.get("every_run"):
            return False
        record = self.plan.stored[self.plan.control].record
        if not (record and record.method == METHOD and not record.quick):
            return False
        # That a case needs no build is known only once it has run without one. An ordinary count
        # may rest on anything, and reading it again shows whether it does.
        has_to_run = not group.build or not (self._case.harness or self._case.is_noisy)
        if not self._rows() and (has_to_run or self._continuity.failed_when_watched):
            return False
        return self.plan.control in self._continuity.still_valid()

    def wanted(self, blocks: int) -> dict[Case, set[Arm]]:
        """The arms that need another block, when `blocks` have been taken."""
        arms = self._in_doubt(blocks)
        if self._anchor and self.plan.control in arms:
            arms.add(self._anchor.arm)
        # A divisor that all arms share cannot decide between them.
        needed = (
            x
            for x in self._divisors
            if blocks < HISTORY.least_blocks
            or len({self._experiment.groups[x][s] for s in arms}) > 1
        )
        return dict.fromkeys((self.measured, *needed), arms) if arms else {}

    def _in_doubt(self, blocks: int) -> set[Arm]:
        groups = {arm: group for arm, group in self._groups.items() if not self._ending(arm)}
        if self._is_the_controls() or blocks >= self._most_blocks():
            return set()
        if blocks < max(self._least_blocks(), 1):
            return set(groups)
        if not self._is_noisy():
            return set()
        fit = self._fit()
        pairs = (pair for pair in itertools.pairwise(groups) if len({*map(groups.get, pair)}) > 1)
        return {
            x for a, b in pairs if not self._is_finished(fit, groups[a], groups[b]) for x in (a, b)
        }

    def _asked_blocks(self) -> int:
        return max(self._conditions.least_blocks, int(self._case.about.get("rounds", 0)))

    def _most_blocks(self) -> int:
        runner = self._conditions.runner
        usual = MOST_BLOCKS_ON_A_DEVICE if runner.is_slow_to_start else self._design.most_blocks
        most = 1 if runner.quick else max(usual, self._asked_blocks())
        return min(most, self._case.about.get("most_sets", most))

    def _least_blocks(self) -> int:
        if self._is_noisy():
            return max(self._asked_blocks(), self._design.least_blocks)
        # One block shows that counts agree. A difference has to show again.
        rows = self._rows()
        if any(row != rows[0] for row in rows):
            return UNSTEADY_BLOCKS
        if any(map(self._continuity.has_another_count, self.plan.stored)):
            return 2
        return 2 if rows and len(set(map(repr, rows[0].values()))) > 1 else 1

    def _is_finished(self, fit: block_model.Fit[Arm], a: Arm, b: Arm) -> bool:
        seconds = self._experiment.seconds[self._experiment.twin(self.measured)]
        return self._design.is_finished(fit.compare(a, b), seconds / len(fit.levels))

    def _by_group(self) -> dict[Arm, Result]:
        rows, groups, plan, run = self._rows(), self._groups, self.plan, self._conditions.run
        found, valid = {}, self._continuity.still_valid()
        if self._is_noisy():
            fit = self._fit()
            controls = {groups[s]: x for s, x in valid.items() if groups[s] in fit.levels}
            paired = not self._conditions.runner.quick and any(arm.build for arm in plan.arms)
            anchor = self._anchor
            timed = anchor and (self._experiment.groups[self.measured][anchor.arm], anchor.result)
            found = joining.joined(fit, controls, run, paired, self._design, timed)
        else:
            for group in dict.fromkeys(group for row in rows for group in row):
                values = [row[group] for row in rows if group in row]
                found[group] = Result(values[0])
                if all(isinstance(value, int | float) for value in values):
                    record = Record(run, joining.new_name())
                    found[group] = Result(statistics.median_low(values), values, record=record)
        if plan.control and plan.control in valid and not self._ending(plan.control):
            # The control's group keeps the control's result, with what was read of it now.
            group, stored = groups[plan.control], plan.stored[plan.control]
            if group not in found:
                found[group] = stored
            elif (now := found[group].record) and now.is_paired:
                found[group] = joining.with_record(stored, raw=now.raw, run=run)
        return found

    def _with_anchor(self, result: Result) -> Result:
        """Records which commit later runs are to time as their anchor."""
        plan, record = self.plan, result.record
        if not (record and record.is_paired):
            return result
        if not record.anchor:  # The series begins here.
            newest = next(arm for arm in reversed(plan.arms) if not self._ending(arm))
            return joining.with_record(result, anchor=newest.commit)
        if self._anchor:
            return joining.with_record(result, anchor=self._anchor.arm.commit)
        if plan.control and (plan.anchor or plan.anchor_is_lost):
            old = plan.stored[plan.control].record or record
            links = record.links - old.links
            return joining.with_record(result, anchor=plan.control.commit, links=links)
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
        result = joining.with_record(
            result,
            quick=self._conditions.runner.quick,
            suite=self._continuity.suite,
            edition="" if record.is_paired else edition,
            bridges=tuple(bridges) or record.bridges,
        )
        return dataclasses.replace(result, is_cut_off=bool(self.plan.control and not was_compared))

    def results(self) -> dict[Arm, Result]:
        groups, by_group, found = self._groups, self._by_group(), {}
        edition, valid = self._continuity.edition(), self._continuity.still_valid()
        bridges = list(self._bridges(by_group))
        only_compared = self.plan.control, *self.plan.neighbours
        for arm in (arm for arm in self.plan.arms if arm not in only_compared):
            job = self._experiment.twin(self.measured), groups[arm]
            if ending := self._ending(arm):
                skipped = ending.status == "skipped"
                earlier = self.plan.arms[: self.plan.arms.index(arm)]
                lost = skipped and not all(map(self._ending, earlier))
                result = Result(math.nan if skipped else None, cause=ending.value, is_lost=lost)
            else:
                shared = list(groups.values()).count(groups[arm]) > 1
                result = joining.with_record(
                    self._with_anchor(by_group[groups[arm]]), shared=shared
                )
                if made := self._experiment.calls_made.get(job, 0):  # Else a control's count stays.
                    result = joining.with_record(result, calls=made)
                if arm in valid:
                    result = joining.appended(valid[arm], result)
                result = self._provenance(result, edition, bridges)
            calls, output = (
                self._experiment.calls.get(job, result.calls),
                self._experiment.output.get(job, ""),
            )
            found[arm] = dataclasses.replace(result, calls=calls, output=output)
        return found


Found = dict[Case, dict[Arm, Result]]


def measure(plans: Sequence[Plan], conditions: Conditions) -> Iterator[tuple[Experiment, Found]]:
    """Takes blocks until every case is finished, and yields each family as soon as it is."""
    arms: dict[Case, dict[Arm, None]] = {}
    for plan in plans:
        for case in plan.operands or [plan.case]:
            arms.setdefault(case, {}).update(dict.fromkeys(plan.all_arms))
    experiment = Experiment(
        conditions.runner, {case: list(own) for case, own in arms.items()}, conditions.deduplicate
    )
    waiting: dict[Any, list[CaseRun]] = {}
    for plan in plans:
        waiting.setdefault(plan.case.family, []).append(CaseRun(plan, experiment, conditions))
    for number in itertools.count():
        wanted: dict[Case, set[Arm]] = {}
        for family, every in list(waiting.items()):
            wishes = [x for each in every for x in each.wanted(number).items()]
            for case, own in wishes:
                wanted.setdefault(case, set()).update(own)
            if not wishes:
                yield experiment, {each.plan.case: each.results() for each in waiting.pop(family)}
        if not wanted:
            return
        experiment.take_block(wanted, number)
