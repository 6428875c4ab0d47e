"""What blame's search has shown, and what it has left unjudged."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence

from ...errors import cause_in
from ...measure.clearance import why_not_judged
from ...model.cases import Case
from ...model.changes import Change
from ...stats.design import UNSURE
from ...stats.estimates import log_ratio
from .screening import Span
from .search import Search

OUT_OF_TIME = "time ran out in its search"


@dataclasses.dataclass(frozen=True)
class Finding:
    """The cases that have one verdict across one span. The worst is first."""

    search: Search
    span: Span
    changes: list[Change]

    @property
    def verdict(self) -> str:
        """Returns slower, faster, unsure, failed or lost."""
        return self.changes[0].verdict

    @property
    def is_sure(self) -> bool:
        return self.verdict != UNSURE

    @property
    def has_a_culprit(self) -> bool:
        return self.is_sure and self.span[1] - self.span[0] == 1

    @property
    def candidates(self) -> Sequence[str]:
        return self.search.timeline.names[self.span[0] + 1 : self.span[1] + 1]


def _finest(search: Search) -> Iterator[tuple[Span, Change]]:
    """Yields each comparison in order, unless a narrower one within it has found a slowdown."""
    steps = collections.defaultdict(list)
    for (span, case), change in search.changes.items():
        if change.is_slower:
            steps[case].append(span)
    for (span, case), change in sorted(search.changes.items(), key=lambda item: item[0][0]):
        within = [step for step in steps[case] if span[0] <= step[0] and step[1] <= span[1]]
        if change.ended_at or within in ([], [span]):
            yield span, change


def of(search: Search) -> Iterator[Finding]:
    """Yields the findings. An unsure case is one if it is past the threshold, or cannot pass."""
    by_span_and_verdict = collections.defaultdict(list)
    for span, change in _finest(search):
        is_past = (change.ratio or 0) > 1 + search.threshold
        is_suspect = is_past or why_not_judged(change, search.threshold)
        if change.is_regression or (change.verdict == UNSURE and is_suspect):
            by_span_and_verdict[span, change.verdict].append(change)
    for (span, _), changes in by_span_and_verdict.items():
        yield Finding(search, span, sorted(changes, key=lambda change: -(change.ratio or 0)))


def speed_ups(search: Search) -> Iterator[Finding]:
    by_span = collections.defaultdict(list)
    for (span, _), change in search.speed_ups.items():
        by_span[span].append(change)
    for span in sorted(by_span):
        yield Finding(search, span, by_span[span])


def end_to_end(search: Search) -> Iterator[Change]:
    """Yields each case's ratio between the two ends, as screening saw it. It has no verdict."""
    for case, screen in search.widest_screens.items():
        if len(screen.levels) < 2:
            continue
        first, last = min(screen.levels), max(screen.levels)
        before, after = screen.medians.get(first), screen.medians.get(last)
        log = screen.levels[last] - screen.levels[first]
        if before is not None and after is not None and not case.is_noisy:
            log = log_ratio(before, after)
        yield Change(case=case, verdict="", before=before, after=after, ratio=math.exp(log))


def unjudged_cases(search: Search) -> dict[Case, str]:
    """Returns the cases whose search has no verdict, each with the reason."""
    timeline, reasons = search.timeline, dict.fromkeys(search.unfinished, OUT_OF_TIME)
    stopped = set()
    for (first, last), change in _finest(search):
        if change.ended_at == "B":
            stopped.add(change.case)
        elif reason := why_not_judged(change, search.threshold):
            arms = f"A is {timeline.title(first)}, and B is {timeline.title(last)}"
            reasons[change.case] = f"{reason} ({arms})"
    built = sorted(place for place, arm in timeline.arms.items() if arm)
    for case in search.cases:
        # A failure at the far end is a finding once the search has confirmed where it begins.
        ends = built[:1] if case in stopped else built[:1] + built[-1:]
        if failed := search.failures(case).intersection(ends):
            place = min(failed)
            cause = cause_in(search.endings[case][place].cause)[:200]
            reasons[case] = f"it fails at {timeline.title(place)}: {cause}"
    return reasons


def unmeasured_places(search: Search) -> list[int]:
    """Returns the places that some case has not been tried at, and an end that does not build."""
    last = len(search.timeline.names) - 1
    cases = [case for case in search.cases if search.ran[case]]
    untried = {place for case in cases for place in search.unseen(case, (0, last))}
    return sorted(untried | (search.timeline.unbuilt & {0, last}))
