"""A step: the change from one level of a series to the next, at its place in history."""

import dataclasses
import itertools
import math
from collections.abc import Iterable

from ..model.changes import Change
from ..model.results import Result
from ..stats.change_points import Level
from ..stats.design import FASTER, HISTORY, SLOWER
from ..stats.estimates import Estimate, of_stored
from .series import DEFAULT, Commit, Series

LARGEST_EXPONENT = 700  # exp() of much more overflows.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step(Change):
    series: Series
    last_before: Commit
    commit: Commit
    is_undone: bool
    is_gradual: bool  # It grew over the commits since `last_before`.
    # The same step of `default`, if that took this implementation. Set by `counted_once`.
    twin: "Step | None" = None

    @property
    def span(self) -> int:
        return self.commit.position - self.last_before.position

    @property
    def is_repeated(self) -> bool:
        """Whether it skips commits that another scale has, together with their own steps."""
        return not self.is_gradual and self.series.is_seen_more_closely(
            self.last_before, self.commit
        )

    @property
    def implementations(self) -> str:
        return (
            f"{self.series.implementation} = {DEFAULT}" if self.twin else self.series.implementation
        )


def _paired_estimate(before: Result, after: Result) -> Estimate | None:
    if before.number and after.number and before.record and after.record and after.record.is_paired:
        return of_stored(before.number, before.record, after.number, after.record)
    return None


def _interval(ratio: float, log_margin: float | None) -> tuple[float, float]:
    if log_margin is None or log_margin > LARGEST_EXPONENT:
        return 0.0, math.inf
    return ratio / math.exp(log_margin), ratio * math.exp(log_margin)


def between(series: Series, old: Level, new: Level) -> Step:
    """Returns the step from one level to the next.

    Where the two results at its ends show it alone, its figures are those of `asv compare`.
    Otherwise it compares the levels' medians, and has no interval.
    """
    last, first = series.readings[new.last_before or 0], series.readings[new.places[0]]
    is_gradual = new.last_before != old.places[-1]
    is_rise = new.value > old.value
    estimate = None if is_gradual else _paired_estimate(last.result, first.result)
    log_margin: float | None
    if estimate and (first.result.value > last.result.value) == is_rise:
        before, after = last.result.value, first.result.value
        log_margin = HISTORY.interval(estimate)[1] - estimate.log_ratio
    else:
        before, after = old.value, new.value
        log_margin = None if series.threshold else 0.0  # A count is exact.
    ratio = after / before if before else math.inf
    low, high = _interval(ratio, log_margin)
    return Step(
        case=series.case,
        verdict=SLOWER if is_rise else FASTER,
        before=before,
        after=after,
        ratio=ratio,
        low=low,
        high=high,
        is_of_medians=log_margin is None,
        causes=first.result.causes,
        series=series,
        last_before=last.commit,
        commit=first.commit,
        is_undone=new.is_undone,
        is_gradual=is_gradual,
    )


def of(series: Series) -> list[Step]:
    """Returns the steps of a series, each once even if two scales show it."""
    neighbours = (pair for stretch in series.stretches for pair in itertools.pairwise(stretch))
    steps = (between(series, old, new) for old, new in neighbours)
    return [step for step in steps if not step.is_repeated]


def counted_once(steps: Iterable[Step]) -> list[Step]:
    """Returns the steps, with each of `default` joined to that of the implementation it took."""
    kept = {(step.series, step.commit, step.verdict): step for step in steps}
    for (series, commit, verdict), step in list(kept.items()):
        implementation = series.taken_at(commit)
        sibling = series.sibling(implementation) if implementation else None
        if sibling and (sibling, commit, verdict) in kept:
            key = sibling, commit, verdict
            kept[key] = dataclasses.replace(kept[key], twin=step)
            del kept[series, commit, verdict]
    return list(kept.values())
