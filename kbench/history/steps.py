"""A step: the change from one level of a series to the next, at its place in history."""

import dataclasses
import itertools
import math
from collections.abc import Iterable

from ..model.changes import Change
from ..stats.change_points import Level
from ..stats.design import FASTER, HISTORY, SLOWER
from ..stats.estimates import of_stored
from .series import DEFAULT, Commit, Series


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


def between(series: Series, old: Level, new: Level) -> Step:
    """Its figures are those of `asv compare` wherever the two results alone show the step."""
    last, first = series.readings[new.last_before or 0], series.readings[new.places[0]]
    a, of_a, b, of_b = (
        last.result.number,
        last.result.record,
        first.result.number,
        first.result.record,
    )
    is_gradual, is_rise = new.last_before != old.places[-1], new.value > old.value
    before, after, margin = old.value, new.value, 0.0 if not series.threshold else None
    if a and b and of_a and of_b and of_b.is_paired and not is_gradual and (b > a) == is_rise:
        estimate = of_stored(a, of_a, b, of_b)
        before, after, margin = a, b, HISTORY.interval(estimate)[1] - estimate.log_ratio
    ratio = after / before if before else math.inf
    reach = math.inf if margin is None or margin > 700 else math.exp(margin)
    return Step(
        case=series.case,
        verdict=SLOWER if is_rise else FASTER,
        before=before,
        after=after,
        ratio=ratio,
        low=0.0 if math.isinf(reach) else ratio / reach,
        high=reach if math.isinf(reach) else ratio * reach,
        is_of_medians=margin is None,
        causes=first.result.causes,
        series=series,
        last_before=last.commit,
        commit=first.commit,
        is_undone=new.is_undone,
        is_gradual=is_gradual,
    )


def of(series: Series) -> list[Step]:
    every = (between(series, *pair) for x in series.stretches for pair in itertools.pairwise(x))
    return [step for step in every if not step.is_repeated]


def counted_once(steps: Iterable[Step]) -> list[Step]:
    """A step of `default` joins that of the implementation which it took."""
    found = {(step.series, step.commit, step.verdict): step for step in steps}
    for (series, commit, verdict), step in list(found.items()):
        taken = series.taken_at(commit)
        if taken and (other := series.sibling(taken)) and (other, commit, verdict) in found:
            key = other, commit, verdict
            found[key] = dataclasses.replace(found[key], twin=step)
            del found[series, commit, verdict]
    return list(found.values())
