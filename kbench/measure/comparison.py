"""Compares two arms. Each case that is still unsure gets one more block in every pass."""

import dataclasses
import functools
import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import Any

from ..model.arms import Arm
from ..model.cases import Case, is_quotient
from ..model.changes import Change
from ..stats import estimates
from ..stats.design import UNSURE, Design, largest_doubt
from ..stats.estimates import Estimate
from ..units import counted
from .experiment import Experiment
from .runner import GivenUp, Runner, Task, nothing

Pair = tuple[float, float]  # What A and B read in one block.
Report = Callable[[str, float], None]  # Is told how far it is, and the most seconds left.


def left_out(case: Case, platform: str, patterns: Sequence[str] | None) -> Change | None:
    """Why a case is not compared, if it is not.

    Plain JAX is compared only if one of the `patterns` names it. With None it always is.
    """
    reason, name = case.missing_hardware(platform), case.plain_params().get("implementation", "")
    if is_quotient(case.about) and not reason:
        reason = "a quotient of two times, each of which is compared on its own"
    if case.is_baseline and patterns is not None and not any(name in x for x in patterns):
        reason = (
            reason or f"plain JAX, the same in both commits; a -b that names {name} compares it"
        )
    return Change(case=case, verdict="skipped", ended_at="both", reason=reason) if reason else None


def _ratio(log: float) -> float:
    return math.exp(log) if log < 700 else math.inf


def _repeating(pairs: Sequence[Pair], error: float, blocks: int) -> Estimate | None:
    """For values that repeat to within a known error, which need no test.

    One pair shows that the arms agree. A difference has to show again in a second.
    """

    def agree(*values: float) -> bool:
        return math.isclose(min(values), max(values), rel_tol=2 * error)

    a, b = zip(*pairs, strict=True)
    if not (agree(*a) and agree(*b) if pairs[1:] else agree(*a, *b)):
        return None
    log_ratio = estimates.log_ratio(statistics.median(a), statistics.median(b))
    return Estimate(log_ratio, error, estimates.KNOWN_DF, blocks)


def judge(case: Case, pairs: Sequence[Pair], design: Design, is_shared: bool = False) -> Change:
    logs = [estimates.log_ratio(*pair) for pair in pairs]
    estimate = estimates.of_pairs(logs)
    if is_shared or case.unit != "seconds":
        is_peak = case.about["type"] == "peakmemory" and not is_shared
        direct = _repeating(pairs, estimates.PEAK_ERROR if is_peak else 0, design.least_blocks)
        estimate = direct if direct and design.verdict(direct) != UNSURE else estimate
    low, high = map(_ratio, design.interval(estimate))
    before, after = map(statistics.median, zip(*pairs, strict=True))
    return Change(
        case=case,
        verdict=design.verdict(estimate),
        before=before,
        after=after,
        ratio=_ratio(estimate.log_ratio),
        low=low,
        high=high,
        largest_slowdown=design.largest_slowdown(estimate),
        pairs=list(map(_ratio, logs)),
        is_shared=is_shared,
    )


@dataclasses.dataclass
class Comparison:
    arms: Sequence[Arm]
    design: Design
    deduplicate: bool = True
    # For a caller that seeks only slowdowns: a case with a lower ratio gets no further blocks,
    # once it could pass as unsure.
    abandon_below: float = 0.0

    def run(
        self,
        runner: Runner,
        cases: Sequence[Case],
        seconds: float = math.inf,
        report: Report = nothing,
    ) -> list[Change]:
        if runner.cluster:
            return self._on_a_cluster(runner, cases, seconds, report)
        return self._in_passes(cases, seconds, seconds, report, runner)

    def _on_a_cluster(
        self, runner: Runner, cases: Sequence[Case], seconds: float, report: Report
    ) -> list[Change]:
        """Each batch gets its share of the time that is left. What it spares goes to later ones."""
        deadline, changes = monotonic() + seconds, {case: Change(case=case) for case in cases}
        batches = sorted(runner.batches(cases), key=len, reverse=True)

        def tasks() -> Iterator[Task[Change]]:
            for begun, batch in enumerate(batches):
                if (left := deadline - monotonic()) <= 0:
                    return
                waiting = sum(map(len, batches[begun:]))
                report(f"{counted(runner.width, 'worker')}: {waiting} to begin", left)
                share = left * runner.width * len(batch) / waiting
                yield Task(functools.partial(self._in_passes, batch, left, share, nothing), batch)

        for task, item in runner.each(tasks()):
            if isinstance(item, GivenUp):
                ending: dict[str, Any] = {"verdict": "failed", "ended_at": "both"}
                changes |= {x: Change(case=x, reason=item.cause, **ending) for x in task.cases}
            else:
                changes[item.case] = item
        return list(changes.values())

    def _in_passes(
        self, cases: Sequence[Case], seconds: float, share: float, report: Report, runner: Runner
    ) -> list[Change]:
        """It stops after `share` seconds, or later if it has too few blocks for any verdict."""
        deadline, changes = monotonic() + seconds, {case: Change(case=case) for case in cases}
        batches, experiments = runner.batches(cases), dict[Case, Experiment]()
        for number in range(self.design.most_blocks):
            if number == self.design.least_blocks and share < seconds:
                deadline -= seconds - share
            unsure = {case for case, change in changes.items() if self._is_open(change)}
            if not unsure or monotonic() > deadline:
                break
            seconds_left = deadline - monotonic()
            report(f"Block {number + 1}: {len(unsure)} unsure", seconds_left)
            runner.prepare(self.arms, number)
            deadline = monotonic() + seconds_left  # Starting interpreters is not measuring.
            for batch in random.sample(batches, len(batches)):
                wanted = {case: self.arms for case in batch if case in unsure}
                if not wanted or monotonic() > deadline:
                    continue
                if batch[0] not in experiments:
                    arms = dict.fromkeys(batch, self.arms)
                    experiments[batch[0]] = Experiment(runner, arms, self.deduplicate)
                deadline += experiments[batch[0]].take_block(wanted, number)
                changes |= {case: self._analyse(experiments[batch[0]], case) for case in wanted}
        return list(changes.values())

    def _is_open(self, change: Change) -> bool:
        has_enough = len(change.pairs) >= self.design.least_blocks
        could_pass = change.largest_slowdown < largest_doubt(self.design.bound)
        is_abandoned = has_enough and could_pass and (change.ratio or 0) < self.abandon_below
        return change.verdict == UNSURE and not is_abandoned

    def _analyse(self, experiment: Experiment, case: Case) -> Change:
        named = zip("AB", self.arms, strict=True)
        if ended := {name: reply for name, arm in named if (reply := experiment.ending(case, arm))}:
            failed = [name for name, reply in ended.items() if reply.status == "failed"]
            at = failed or list(ended)
            verdict = "failed" if failed else "lost" if at == ["B"] else "skipped"
            where, reason = "both" if at[1:] else at[0], ended[at[-1]].value
            return Change(case=case, verdict=verdict, ended_at=where, reason=reason)
        a, b = (experiment.groups[case][arm] for arm in self.arms)
        pairs = [(row[a], row[b]) for row in experiment.readings(case).values()]
        is_number = [isinstance(value, int | float) for value in pairs[-1]]
        if not all(is_number):
            verdict, where = ("lost", "B") if is_number[0] else ("skipped", "both")
            reason = "its value is not a number"
            return Change(case=case, verdict=verdict, ended_at=where, reason=reason)
        return judge(case, pairs, self.design, is_shared=a is b)
