"""Cuts a series into levels, at the places where it changed and did not just scatter.

One pass finds sudden steps, by comparing the window before each place with the window after it
(a moving-sum test). A second pass finds creep within each level, by comparing its two ends.
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

# For values whose errors are unknown: the most results in a window, and the fewest that are
# trusted. A shorter window needs a step that is larger in proportion.
WINDOW, TRUSTED_RESULTS = 30, 6
# A lone result counts for less than one, since a neighbour that takes a core can double a time.
LONE_RESULT_WEIGHT = 0.6
# In a short series one outlier passes for the scatter, which must not hide a step of this factor.
BEYOND_SCATTER = 10
# The ends of a level are its first and last quarters, each of at most this many results.
LONGEST_END = 9
# A creep is taken to begin where the results pass this share of it for good.
ONSET = 1 / 6

# How clearly two windows of a series differ by more than a threshold. Above 1 they do.
Clearness = Callable[[range, range, float], float]


@dataclasses.dataclass(frozen=True)
class Level:
    places: Sequence[int]
    value: float
    # Where the step into this level began: the place before it, or an earlier one for a creep.
    last_before: int | None = None
    is_undone: bool = False  # The step was a rise, and nothing is left of it to mend.


def _by_known_errors(values: Sequence[float], differ: Callable[[int, int], bool]) -> Clearness:
    def clearness(before: range, after: range, threshold: float) -> float:
        last = after[-1]
        for first in before:
            low, high = sorted((values[first], values[last]))
            if high > low * (1 + threshold) and differ(first, last):
                return math.inf
        return 0.0

    return clearness


def _by_scatter(values: Sequence[float]) -> Clearness:
    logs = list(map(math.log, values))
    # The scatter comes from the differences of neighbours, which a step hardly raises. Of those,
    # 70% lie within 1.47 standard deviations of a single normal value.
    gaps = sorted(abs(b - a) for a, b in itertools.pairwise(logs))
    deviation = gaps[int(0.7 * (len(gaps) - 1))] / 1.47 if len(gaps) >= 3 else 0.0
    # A longer series has more places for scatter to look like a step: 5 deviations at 20 results.
    chance = deviation * (2.5 + math.sqrt(2 * math.log(len(values))))

    def clearness(before: range, after: range, threshold: float) -> float:
        fewest = min(len(before), len(after))
        caution = max(1, TRUSTED_RESULTS / (fewest if fewest > 1 else LONE_RESULT_WEIGHT))
        scatter = chance * math.sqrt(1 / len(before) + 1 / len(after))
        needed = max(math.log1p(threshold) * caution, min(scatter, math.log(BEYOND_SCATTER)))
        return abs(_median(logs, after) - _median(logs, before)) / needed

    return clearness


def _median(values: Sequence[float], window: range) -> float:
    return statistics.median(values[window.start : window.stop])


def _last_below(share: float, old: float, new: float, values: Sequence[float], among: range) -> int:
    """The last index before the values pass that share of the way from `old` to `new`.

    It is the minimum of their cumulative sum (Page's estimate). Each value counts for at most the
    whole change, so that an outlier hardly moves it.
    """
    progress = (min(max(math.log(values[i] / old) / math.log(new / old), 0), 1) for i in among)
    return min(zip(itertools.accumulate(done - share for done in progress), among, strict=True))[1]


def _ends(indices: range) -> tuple[range, range]:
    length = max(1, min(LONGEST_END, math.ceil((len(indices) - 1) / 4)))
    return indices[:length], indices[-length:]


class _Piece(NamedTuple):
    indices: range
    value: float
    last_at_its_value: int
    never_rested: bool  # It was on its way to the next from its start.


@dataclasses.dataclass(frozen=True)
class _Detector:
    values: Sequence[float]
    threshold: float
    clearness: Clearness
    window: int

    def _windows(self, part: range, at: int) -> tuple[range, range]:
        before = range(max(part.start, at - self.window), at)
        return before, range(at, min(part.stop, at + self.window))

    def _cuts(self, part: range) -> list[int]:
        """The sudden steps in a part, but for any that lies within a clearer step's windows."""
        scores = {at: self.clearness(*self._windows(part, at), self.threshold) for at in part[1:]}
        cuts, covered = [], set[int]()
        for at in sorted((at for at in scores if scores[at] > 1), key=lambda at: -scores[at]):
            if at in covered:
                continue
            before, after = self._windows(part, at)
            if self.window > 1:  # The medians differ by as much for some way around a step.
                ends = _median(self.values, before), _median(self.values, after)
                at = 1 + _last_below(0.5, *ends, self.values, range(before.start, after.stop - 1))
            if scores[at] > 1 and at not in covered:
                cuts.append(at)
                covered.update(range(at - self.window + 1, at + self.window))
        return sorted(cuts)

    def between_steps(self) -> Iterator[range]:
        """The parts of the series between its sudden steps, in order."""
        waiting = [range(len(self.values))]
        while waiting:
            if cuts := self._cuts(part := waiting.pop()):
                bounds = itertools.pairwise([part.start, *cuts, part.stop])
                waiting += reversed([range(*pair) for pair in bounds])
            else:
                yield part

    def _pieces(self, part: range) -> Iterator[_Piece]:
        """Cuts a part wherever a creep has passed the threshold again."""
        values, threshold, start = self.values, self.threshold, part.start
        for i in part[1:]:
            first, last = _ends(range(start, i + 1))
            old, new = _median(values, first), _median(values, last)
            is_beyond = max(old, new) > min(old, new) * (1 + threshold)
            is_trusted = len(first) >= min(self.window, TRUSTED_RESULTS)
            if not (is_beyond and is_trusted and self.clearness(first, last, threshold) > 1):
                continue
            onset = _last_below(ONSET, old, new, values, range(start, i))
            middle = _last_below(0.5, old, new, values, range(start, i))
            value = _median(values, range(start, onset + 1))
            # One commit may have made most of it, with a step that is just short of the threshold.
            share = math.log(values[middle + 1] / values[middle]) / math.log(new / old)
            neighbours = range(middle, middle + 1), range(middle + 1, middle + 2)
            is_sudden = share > 0.5 and self.clearness(*neighbours, threshold / 2) > 1
            stop = middle + 1 if is_sudden else i
            never_rested = onset - start < (i - start) / 2 and not (is_sudden and i - start > 3)
            yield _Piece(range(start, stop), value, middle if is_sudden else onset, never_rested)
            start = stop
        rest = range(start, part.stop)
        yield _Piece(rest, _median(values, rest), part.stop - 1, never_rested=False)

    def between_creeps(self, part: range) -> Iterator[_Piece]:
        """Yields each level of a part.

        A creep begins a new level where it last passed the threshold. The old level keeps the
        results on the way there, but its value is that from before they moved.
        """
        level, *pieces = self._pieces(part)
        is_joined = False
        for piece, following in itertools.zip_longest(pieces, pieces[1:]):
            rose = piece.value > level.value
            if following and piece.never_rested and rose == (following.value > piece.value):
                level = level._replace(indices=range(level.indices.start, piece.indices.stop))
                is_joined = True
                continue
            yield level
            level = piece
            if is_joined and not following:  # It may be creeping still, and its total is wanted.
                level = level._replace(value=_median(self.values, _ends(piece.indices)[1]))
            is_joined = False
        yield level


def _is_undone(levels: Sequence[Level], index: int, threshold: float) -> bool:
    """Whether the rise into that level is slight, was taken back, or only ends a one-commit dip."""

    def is_within(share: float, value: float, of: Level) -> bool:
        return value <= of.value + share * threshold * abs(of.value)

    before, risen = levels[index - 1 : index + 1]
    is_dip = index > 1 and len(before.places) == 1 and threshold > 0
    return risen.value > before.value and (
        is_within(0.5, risen.value, before)
        or any(is_within(1, later.value, before) for later in levels[index + 1 :])
        or (is_dip and is_within(1, risen.value, levels[index - 2]))
    )


def find_levels(
    series: Mapping[int, float], threshold: float, differ: Callable[[int, int], bool] | None = None
) -> list[Level]:
    """`series` has the value at each place, oldest first. A step is a change beyond `threshold`.

    `differ` says whether the results at two places differ by more than their errors. Without it,
    the errors are taken from the series' own scatter. A threshold of 0 marks an exact series.
    """
    places, values = list(series), list(series.values())
    if threshold <= 0 or min(values) <= 0:
        threshold = 0
        detector = _Detector(values, 0, _by_known_errors(values, lambda a, b: True), window=1)
    elif differ:
        clearness = _by_known_errors(values, lambda a, b: differ(places[a], places[b]))
        detector = _Detector(values, threshold, clearness, window=1)
    else:
        detector = _Detector(values, threshold, _by_scatter(values), WINDOW)
    levels, last_before = [], None
    for part in detector.between_steps():
        for level, value, last, _ in detector.between_creeps(part):
            levels.append(Level(places[level.start : level.stop], value, last_before))
            last_before = places[last]
    return [
        dataclasses.replace(level, is_undone=index > 0 and _is_undone(levels, index, threshold))
        for index, level in enumerate(levels)
    ]
