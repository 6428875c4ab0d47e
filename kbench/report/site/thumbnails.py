"""The line of each benchmark on asv's front page.

asv averages whichever cases a commit has, so a partly measured commit makes a step. Here a case
stays at its value until it is measured again, and only a change on one scale moves the line.
"""

import collections
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from asv import util
from asv.graph import Graph

from ...history.series import Point, Series
from ...model.results import origin

MOST_POINTS = 100


def _moves(series: Series, height: Callable[[float], float]) -> Iterator[tuple[int, float]]:
    """Yields each position with the change of height up to it. No stretch is counted twice."""
    last_on: dict[str, Point] = {}
    counted_up_to = -1
    for point in series.readings:
        before = last_on.get(origin(point.result.record))
        last_on[origin(point.result.record)] = point
        if before and before.commit.position >= counted_up_to:
            counted_up_to = point.commit.position
            yield counted_up_to, height(point.result.value) - height(before.result.value)


def line(every: Sequence[Series]) -> list[tuple[int, float]]:
    """Returns the mean at each position that has a value. It ends at that of the latest values."""
    measured = [series for series in every if series.measured]
    shown = [series for series in measured if series.is_the_projects] or measured
    values = (point.result.value for series in shown for point in series.readings)
    is_geometric = all(value > 0 for value in values)
    height: Callable[[float], float] = math.log if is_geometric else float

    moves: dict[int, float] = collections.defaultdict(float)
    for series in shown:
        for position, move in _moves(series, height):
            moves[position] += move / len(shown)
    positions = sorted({point.commit.position for series in shown for point in series.readings})
    heights = list(itertools.accumulate(moves[position] for position in positions))
    latest = statistics.fmean(height(series.measured[-1].result.value) for series in shown)
    levels = (latest + so_far - heights[-1] for so_far in heights)
    return list(zip(positions, map(math.exp, levels) if is_geometric else levels, strict=True))


def write(folder: Path, name: str, every: Sequence[Series]) -> None:
    points = line(every) if any(series.measured for series in every) else []
    stride = math.ceil(len(points) / MOST_POINTS) or 1
    points = points[::-stride][::-1]
    path = f"{Graph.get_file_path({'summary': ''}, name)}.json"
    util.write_json(str(folder / path), points, compact=True)
