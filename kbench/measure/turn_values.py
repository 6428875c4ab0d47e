"""From the turns that a set's processes took to one value for each, in logarithms."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from .levels import SMALLEST_READING

Key = TypeVar("Key")

# About the scheduler's time slice. On a busy machine few longer calls go undisturbed.
INTERRUPTED_SECONDS = 0.003
# With fewer, one estimate's error is too rough to be preferred to another's.
TURNS_FOR_AN_ERROR = 12


class Value(NamedTuple):
    log: float
    error: float


def _mean_of_ranks(logs: Sequence[float], start: int, stop: int) -> Value:
    kept = sorted(logs)[start:stop]
    winsorised = kept[:1] * start + kept + kept[-1:] * (len(logs) - stop)
    spread = math.dist(winsorised, [statistics.fmean(winsorised)] * len(logs))
    return Value(statistics.fmean(kept), spread / len(kept))


def _logs(rounds: Sequence[Mapping[Key, float]]) -> dict[Key, list[float]]:
    """Of those that are still in after the last round."""
    return {key: [math.log(max(x[key], SMALLEST_READING)) for x in rounds] for key in rounds[-1]}


def fastest_thirds(rounds: Sequence[Mapping[Key, float]]) -> dict[Key, Value]:
    """Other work only ever slows a turn down, and in a set all sides meet the same spells of it."""
    third = math.ceil(len(rounds) / 3)
    return {key: _mean_of_ranks(logs, 0, third) for key, logs in _logs(rounds).items()}


def by_rounds(rounds: Sequence[Mapping[Key, float]]) -> dict[Key, Value]:
    """Each two are as far apart as in the middle third of their rounds. The scale is the fastest
    thirds'."""
    logs, cut = _logs(rounds), len(rounds) // 3
    gaps: dict[Key, list[Value]] = {key: [] for key in logs}
    for a, b in itertools.combinations(logs, 2):
        each = [x - y for x, y in zip(logs[a], logs[b], strict=True)]
        gap = _mean_of_ranks(each, cut, len(rounds) - cut)
        gaps[a].append(gap)
        gaps[b].append(Value(-gap.log, gap.error))
    scale = sum(x.log for x in fastest_thirds(rounds).values())
    return {
        # A gap's variance is that of both its ends.
        key: Value(
            (scale + sum(x.log for x in own)) / len(logs),
            math.sqrt(statistics.fmean([x.error**2 for x in own] or [0.0]) / 2),
        )
        for key, own in gaps.items()
    }


def of_turns(rounds: Sequence[Mapping[Key, float]]) -> dict[Key, Value]:
    """The fastest thirds, unless the calls are long and their rounds give smaller errors."""
    fastest = fastest_thirds(rounds)
    are_long = all(x.log > math.log(INTERRUPTED_SECONDS) for x in fastest.values())
    if not (are_long and len(fastest) > 1 and len(rounds) >= TURNS_FOR_AN_ERROR):
        return fastest
    return min(fastest, by_rounds(rounds), key=lambda x: sum(v.error**2 for v in x.values()))
