"""Each case's latest value and trend, for the cases that are in no table of kernels."""

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from ...history.regressions import Verdict
from ...history.series import Environment, Point, Series
from ...history.steps import Step
from ...model.results import origin
from ...units import counted, quantity
from .. import changes, entries

MOST_POINTS, WIDTH, HEIGHT = 40, 100, 20


class Trend(NamedTuple):
    series: Series
    latest: str  # Its value, or why it has none.
    age: str
    line: str  # The points of an SVG polyline.
    last_step: Step | None
    in_words: str


def _on_the_latest_scale(series: Series) -> list[Point]:
    scale = origin(series.measured[-1].result.record) if series.measured else None
    return [point for point in series.readings if origin(point.result.record) == scale]


def _line(points: list[Point]) -> str:
    """Its height starts at zero, so that noise looks as small as it is."""
    values = [point.result.value for point in points[-MOST_POINTS:]]
    low, high = min([0, *values]), max([0, *values])
    heights = (HEIGHT * (high - value) / (high - low or 1) for value in values)
    step = WIDTH / max(len(values) - 1, 1)
    return " ".join(f"{number * step:.0f},{y:.1f}" for number, y in enumerate(heights))


def _in_words(step: Step | None, points: list[Point]) -> str:
    if step:
        return f"{changes.size(step)} at {step.commit.short}"
    return f"no step in {counted(len(points), 'result')}" if points[1:] else "nothing to compare"


def of(verdict: Verdict, environment: Environment) -> Iterator[Trend]:
    last_steps = {step.series: step for step in sorted(verdict.steps, key=attrgetter("commit"))}
    for series in environment.in_order():
        if series.is_of_a_kernel or not series.is_the_projects:
            continue
        last, points, step = series.points[-1], _on_the_latest_scale(series), last_steps.get(series)
        value = quantity(last.result.number, series.case.unit)
        latest = entries.OUTCOMES.get(last.result.outcome, value)
        age = entries.age(verdict, last.commit)
        yield Trend(series, latest, age, _line(points), step, _in_words(step, points))
