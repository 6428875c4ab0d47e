"""Narrows each suspicion down to two neighbours, and confirms it with fresh processes."""

import collections
import contextlib
import functools
import itertools
import math
import re
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from time import monotonic
from typing import TypeVar

from ...measure.causes.inquiry import Inquiry
from ...measure.comparison import Comparison
from ...measure.loop import BlockBegins
from ...measure.runner import Begun, GivenUp, Runner, Task
from ...model.arms import Arm
from ...model.cases import Case
from ...model.changes import Change
from ...model.endings import FAILED, Ending
from ...project.settings import Settings
from ...stats import design
from ...units import counted
from . import screening
from .explaining import explained
from .screening import Screen, Span
from .timeline import Timeline

MOST_BLOCKS = 16  # Of one confirmation.
# Speed-ups are not what was asked for, so only the largest are confirmed.
MOST_FASTER_SPANS, MOST_FASTER_CASES = 3, 4


Outcome = TypeVar("Outcome")
# A part of the search. It yields a line when it begins something, and None at any other point
# where it may be stopped.
Work = Generator[str | None, None, Outcome]


def _is_costly(case: Case) -> bool:
    """Returns whether one sample of it takes a process, or a compilation."""
    return case.is_a_peak or bool(re.search(r"\.time_\w*compile\w*$", case.benchmark))


def _is_within(inner: Span, outer: Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


class Search:
    """`confirmations` are those that the command has made so far, in other searches."""

    def __init__(
        self,
        timeline: Timeline,
        runner: Runner,
        threshold: float,
        inquiry: Inquiry,
        settings: Settings,
        confirmations: int = 0,
    ) -> None:
        self.timeline, self.threshold, self.confirmations = timeline, threshold, confirmations
        self._runner, self._inquiry, self._settings = runner, inquiry, settings
        self._margin = math.log1p(threshold)
        self._screening = design.screening(threshold)
        self._screens: list[tuple[Case, Screen]] = []
        self._seconds_before = 0.0
        self._measuring_since: float | None = None

        self.cases: Sequence[Case] = ()
        self.changes: dict[tuple[Span, Case], Change] = {}
        self.ran: dict[Case, set[int]] = collections.defaultdict(set)
        # Why a case failed or was skipped, by place, in words that may be published.
        self.endings: dict[Case, dict[int, Ending]] = collections.defaultdict(dict)
        # The slowdowns that screening has ruled out, where it passed a case that stayed unsure.
        self.screened_bounds: list[float] = []
        self.unfinished: list[Case] = []  # Time ran out in their search.
        self.widest_screens: dict[Case, Screen] = {}
        self.speed_ups: dict[tuple[Span, Case], Change] = {}
        self._falls: dict[tuple[Span, Case], float] = {}

    @property
    def seconds(self) -> float:
        """The time spent measuring. Builds do not count."""
        running = 0.0 if self._measuring_since is None else monotonic() - self._measuring_since
        return self._seconds_before + running

    def unseen(self, case: Case, span: Span) -> list[int]:
        """Returns the places inside the span at which the case has not been tried."""
        seen = self.ran[case] | self.endings[case].keys() | self.timeline.unbuilt
        return [place for place in range(span[0] + 1, span[1]) if place not in seen]

    def failures(self, case: Case) -> set[int]:
        return {place for place, ending in self.endings[case].items() if ending.is_a_failure}

    def run(self, cases: Sequence[Case], budget: float) -> Iterator[str]:
        """Finds every slowdown and lasting failure between the two ends, whatever that takes.

        What is then left of the budget goes to the costly cases, and after them to `_sweep`.
        It yields a line on each thing that it begins.
        """
        self.cases, places = cases, range(len(self.timeline.names))
        ends = [next(filter(self.timeline.arm, way), 0) for way in (places, places[::-1])]
        first = [case for case in cases if not _is_costly(case)] or cases
        yield from filter(None, self._search_between_ends(first, ends))

        families_that_ran = {case.family for case in first if self.ran[case]}
        never_ran = {case.family for case in first} - families_that_ran
        others = [case for case in cases if case not in first]
        self.unfinished = [case for case in others if case.family not in never_ran]
        with contextlib.closing(self._search_further(ends)) as further:
            for line in further:
                if self.seconds > budget:
                    break
                if line:
                    yield line
        yield from filter(None, self._confirm_speed_ups())

    def _search_further(self, ends: list[int]) -> Work[None]:
        for wave in self._waves(self.unfinished):
            yield from self._search_between_ends(wave, ends)
            self.unfinished = [case for case in self.unfinished if case not in wave]
        yield from self._sweep()

    def _search_between_ends(self, cases: Sequence[Case], ends: list[int]) -> Work[None]:
        yield from self._search(cases, ends)
        stopped = [case for case in cases if self.ran[case] and ends[1] in self.endings[case]]
        while stopped:
            # Cases mostly stop together, so those that stop within one span are searched together.
            span = self._where_it_stops(stopped[0])
            alike = [case for case in stopped if self._where_it_stops(case) == span]
            if inner := self._spread_over(self.unseen(alike[0], span)):
                yield from self._search(alike, [span[0], *inner])
            else:
                yield from self._confirm(span, alike)
                stopped = [case for case in stopped if case not in alike]

    def _spread_over(self, places: Sequence[int]) -> list[int]:
        """Returns as many of the places as can be screened between two ends."""
        return self.timeline.spread_over(places, self.timeline.width - 2)

    def _where_it_stops(self, case: Case) -> Span:
        """Returns the last place at which the case ran, and the next at which it did not."""
        places_ended = self.endings[case].keys()
        last_ran = max(self.ran[case] - places_ended, default=min(self.ran[case]))
        return last_ran, min(place for place in places_ended if place > last_ran)

    def _waves(self, cases: Sequence[Case]) -> Iterator[list[Case]]:
        """Yields the cases in lots, each of as many batches as can be measured at once."""
        batches, width = self._runner.batches(cases), self._runner.width
        for first in range(0, len(batches), width):
            yield list(itertools.chain(*batches[first : first + width]))

    def _unseen_spans(self) -> dict[Span, list[Case]]:
        """Returns each span between two measured places that has more inside, with its cases."""
        spans: dict[Span, list[Case]] = collections.defaultdict(list)
        ends = {0, len(self.timeline.names) - 1}
        for case in filter(self.ran.get, self.cases):
            for span in itertools.pairwise(sorted(self.ran[case] | ends)):
                if self.unseen(case, span):
                    spans[span].append(case)
        return spans

    def _sweep(self) -> Work[None]:
        """Measures the places between equal ends, where a slowdown may have come and gone."""
        while len(self.timeline.arms) < self.timeline.most_built:
            spans = self._unseen_spans()
            if not spans:
                return
            widest = max(spans, key=lambda span: span[1] - span[0])
            unseen = {place for case in spans[widest] for place in self.unseen(case, widest)}
            yield None  # Before anything is built.
            inner = self._spread_over(sorted(unseen))
            for wave in self._waves(spans[widest]):
                yield from self._search(wave, [widest[0], *inner, widest[1]])

    @contextlib.contextmanager
    def _measuring(self, places: Collection[int]) -> Iterator[dict[int, Arm]]:
        """Yields the arms that build, and counts the time from then on."""
        attempts = {place: self.timeline.arm(place) for place in sorted(places)}
        arms = {place: arm for place, arm in attempts.items() if arm}
        self._measuring_since = monotonic()
        try:
            yield arms
        finally:
            self._seconds_before, self._measuring_since = self.seconds, None

    def _line(self, doing: str) -> str:
        count = self._runner.workers
        workers = "" if count is None else f", {counted(self._runner.width, 'worker')}"
        return f"[{self.seconds:3.0f} s{workers}] {doing}"

    def _search(self, cases: Sequence[Case], places: list[int]) -> Work[None]:
        screens = yield from self._screen(cases, places)
        suspects: dict[Span, dict[Case, float]] = collections.defaultdict(dict)
        for case, screen in screens.items():
            for span, gap in screen.gaps.items():
                suspects[span][case] = gap
        # If the search is stopped here, the suspects stay unfinished.
        unfinished_before = self.unfinished
        self.unfinished = [*unfinished_before, *itertools.chain(*suspects.values())]
        for span in sorted(suspects):
            yield from self._locate(span, suspects[span])
        while self._screens:  # The finest first: a span that is confirmed settles those around it.
            case, screen = self._screens.pop()
            yield from self._confirm_creep(case, screen)
            yield from self._confirm_unbounded(case, screen)
        self.unfinished = unfinished_before

    def _screen(self, cases: Sequence[Case], places: Sequence[int]) -> Work[dict[Case, Screen]]:
        screens: dict[Case, Screen] = {}
        yield None
        with self._measuring(places) as arms:
            terms = arms, self._screening, self._settings.deduplicate
            batches = self._runner.batches(cases)
            tasks = [
                Task(functools.partial(screening.screen, batch, *terms), batch) for batch in batches
            ]
            for task, item in self._runner.follow(tasks):
                if isinstance(item, Begun):
                    where = counted(len(arms), self.timeline.noun)
                    yield self._line(f"Screening {task.name} at {where}")
                elif isinstance(item, BlockBegins):
                    if self._runner.workers is None:  # A cluster tells of it only afterwards.
                        yield None
                elif isinstance(item, GivenUp):
                    failed = Screen({}, {}, dict.fromkeys(arms, Ending(FAILED, item.cause)))
                    screens |= self._note(dict.fromkeys(task.cases, failed))
                else:
                    screens |= self._note(item)
        return screens

    def _note(self, screens: dict[Case, Screen]) -> dict[Case, Screen]:
        for case, screen in screens.items():
            self.ran[case].update(screen.levels)
            self.widest_screens.setdefault(case, screen)  # The first is of the two ends.
            self._falls |= {(span, case): fall for span, fall in screen.falls.items()}
            for place, ending in screen.endings.items():
                cause = self._settings.publishable(ending.cause)
                self.endings[case][place] = Ending(ending.status, cause)
        self._screens += screens.items()
        return screens

    def _narrowest(self, case: Case, span: Span) -> Work[list[Span]]:
        """Returns the suspect parts of a span, each too narrow to be divided further."""
        inside = range(span[0] + 1, span[1])
        inner = self._spread_over([place for place in inside if place not in self.endings[case]])
        if not inner:
            return [span]
        screens = yield from self._screen([case], [*span, *inner])
        parts = []
        for part in screens[case].gaps:
            parts += yield from self._narrowest(case, part)
        return parts

    def _compare(
        self, span: Span, cases: Sequence[Case], abandon_below: float
    ) -> Work[list[Change]]:
        """Returns each case's change across the span, with its causes or its reason."""
        yield None
        with self._measuring(span) as arms:
            a, b = arms.values()
            yield self._line(f"Confirming {b.title} in {counted(len(cases), 'case')}")
            # Nobody knows how many confirmations there will be. So the nth gets 1 / (n (n + 1)) of
            # the run's false alarms, and these fractions add up to 1.
            self.confirmations += 1
            shares = self.confirmations * (self.confirmations + 1) * len(cases)
            gate = design.gate(self.threshold, shares, MOST_BLOCKS)
            comparison = Comparison([a, b], gate, self._settings.deduplicate, abandon_below)
            changes = []
            for event in comparison.run(self._runner, cases):
                if isinstance(event, Change):
                    changes.append(event)
                else:
                    yield None
            earlier = [change for (at, _), change in self.changes.items() if at == span]
            return explained(changes, earlier, a, b, self._inquiry, self._settings)

    def _confirm(self, span: Span, cases: Sequence[Case]) -> Work[None]:
        if cases := [case for case in cases if (span, case) not in self.changes]:
            changes = yield from self._compare(span, cases, 1 + self._screening.effect)
            self.changes |= {(span, change.case): change for change in changes}

    def _confirm_speed_ups(self) -> Work[None]:
        """Confirms the largest falls that screening has met, each across its narrowest span."""
        by_span: dict[Span, list[Case]] = {}
        for span, case in sorted(self._falls, key=self._falls.__getitem__):
            others = (other for other, its_case in self._falls if its_case == case)
            if not any(other != span and _is_within(other, span) for other in others):
                by_span.setdefault(span, []).append(case)
        for span, cases in list(by_span.items())[:MOST_FASTER_SPANS]:
            for change in (yield from self._compare(span, cases[:MOST_FASTER_CASES], 0.0)):
                if change.verdict == design.FASTER:
                    self.speed_ups[span, change.case] = change

    def _confirmed_within(self, case: Case, span: Span) -> list[float]:
        """Returns the log ratios of the case's slowdowns in the span."""
        return [
            math.log(change.ratio)
            for (step, its_case), change in self.changes.items()
            if its_case == case and _is_within(step, span) and change.is_slower and change.ratio
        ]

    def _locate(self, span: Span, gaps: Mapping[Case, float]) -> Work[None]:
        """Finds the steps behind each case's gap.

        Cases mostly slow down together, so each is first tried at the steps that are known. One
        that these do not explain then leads a new search: a count if possible, since it needs only
        one block, or else the time that rose most.
        """
        waiting = sorted(gaps, key=lambda case: (not case.is_noisy, gaps[case]), reverse=True)
        while waiting:
            known = {step for (step, _), change in self.changes.items() if change.is_slower}
            for step in sorted(step for step in known if _is_within(step, span)):
                yield from self._confirm(step, waiting)
                waiting = [case for case in waiting if self._is_open(case, span, gaps[case])]
            if waiting:
                lead = waiting.pop(0)
                parts = yield from self._narrowest(lead, span)
                for part in parts:
                    yield from self._confirm(part, [lead])

    def _is_open(self, case: Case, span: Span, gap: float) -> bool:
        """Returns whether the steps that are confirmed leave a part of the gap unexplained."""
        confirmed = self._confirmed_within(case, span)
        least = self._margin if confirmed else math.log1p(self._screening.effect)
        return gap - sum(confirmed) >= least

    def _confirm_creep(self, case: Case, screen: Screen) -> Work[None]:
        """Between the confirmed steps, a case may rise by many that are each too small."""
        stretches: list[dict[int, float]] = [{}]
        for a, b in itertools.pairwise(screen.levels):
            if self._confirmed_within(case, (a, b)):
                stretches.append({})
            else:
                stretches[-1] |= {a: screen.levels[a], b: screen.levels[b]}
        for rise, span in map(screening.largest_rise, stretches):
            if span and rise - screen.margin > self._margin:
                yield from self._confirm(span, [case])

    def _confirm_unbounded(self, case: Case, screen: Screen) -> Work[None]:
        """A case that screening could not bound is not passed for want of a suspicion."""
        for span, bound in screen.bounds.items():
            if self._confirmed_within(case, span):
                continue
            if bound < design.largest_doubt(self.threshold):
                self.screened_bounds.append(bound)
            else:
                yield from self._confirm(span, [case])
