"""Blame's first pass: it times several builds together, to find the spans that may be slower."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

from ...measure.experiment import Experiment
from ...measure.grouping import Grouping
from ...measure.host import Host
from ...measure.loop import BlockBegins, take_blocks
from ...model.arms import Arm
from ...model.cases import Case
from ...model.endings import SKIPPED, Ending
from ...stats import block_model
from ...stats.design import SAME, Design
from ...stats.estimates import Estimate, log_ratio

Span = tuple[int, int]


@dataclasses.dataclass
class Screen:
    """Of one case. `gaps` holds the log ratio across each span that may hide a slowdown."""

    levels: dict[int, float]  # Logarithms, at the places where it ran.
    gaps: dict[Span, float]
    endings: dict[int, Ending]
    is_unsure: bool = False
    margin: float = 0.0  # The largest margin of error in the difference of two levels.
    # The slowdown that is ruled out across each span, unless it was shown to be the same.
    bounds: dict[Span, float] = dataclasses.field(default_factory=dict)
    falls: dict[Span, float] = dataclasses.field(default_factory=dict)  # Log ratios, like `gaps`.
    medians: dict[int, float] = dataclasses.field(default_factory=dict)  # Of the readings.


def _endings(experiment: Experiment, case: Case, arms: Mapping[int, Arm]) -> dict[int, Ending]:
    """Returns why the case has no number, at each place where it has none."""
    rows = experiment.readings(case).values()
    endings = {}
    for place, arm in arms.items():
        group = experiment.groups[case][arm]
        if ending := experiment.ending(case, arm):
            endings[place] = ending
        elif not all(isinstance(row[group], int | float) for row in rows if group in row):
            endings[place] = Ending(SKIPPED, "its value is not a number")
    return endings


def _note_time(screen: Screen, span: Span, estimate: Estimate, design: Design) -> None:
    _, high = design.interval(estimate)
    screen.margin = max(screen.margin, high - estimate.log_ratio)
    rise = estimate._replace(log_ratio=max(estimate.log_ratio, 0))  # A speed-up is no suspect.
    screen.is_unsure |= not design.is_finished(rise)
    if design.verdict(rise) != SAME:
        screen.bounds[span] = design.largest_slowdown(estimate)


def _analyse(experiment: Experiment, case: Case, arms: Mapping[int, Arm], design: Design) -> Screen:
    endings = _endings(experiment, case, arms)
    running = (place for place in arms if place not in endings)
    groups = {place: experiment.groups[case][arms[place]] for place in running}
    screen = Screen(dict.fromkeys(groups, 0.0), {}, endings)
    spans = [(a, b) for a, b in itertools.pairwise(groups) if groups[a] is not groups[b]]
    rows = [
        {group: row[group] for group in row if group in groups.values()}
        for row in experiment.readings(case).values()
    ]
    rows = list(filter(None, rows))
    if not rows:  # That a case needs no build is known only once it has run without one.
        screen.is_unsure = bool(spans) or any(arm.withheld for arm in groups.values())
        return screen

    fit = block_model.fit(rows)
    for span in spans:
        old, new = (groups[place] for place in span)
        if case.is_timed or case.unit == "seconds":
            estimate = fit.compare(old, new)
            _note_time(screen, span, estimate, design)
            gap = estimate.log_ratio
        else:
            before, after = (statistics.median(row[arm] for row in rows) for arm in (old, new))
            gap = log_ratio(before, after)
        if gap >= math.log1p(design.effect):
            screen.gaps[span] = gap
        elif gap <= -math.log1p(design.bound):
            screen.falls[span] = gap
    for place, group in groups.items():
        screen.levels[place] = fit.levels.get(group, 0.0)
        if readings := [row[group] for row in rows if group in row]:
            screen.medians[place] = statistics.median(readings)
    return screen


def largest_rise(levels: Mapping[int, float]) -> tuple[float, Span | None]:
    """Returns the largest rise to a later place, and the narrowest span with 90% of it."""
    rises = {(a, b): levels[b] - levels[a] for a, b in itertools.combinations(levels, 2)}
    most = max(rises.values(), default=0.0)
    nearly = (span for span, rise in rises.items() if rise >= 0.9 * most)
    return most, min(nearly, key=lambda span: span[1] - span[0], default=None)


class UntilScreened:
    """The stopping rule of screening. `screens` has what the blocks so far show."""

    def __init__(
        self, experiment: Experiment, cases: Sequence[Case], arms: Mapping[int, Arm], design: Design
    ) -> None:
        self._experiment, self._cases, self._arms, self._design = experiment, cases, arms, design
        self.screens: dict[Case, Screen] = {}

    def wanted(self, blocks: int) -> dict[Case, tuple[Arm, ...]]:
        for case in self._cases:
            self.screens[case] = _analyse(self._experiment, case, self._arms, self._design)
        if blocks == self._design.most_blocks:
            return {}
        unsure = [case for case, screen in self.screens.items() if screen.is_unsure]
        return dict.fromkeys(unsure, tuple(self._arms.values()))


def screen(
    cases: Sequence[Case], arms: Mapping[int, Arm], design: Design, deduplicate: bool, host: Host
) -> Iterator[BlockBegins | dict[Case, Screen]]:
    """The task that screens one batch of cases at the places that `arms` has."""
    every = list(arms.values())
    experiment = Experiment(host, Grouping(host, dict.fromkeys(cases, every), deduplicate))
    rule = UntilScreened(experiment, cases, arms, design)
    for event in take_blocks([experiment], rule):
        if isinstance(event, BlockBegins):
            yield event
            host.workers.prepare(every, event.number)
    yield rule.screens
