"""Blame's first pass: it times several builds together, to find the spans that may be slower."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence

from ...measure.experiment import Experiment
from ...measure.runner import Runner
from ...model.arms import Arm
from ...model.cases import Case
from ...stats import block_model
from ...stats.design import SAME, Design
from ...stats.estimates import log_ratio

Span = tuple[int, int]


@dataclasses.dataclass
class Screen:
    """Of one case. `gaps` holds the log ratio across each span that may hide a slowdown."""

    levels: dict[int, float]  # Logarithms, at the places where it ran.
    gaps: dict[Span, float]
    endings: dict[int, str]
    is_unsure: bool = False
    margin: float = 0.0  # The largest margin of error in the difference of two levels.
    failures: set[int] = dataclasses.field(default_factory=set)  # The endings that are no skips.
    # The slowdown that is ruled out across each span, unless it was shown to be the same.
    bounds: dict[Span, float] = dataclasses.field(default_factory=dict)


def _analyse(experiment: Experiment, case: Case, arms: Mapping[int, Arm], design: Design) -> Screen:
    replies = {at: x for at, arm in arms.items() if (x := experiment.ending(case, arm))}
    endings = {at: reply.value for at, reply in replies.items()}
    failures = {at for at, reply in replies.items() if reply.status == "failed"}
    rows = list(experiment.readings(case).values())
    not_numbers = {arm for row in rows for arm, x in row.items() if not isinstance(x, int | float)}
    for at, arm in arms.items():
        if experiment.groups[case][arm] in not_numbers:
            endings[at] = "its value is not a number"
    rows = [{arm: x for arm, x in row.items() if arm not in not_numbers} for row in rows]
    rows = [row for row in rows if row]
    groups = {at: experiment.groups[case][arm] for at, arm in arms.items() if at not in endings}
    found = Screen(dict.fromkeys(groups, 0.0), {}, endings, failures=failures)
    spans = [(a, b) for a, b in itertools.pairwise(groups) if groups[a] is not groups[b]]
    if not rows:  # That a case needs no build is known only once it has run without one.
        found.is_unsure = bool(spans) or any(arm.withheld for arm in groups.values())
        return found
    fit = block_model.fit(rows)
    for a, b in spans:
        old, new = groups[a], groups[b]
        if case.is_timed or case.unit == "seconds":
            estimate = fit.compare(old, new)
            gap = estimate.log_ratio
            found.margin = max(found.margin, design.interval(estimate)[1] - gap)
            # A speed-up is as good as no change.
            rise = estimate._replace(log_ratio=max(gap, 0))
            found.is_unsure |= not design.is_finished(rise)
            if design.verdict(rise) != SAME:
                found.bounds[a, b] = design.largest_slowdown(estimate)
        else:
            gap = log_ratio(*(statistics.median(row[x] for row in rows) for x in (old, new)))
        if gap >= math.log1p(design.effect):
            found.gaps[a, b] = gap
    found.levels |= {at: fit.levels[group] for at, group in groups.items() if group in fit.levels}
    return found


def largest_rise(levels: Mapping[int, float]) -> tuple[float, Span | None]:
    """The largest rise from any place to a later one, and the narrowest span with 90% of it."""
    rises = {(a, b): levels[b] - levels[a] for a, b in itertools.combinations(levels, 2)}
    most = max(rises.values(), default=0.0)
    nearly = (span for span, rise in rises.items() if rise >= 0.9 * most)
    return most, min(nearly, key=lambda span: span[1] - span[0], default=None)


def screen(
    cases: Sequence[Case],
    arms: Mapping[int, Arm],
    design: Design,
    deduplicate: bool,
    runner: Runner,
) -> list[dict[Case, Screen]]:
    """The task that screens one batch of cases at the places that `arms` has."""
    every = list(arms.values())
    experiment = Experiment(runner, dict.fromkeys(cases, every), deduplicate)
    for number in itertools.count():
        found = {case: _analyse(experiment, case, arms, design) for case in cases}
        doubtful = [case for case in cases if found[case].is_unsure]
        if not doubtful or number == design.most_blocks:
            break
        runner.prepare(every, number)
        experiment.take_block(dict.fromkeys(doubtful, every), number)
    return [found]
