"""Narrows each suspicion down to two neighbours, and confirms it with fresh processes."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from time import monotonic

from ..measure.builds import Side
from ..measure.cases import Case
from ..measure.comparison import Comparison
from ..measure.findings import Finding
from ..measure.records import Cause
from ..measure.sets import Bench
from . import screening
from .screening import SUSPECTED_SHARE, Screen, Span
from .timeline import Timeline

MOST_PAIRS = 16


@dataclasses.dataclass
class Search:
    timeline: Timeline
    bench: Bench
    threshold: float
    explain: Callable[[Case, Side, Side], list[Cause] | None]
    share: bool = True
    before_set: Callable[[Sequence[Side], int], None] = lambda sides, number: None
    notify: Callable[[str], None] = lambda message: None

    def __post_init__(self) -> None:
        self._margin = math.log1p(self.threshold)
        self._seen: list[tuple[Case, dict[int, float]]] = []
        self.seconds = 0.0  # Of measuring. Builds do not count.
        self.findings: dict[tuple[Span, Case], Finding] = {}
        self.ran: dict[Case, set[int]] = collections.defaultdict(set)
        # Why a case failed or was skipped, by place.
        self.endings: dict[Case, dict[int, str]] = collections.defaultdict(dict)

    def sides(self, places: Collection[int]) -> dict[int, Side]:
        return {at: side for at in sorted(places) if (side := self.timeline.side(at))}

    def unseen(self, case: Case, span: Span) -> list[int]:
        seen = self.ran[case] | self.endings[case].keys() | self.timeline.unbuilt
        return [at for at in range(span[0] + 1, span[1]) if at not in seen]

    def run(self, cases: Sequence[Case], budget: float) -> None:
        """Follows every difference between the two ends. Then, while time remains, it measures
        more and more of what lies between, since a slowdown there could have been undone."""
        timeline, whole = self.timeline, (0, len(self.timeline.names) - 1)
        every = range(len(timeline.names))
        ends = [next((at for at in way if timeline.side(at)), 0) for way in (every, every[::-1])]
        self._search(cases, ends)
        while self.seconds < budget and len(timeline.sides) < timeline.most_built:
            open_: dict[Span, list[Case]] = collections.defaultdict(list)
            for case in (case for case in cases if self.ran[case]):
                for span in itertools.pairwise(sorted(self.ran[case] | set(whole))):
                    open_[span] += [case] if self.unseen(case, span) else []
            if not (spans := [span for span, own in open_.items() if own]):
                return
            span = max(spans, key=lambda span: span[1] - span[0])
            unseen = sorted({at for case in open_[span] for at in self.unseen(case, span)})
            inner = timeline.spread_over(unseen, timeline.width - 2)
            self._search(open_[span], [span[0], *inner, span[1]], budget)

    def _search(self, cases: Sequence[Case], places: list[int], budget: float = math.inf) -> None:
        ends = " to ".join(self.timeline.names[at][:8] for at in (places[0], places[-1]))
        self.notify(f"[{self.seconds:3.0f} s] Screening {len(places)} from {ends}")
        screens: dict[Case, Screen] = {}
        for batch in self.bench.batches(cases):
            screens |= self._screen(batch, places, budget) if self.seconds < budget else {}
        suspects: dict[Span, dict[Case, float]] = collections.defaultdict(dict)
        for case, screen in screens.items():
            for part, gap in screen.gaps.items():
                suspects[part][case] = gap
        for part in sorted(suspects):
            self._locate(part, suspects[part])
        # The finest first, since a span that is confirmed settles those around it.
        self._seen[:0] = [(case, screen.levels) for case, screen in screens.items()]
        while self._seen:
            self._confirm_creep(*self._seen.pop())

    def _screen(
        self, cases: Sequence[Case], places: Sequence[int], budget: float = math.inf
    ) -> dict[Case, Screen]:
        sides, started = self.sides(places), monotonic()
        found = screening.screen(
            self.bench,
            cases,
            sides,
            self._margin,
            self.share,
            self.before_set,
            started + budget - self.seconds,
        )
        self.seconds += monotonic() - started
        for case, screen in found.items():
            self.ran[case].update(screen.levels)
            self.endings[case] |= screen.endings
        return found

    def _narrowest(self, case: Case, span: Span) -> Iterator[Span]:
        """Between their ends lies nothing at which the case runs."""
        untried = [at for at in range(span[0] + 1, span[1]) if at not in self.endings[case]]
        if not (inner := self.timeline.spread_over(untried, self.timeline.width - 2)):
            yield span
            return
        screen = self._screen([case], [*span, *inner])[case]
        self._seen.append((case, screen.levels))
        for part in screen.gaps:
            yield from self._narrowest(case, part)

    def _confirm(self, span: Span, cases: Sequence[Case]) -> None:
        findings = [Finding(case) for case in cases if (span, case) not in self.findings]
        if not findings:
            return
        sides = list(self.sides(span).values())
        self.notify(f"[{self.seconds:3.0f} s] Confirming {sides[1].title}")
        comparison = Comparison(
            self.bench,
            sides,
            self.threshold,
            self.share,
            lambda number, *_: self.before_set(sides, number - 1),
            futility=1 + SUSPECTED_SHARE * self.threshold,
        )
        started = monotonic()
        comparison.run(findings, math.inf, MOST_PAIRS)
        self.findings |= {(span, finding.case): finding for finding in findings}
        for finding in sorted(findings, key=lambda finding: not finding.case.is_timed):
            if finding.verdict == "slower":
                borrowed = self._of_a_time(span, finding.case)
                finding.causes = borrowed or self.explain(finding.case, *sides)
        self.seconds += monotonic() - started

    def _of_a_time(self, span: Span, case: Case) -> list[Cause]:
        """A count or a peak has no evidence beyond that of the same call's time."""
        for (own, other), finding in self.findings.items():
            is_alike = (own, other.family, other.params) == (span, case.family, case.params)
            if is_alike and other.is_timed and not case.is_timed and finding.causes:
                return [cause for cause in finding.causes if cause.kind != "python"]
        return []

    def _confirmed_within(self, case: Case, span: Span) -> list[float]:
        return [
            math.log(finding.estimate.ratio)
            for ((a, b), own), finding in self.findings.items()
            if own == case and span[0] <= a and b <= span[1]
            if finding.verdict == "slower" and finding.estimate
        ]

    def _locate(self, span: Span, gaps: Mapping[Case, float]) -> None:
        """Cases that slow down in one span mostly do so together, so one leads: a count, which
        takes a single set, or else the time that rose most."""
        waiting = sorted(gaps, key=lambda case: (not case.is_noisy, gaps[case]), reverse=True)
        while waiting:
            lead, parts = waiting[0], list(self._narrowest(waiting[0], span))
            for part in parts:
                self._confirm(part, [lead])
                if self.findings[part, lead].verdict == "slower":
                    self._confirm(part, waiting)
            waiting = [case for case in waiting[1:] if self._is_open(case, span, gaps[case])]

    def _is_open(self, case: Case, span: Span, gap: float) -> bool:
        confirmed = self._confirmed_within(case, span)
        return not confirmed or gap - sum(confirmed) >= SUSPECTED_SHARE * self._margin

    def _confirm_creep(self, case: Case, levels: Mapping[int, float]) -> None:
        """Between the confirmed steps, a case may rise by many that are each too small."""
        stretches: list[dict[int, float]] = [{}]
        for a, b in itertools.pairwise(levels):
            if self._confirmed_within(case, (a, b)):
                stretches.append({})
            else:
                stretches[-1] |= {a: levels[a], b: levels[b]}
        for rise, span in map(screening.largest_rise, stretches):
            if span and rise > self._margin:
                self._confirm(span, [case])
