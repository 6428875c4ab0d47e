"""Narrows each suspicion down to two neighbours, and confirms it with fresh processes."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from time import monotonic

from ...measure.comparison import Comparison
from ...measure.runner import GivenUp, Runner, Task
from ...model.arms import Arm
from ...model.cases import Case
from ...model.changes import Change
from ...model.results import Cause
from ...stats import design
from ...units import counted
from . import screening
from .screening import Screen, Span
from .timeline import Timeline

MOST_BLOCKS = 16  # Of one confirmation.


class _BudgetSpent(Exception):
    pass


def _is_costly(case: Case) -> bool:
    """One sample of it takes a process, or a compilation."""
    return case.is_a_peak or bool(re.search(r"\.time_\w*compile\w*$", case.benchmark))


@dataclasses.dataclass
class Search:
    timeline: Timeline
    runner: Runner
    threshold: float
    explain: Callable[[Sequence[Case], Arm, Arm], Mapping[Case, list[Cause]]]
    deduplicate: bool = True
    notify: Callable[[str], None] = lambda message: None
    confirmations: int = 0  # That the command has made so far, in this search and in others.

    def __post_init__(self) -> None:
        self._margin, self._budget = math.log1p(self.threshold), math.inf
        self._screening = design.screening(self.threshold)
        self._screens: list[tuple[Case, Screen]] = []
        self.seconds = 0.0  # Of measuring. Builds do not count.
        self.changes: dict[tuple[Span, Case], Change] = {}
        self.ran: dict[Case, set[int]] = collections.defaultdict(set)
        # Why a case failed or was skipped, by place.
        self.endings: dict[Case, dict[int, str]] = collections.defaultdict(dict)
        self.failures: dict[Case, set[int]] = collections.defaultdict(set)  # Among the endings.
        # The slowdowns that screening has ruled out, where it passed a case that stayed unsure.
        self.screened_bounds: list[float] = []
        self.cases: Sequence[Case] = ()
        self.unfinished: list[Case] = []  # Time ran out in their search.

    def unseen(self, case: Case, span: Span) -> list[int]:
        seen = self.ran[case] | self.endings[case].keys() | self.timeline.unbuilt
        return [at for at in range(span[0] + 1, span[1]) if at not in seen]

    def run(self, cases: Sequence[Case], budget: float) -> None:
        """Finds every slowdown and lasting failure between the two ends, whatever that takes.

        What is then left of the budget goes to the costly cases, and after them to `_sweep`.
        """
        self.cases, every = cases, range(len(self.timeline.names))
        ends = [next(filter(self.timeline.arm, way), 0) for way in (every, every[::-1])]
        first = [case for case in cases if not _is_costly(case)] or cases
        self._search_between_ends(first, ends)
        never_ran = {x.family for x in first} - {x.family for x in first if self.ran[x]}
        self.unfinished = [x for x in cases if x not in first and x.family not in never_ran]
        self._budget = budget
        with contextlib.suppress(_BudgetSpent):
            for batch in self._waves(self.unfinished):
                self._search_between_ends(batch, ends)
                self.unfinished = [case for case in self.unfinished if case not in batch]
            self._sweep(cases, (0, every[-1]))

    def _search_between_ends(self, cases: Sequence[Case], ends: list[int]) -> None:
        self._search(cases, ends)
        stopped = [case for case in cases if self.ran[case] and ends[1] in self.endings[case]]
        while stopped:
            # Cases mostly stop together, so those that stop within one span are searched together.
            span = self._where_it_stops(stopped[0])
            alike = [case for case in stopped if self._where_it_stops(case) == span]
            inner = self.timeline.spread_over(self.unseen(alike[0], span), self.timeline.width - 2)
            if inner:
                self._search(alike, [span[0], *inner])
            else:
                self._confirm(span, alike)
                stopped = [case for case in stopped if case not in alike]

    def _where_it_stops(self, case: Case) -> Span:
        """Returns the last place at which the case ran, and the next at which it did not."""
        places_ended = self.endings[case].keys()
        last_ran = max(self.ran[case] - places_ended, default=min(self.ran[case]))
        return last_ran, min(at for at in places_ended if at > last_ran)

    def _waves(self, cases: Sequence[Case]) -> Iterator[list[Case]]:
        """Each has as many batches as can be measured at once."""
        batches, width = self.runner.batches(cases), self.runner.width
        for first in range(0, len(batches), width):
            yield list(itertools.chain(*batches[first : first + width]))

    def _sweep(self, cases: Sequence[Case], whole: Span) -> None:
        """Measures the places between equal ends, where a slowdown may have come and gone."""
        timeline = self.timeline
        while len(timeline.arms) < timeline.most_built:
            open_: dict[Span, list[Case]] = collections.defaultdict(list)
            for case in (case for case in cases if self.ran[case]):
                for span in itertools.pairwise(sorted(self.ran[case] | set(whole))):
                    open_[span] += [case] if self.unseen(case, span) else []
            if not (spans := [span for span, own in open_.items() if own]):
                return
            span = max(spans, key=lambda span: span[1] - span[0])
            unseen = sorted({at for case in open_[span] for at in self.unseen(case, span)})
            self._require_time(0.0)
            inner = timeline.spread_over(unseen, timeline.width - 2)
            for batch in self._waves(open_[span]):
                self._search(batch, [span[0], *inner, span[1]])

    def _require_time(self, spent: float) -> None:
        if self.seconds + spent > self._budget:
            raise _BudgetSpent

    @contextlib.contextmanager
    def _measuring(self, places: Collection[int]) -> Iterator[tuple[dict[int, Arm], Runner]]:
        """Gives the arms that build, and a runner that keeps to the budget.

        A task on a cluster is not interrupted, so there the budget holds only between them.
        """
        self._require_time(0.0)
        arms = {at: arm for at in sorted(places) if (arm := self.timeline.arm(at))}
        started = monotonic()

        def prepare(arms: Sequence[Arm], number: int) -> None:
            self._require_time(monotonic() - started)
            self.runner.prepare(arms, number)

        try:
            yield arms, dataclasses.replace(self.runner, prepare=prepare)
        finally:
            self.seconds += monotonic() - started

    def _search(self, cases: Sequence[Case], places: list[int]) -> None:
        screens = self._screen(cases, places)
        suspects: dict[Span, dict[Case, float]] = collections.defaultdict(dict)
        for case, screen in screens.items():
            for part, gap in screen.gaps.items():
                suspects[part][case] = gap
        others, self.unfinished = (
            self.unfinished,
            [*self.unfinished, *itertools.chain(*suspects.values())],
        )
        for part in sorted(suspects):
            self._locate(part, suspects[part])
        while self._screens:  # The finest first: a span that is confirmed settles those around it.
            case, screen = self._screens.pop()
            self._confirm_creep(case, screen)
            self._confirm_unbounded(case, screen)
        self.unfinished = others

    def _screen(self, cases: Sequence[Case], places: Sequence[int]) -> dict[Case, Screen]:
        def tasks(arms: Mapping[int, Arm]) -> Iterator[Task[dict[Case, Screen]]]:
            for batch in self.runner.batches(cases):
                terms = batch, arms, self._screening, self.deduplicate
                task = Task(functools.partial(screening.screen, *terms), batch)
                where = counted(len(arms), self.timeline.noun)
                self._say(f"Screening {task.name} at {where}", monotonic() - started)
                yield task

        screens: dict[Case, Screen] = {}
        with self._measuring(places) as (arms, runner):
            started = monotonic()
            for task, found in runner.each(tasks(arms)):
                if isinstance(found, GivenUp):
                    endings = dict.fromkeys(arms, found.cause)
                    found = dict.fromkeys(task.cases, Screen({}, {}, endings, failures=set(arms)))
                for case, screen in found.items():
                    self.ran[case].update(screen.levels)
                    self.endings[case] |= screen.endings
                    self.failures[case] |= screen.failures
                self._screens += found.items()
                screens |= found
        return screens

    def _say(self, doing: str, spent: float = 0.0) -> None:
        workers = f", {counted(self.runner.width, 'worker')}" if self.runner.cluster else ""
        self.notify(f"[{self.seconds + spent:3.0f} s{workers}] {doing}")

    def _narrowest(self, case: Case, span: Span) -> Iterator[Span]:
        """The suspect parts of a span, each too narrow to be divided further."""
        untried = [at for at in range(span[0] + 1, span[1]) if at not in self.endings[case]]
        if not (inner := self.timeline.spread_over(untried, self.timeline.width - 2)):
            yield span
            return
        for part in self._screen([case], [*span, *inner])[case].gaps:
            yield from self._narrowest(case, part)

    def _steps(self) -> set[Span]:
        return {span for (span, _), x in self.changes.items() if x.is_slower}

    def _confirm(self, span: Span, cases: Sequence[Case]) -> None:
        if not (cases := [case for case in cases if (span, case) not in self.changes]):
            return
        with self._measuring(span) as (arms, runner):
            a, b = arms.values()
            self._say(f"Confirming {b.title} in {counted(len(cases), 'case')}")
            # Nobody knows how many confirmations there will be. So the nth gets 1 / (n (n + 1)) of
            # the run's false alarms, and these fractions add up to 1.
            self.confirmations += 1
            shares = self.confirmations * (self.confirmations + 1) * len(cases)
            changes = Comparison(
                [a, b],
                design.gate(self.threshold, shares, MOST_BLOCKS),
                self.deduplicate,
                abandon_below=1 + self._screening.effect,
            ).run(runner, cases)
            for is_timed in (True, False):
                own = [change for change in changes if change.case.is_timed == is_timed]
                known = {x.case: self._of_a_time(span, x.case) for x in own if x.is_slower}
                causes = {case: x for case, x in known.items() if x}
                causes |= self.explain([case for case in known if case not in causes], a, b)
                for x in own:
                    self.changes[span, x.case] = dataclasses.replace(x, causes=causes.get(x.case))

    def _of_a_time(self, span: Span, case: Case) -> list[Cause]:
        """A count or a peak has no evidence beyond that of the same call's time."""
        for (own, other), change in self.changes.items():
            is_alike = (own, other.family, other.params) == (span, case.family, case.params)
            if is_alike and other.is_timed and not case.is_timed and change.causes:
                return [cause for cause in change.causes if cause.kind != "python"]
        return []

    def _confirmed_within(self, case: Case, span: Span) -> list[float]:
        return [
            math.log(change.ratio)
            for ((a, b), own), change in self.changes.items()
            if own == case and span[0] <= a and b <= span[1]
            if change.is_slower and change.ratio
        ]

    def _locate(self, span: Span, gaps: Mapping[Case, float]) -> None:
        """Finds the steps behind each case's gap.

        Cases mostly slow down together, so each is first tried at the steps that are known. One
        that these do not explain then leads a new search: a count if possible, since it needs only
        one block, or else the time that rose most.
        """
        waiting = sorted(gaps, key=lambda case: (not case.is_noisy, gaps[case]), reverse=True)
        while waiting:
            for step in sorted(x for x in self._steps() if span[0] <= x[0] and x[1] <= span[1]):
                self._confirm(step, waiting)
                waiting = [case for case in waiting if self._is_open(case, span, gaps[case])]
            if waiting:
                lead = waiting.pop(0)
                for part in list(self._narrowest(lead, span)):
                    self._confirm(part, [lead])

    def _is_open(self, case: Case, span: Span, gap: float) -> bool:
        confirmed = self._confirmed_within(case, span)
        least = self._margin if confirmed else math.log1p(self._screening.effect)
        return gap - sum(confirmed) >= least

    def _confirm_creep(self, case: Case, screen: Screen) -> None:
        """Between the confirmed steps, a case may rise by many that are each too small."""
        stretches: list[dict[int, float]] = [{}]
        for a, b in itertools.pairwise(screen.levels):
            if self._confirmed_within(case, (a, b)):
                stretches.append({})
            else:
                stretches[-1] |= {a: screen.levels[a], b: screen.levels[b]}
        for rise, span in map(screening.largest_rise, stretches):
            if span and rise - screen.margin > self._margin:
                self._confirm(span, [case])

    def _confirm_unbounded(self, case: Case, screen: Screen) -> None:
        """A case that screening could not bound is not passed for want of a suspicion."""
        for span, bound in screen.bounds.items():
            if self._confirmed_within(case, span):
                continue
            if bound < design.largest_doubt(self.threshold):
                self.screened_bounds.append(bound)
            else:
                self._confirm(span, [case])
