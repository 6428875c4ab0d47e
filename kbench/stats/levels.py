"""The levels of a series of stored results. None spans a break."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import KbenchError
from ..model.cases import NOISY_UNITS
from ..model.results import Record, origin
from .change_points import Level, find_levels
from .design import are_different

ASV_THRESHOLD = 0.05
ROUNDING = 1e-9

# A value and its record. Results of plain asv have no record.
Reading = tuple[float, Record | None]


def threshold(thresholds: Mapping[str, Any], case: str, unit: str) -> float:
    """Returns the largest of `regressions_thresholds` that match. 0 means an exact series."""
    try:
        matching = [float(value) for regex, value in thresholds.items() if re.match(regex, case)]
    except (re.error, TypeError, ValueError) as error:
        raise KbenchError(f"cannot read regressions_thresholds: {error}") from None
    largest = max(matching, default=ASV_THRESHOLD)
    return largest if largest > 0 or unit not in NOISY_UNITS else ASV_THRESHOLD


def stretches(
    readings: Sequence[Reading], threshold: float, is_exact: bool = False
) -> list[list[Level]]:
    """Returns the levels of each scale in a series. The newest result's scale comes last.

    Results that are neither paired nor exact are judged by their scatter from commit to commit. asv
    would weigh them by the spread within one process, and so trust them too far.
    """

    def differ(a: int, b: int) -> bool:
        (old, of_old), (new, of_new) = readings[a], readings[b]
        return is_exact or bool(of_old and of_new and are_different(old, of_old, new, of_new))

    by_origin: dict[str, dict[int, float]] = {}
    for place, (value, record) in enumerate(readings):
        by_origin.setdefault(origin(record), {})[place] = value
    by_scale = []
    for series in sorted(by_origin.values(), key=max):
        record = readings[max(series)][1]
        has_known_errors = is_exact or (record and record.is_paired)
        by_scale.append(find_levels(series, threshold, differ if has_known_errors else None))
    return by_scale


def undone_across_breaks(
    by_scale: list[list[Level]],
    readings: Sequence[Reading],
    positions: Sequence[int],
    threshold: float,
) -> list[list[Level]]:
    """Returns the stretches, with each rise marked that a later scale shows to be taken back.

    `positions` has each reading's commit. A commit that was read on two scales gives their ratio.
    """
    if len(by_scale) < 2:
        return by_scale
    marked: list[list[Level]] = []
    falls: dict[int, float] = {}  # By position: the lowest later value, as a share of its own.
    for stretch in reversed(by_scale):
        lowest, newest_first = math.inf, []
        for number, level in reversed(list(enumerate(stretch))):
            commits = [positions[place] for place in level.places]
            for place, position in zip(level.places, commits, strict=True):
                if position in falls:
                    lowest = min(lowest, falls[position] * readings[place][0])
            was = stretch[number - 1].value * (1 + threshold + ROUNDING)
            is_taken_back = number > 0 and lowest <= was < level.value
            newest_first.append(
                dataclasses.replace(level, is_undone=level.is_undone or is_taken_back)
            )
            if 0 <= lowest < level.value:
                falls |= dict.fromkeys(commits, lowest / level.value)
            lowest = min(lowest, level.value)
        marked.insert(0, newest_first[::-1])
    return marked


def breaks(readings: Sequence[Reading]) -> list[int]:
    """Returns the places of the results that cannot be compared with the one before."""
    origins = [origin(record) for _, record in readings]
    return [i for i in range(1, len(origins)) if origins[i] != origins[i - 1]]
