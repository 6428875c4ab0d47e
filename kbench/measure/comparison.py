"""Compares two arms. Each case that is still unsure gets one more block, until time runs out."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from time import monotonic

from ..model.arms import Arm
from ..model.cases import Case, is_quotient
from ..model.changes import Change
from ..model.endings import FAILED, Ending
from ..stats import estimates
from ..stats.design import UNSURE, Design, largest_doubt
from ..stats.estimates import Estimate
from ..units import counted
from .experiment import Experiment
from .grouping import Grouping
from .host import Host
from .loop import BlockBegins, BlockTaken, take_blocks
from .runner import Begun, GivenUp, LocalRunner, Runner, Task

Pair = tuple[float, float]  # What A and B read in one block.


@dataclasses.dataclass(frozen=True)
class Progress:
    how_far: str
    most_seconds_left: float


def left_out(case: Case, platform: str, patterns: Sequence[str] | None) -> Change | None:
    """Returns the case as skipped, with the reason, if it is not to be compared.

    Plain JAX is compared only if one of the `patterns` names it. With None it always is.
    """
    name = case.plain_params().get("implementation", "")
    is_asked_for = (
        patterns is None or not case.is_baseline or any(name in text for text in patterns)
    )
    if missing := case.missing_hardware(platform):
        reason = missing
    elif is_quotient(case.about):
        reason = "a quotient of two times, each of which is compared on its own"
    elif not is_asked_for:
        reason = f"plain JAX, the same in both commits; a -b that names {name} compares it"
    else:
        return None
    return Change(case=case, verdict="skipped", ended_at="both", reason=reason)


def _ratio(log: float) -> float:
    return math.exp(log) if log < 700 else math.inf


def _repeating(pairs: Sequence[Pair], error: float, blocks: int) -> Estimate | None:
    """Returns the estimate for values that repeat to within a known error, if they do.

    One pair shows that the arms agree. A difference has to show again in a second.
    """

    def agree(*values: float) -> bool:
        return math.isclose(min(values), max(values), rel_tol=2 * error)

    a, b = zip(*pairs, strict=True)
    repeats = agree(*a, *b) if len(pairs) == 1 else agree(*a) and agree(*b)
    if not repeats:
        return None
    log_ratio = estimates.log_ratio(statistics.median(a), statistics.median(b))
    return Estimate(log_ratio, error, estimates.KNOWN_DF, blocks)


def judge(case: Case, pairs: Sequence[Pair], design: Design, is_shared: bool = False) -> Change:
    logs = [estimates.log_ratio(*pair) for pair in pairs]
    estimate = estimates.of_pairs(logs)
    if is_shared or case.unit != "seconds":
        is_peak = case.about["type"] == "peakmemory" and not is_shared
        direct = _repeating(pairs, estimates.PEAK_ERROR if is_peak else 0, design.least_blocks)
        if direct and design.verdict(direct) != UNSURE:
            estimate = direct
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


def _ended(case: Case, at_a: Ending | None, at_b: Ending | None) -> Change:
    """Returns the change of a case that one arm, or both, did not measure."""
    endings = {name: ending for name, ending in (("A", at_a), ("B", at_b)) if ending}
    failures = {name: ending for name, ending in endings.items() if ending.is_a_failure}
    telling = failures or endings
    *_, (last, ending) = telling.items()
    where = "both" if len(telling) == 2 else last
    is_lost = where == "B" and not failures
    verdict = "lost" if is_lost else ending.status
    return Change(case=case, verdict=verdict, ended_at=where, reason=ending.cause)


def change_in(experiment: Experiment, case: Case, arms: Sequence[Arm], design: Design) -> Change:
    """Returns the verdict on the blocks that a case has had so far."""
    at_a, at_b = (experiment.ending(case, arm) for arm in arms)
    if at_a or at_b:
        return _ended(case, at_a, at_b)
    a, b = (experiment.groups[case][arm] for arm in arms)
    pairs = [(row[a], row[b]) for row in experiment.readings(case).values()]
    has_a, has_b = (isinstance(value, int | float) for value in pairs[-1])
    if not (has_a and has_b):
        verdict, where = ("lost", "B") if has_a else ("skipped", "both")
        reason = "its value is not a number"
        return Change(case=case, verdict=verdict, ended_at=where, reason=reason)
    return judge(case, pairs, design, is_shared=a is b)


class _Batch:
    """It deduplicates only with its first block, which the time may never reach."""

    def __init__(self, host: Host, cases: Sequence[Case], comparison: "Comparison") -> None:
        self._host, self._comparison = host, comparison
        self._arms = dict.fromkeys(cases, comparison.arms)

    @functools.cached_property
    def experiment(self) -> Experiment:
        return Experiment(
            self._host, Grouping(self._host, self._arms, self._comparison.deduplicate)
        )

    def has(self, member: Case) -> bool:
        return member in self._arms

    def take_block(self, wanted: dict[Case, Sequence[Arm]], number: int) -> float:
        return self.experiment.take_block(wanted, number)


@dataclasses.dataclass(frozen=True)
class UntilSure:
    """The stopping rule of a comparison. `changes` has each case's verdict so far."""

    comparison: "Comparison"
    changes: Mapping[Case, Change]

    def _is_open(self, change: Change) -> bool:
        design = self.comparison.design
        has_enough = len(change.pairs) >= design.least_blocks
        could_pass = change.largest_slowdown < largest_doubt(design.bound)
        is_of_no_interest = (change.ratio or 0) < self.comparison.abandon_below
        return change.verdict == UNSURE and not (has_enough and could_pass and is_of_no_interest)

    def wanted(self, blocks: int) -> dict[Case, Sequence[Arm]]:
        if blocks >= self.comparison.design.most_blocks:
            return {}
        unsure = [case for case, change in self.changes.items() if self._is_open(change)]
        return dict.fromkeys(unsure, self.comparison.arms)


@dataclasses.dataclass(frozen=True)
class Comparison:
    arms: Sequence[Arm]
    design: Design
    deduplicate: bool = True
    # For a caller that seeks only slowdowns: a case with a lower ratio gets no further blocks,
    # once it could pass as unsure.
    abandon_below: float = 0.0

    def run(
        self, runner: Runner, cases: Sequence[Case], seconds: float = math.inf
    ) -> Iterator[Progress | Change]:
        """Yields how far it is as it goes, and at its end a change for each case, in order."""
        if isinstance(runner, LocalRunner):
            return self._on_one_host(runner.batches(cases), cases, seconds, seconds, runner.host)
        return self._on_a_cluster(runner, cases, seconds)

    def changes(
        self, runner: Runner, cases: Sequence[Case], seconds: float = math.inf
    ) -> list[Change]:
        return [event for event in self.run(runner, cases, seconds) if isinstance(event, Change)]

    def _on_one_host(
        self,
        batches: Sequence[Sequence[Case]],
        cases: Sequence[Case],
        seconds: float,
        share: float,
        host: Host,
    ) -> Iterator[Progress | Change]:
        """It stops after `share` seconds, or after `seconds` while it has too few blocks."""
        changes = {case: Change(case=case) for case in cases}
        measured = [_Batch(host, batch, self) for batch in batches]
        deadline = monotonic() + seconds
        for event in take_blocks(measured, UntilSure(self, changes)):
            if isinstance(event, BlockBegins):
                if event.number == self.design.least_blocks and share < seconds:
                    deadline -= seconds - share
                seconds_left = deadline - monotonic()
                if seconds_left < 0:
                    break
                yield Progress(f"Block {event.number + 1}: {event.waiting} unsure", seconds_left)
                if event.number == 0:  # Finding keys starts interpreters too, and so all at once.
                    _ = measured[0].experiment
                host.workers.prepare(self.arms, event.number)
                deadline = monotonic() + seconds_left  # Starting interpreters is not measuring.
            elif isinstance(event, BlockTaken):
                for case in event.members:
                    batch = next(batch for batch in measured if batch.has(case))
                    changes[case] = change_in(batch.experiment, case, self.arms, self.design)
                deadline += event.startup_seconds
                if monotonic() > deadline:
                    break
        yield from changes.values()

    def _tasks(
        self, runner: Runner, batches: Sequence[Sequence[Case]], deadline: float
    ) -> Iterator[Task[Progress | Change]]:
        """Each batch gets its share of the time that is left. What it spares goes to later ones."""
        waiting = sum(map(len, batches))
        for batch in batches:
            seconds_left = deadline - monotonic()
            if seconds_left <= 0:
                return
            share = seconds_left * runner.width * len(batch) / waiting
            run = functools.partial(self._on_one_host, [batch], batch, seconds_left, share)
            yield Task(run, batch)
            waiting -= len(batch)

    def _on_a_cluster(
        self, runner: Runner, cases: Sequence[Case], seconds: float
    ) -> Iterator[Progress | Change]:
        changes = {case: Change(case=case) for case in cases}
        batches = sorted(runner.batches(cases), key=len, reverse=True)
        deadline, waiting = monotonic() + seconds, len(cases)
        for task, item in runner.follow(self._tasks(runner, batches, deadline)):
            if isinstance(item, Begun):
                how_far = f"{counted(runner.width, 'worker')}: {waiting} to begin"
                yield Progress(how_far, deadline - monotonic())
                waiting -= len(task.cases)
            elif isinstance(item, GivenUp):
                given_up = Ending(FAILED, item.cause)
                changes |= {case: _ended(case, given_up, given_up) for case in task.cases}
            elif isinstance(item, Change):
                changes[item.case] = item
        yield from changes.values()
