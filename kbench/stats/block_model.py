"""Removes the machine's drift from readings that were taken in blocks.

The model is a randomised block design, additive in logarithms: a reading is its arm's level, plus
its block's drift, plus an error. It is fitted by alternating between the levels and the drifts.
"""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from .estimates import Estimate, may_trim, plain_mean, trimmed_mean

Key = TypeVar("Key")

PASSES = 8
SMALLEST_READING = 1e-12


@dataclasses.dataclass(frozen=True)
class Fit(Generic[Key]):
    """By arm, in logarithms."""

    levels: dict[Key, float]
    samples: dict[Key, list[float]]  # The readings, less their blocks' drifts.
    errors: dict[Key, float]  # The standard error of a level, relative to the other levels.
    df: int

    def compare(self, a: Key, b: Key) -> Estimate:
        error = math.hypot(self.errors[a], self.errors[b])
        blocks = min(len(self.samples[a]), len(self.samples[b]))
        change = self.levels[b] - self.levels[a]
        of_all_blocks = statistics.fmean(self.samples[b]) - statistics.fmean(self.samples[a])
        return Estimate(change, error, self.df, blocks, of_all_blocks - change)


def _first_drifts(blocks: Sequence[Mapping[Key, float]]) -> list[float]:
    """Compares each block with those before it.

    Starting from no drift, the fit would converge too slowly for blocks that hold few of the arms.
    """
    seen: dict[Key, list[float]] = {}
    drifts = []
    for block in blocks:
        gaps = [x - statistics.fmean(seen[key]) for key, x in block.items() if key in seen]
        drifts.append(statistics.median(gaps or [0.0]))
        for key, x in block.items():
            seen.setdefault(key, []).append(x - drifts[-1])
    return drifts


def _with_slow_blocks(trimmed: Fit[Key], free_share: float) -> Fit[Key]:
    """Returns the fit in which each arm that may not be trimmed has the mean of all its blocks.

    Such an arm also has the error that its own blocks show, which pooling would dilute. That
    error is stored, so no later reader of the result can take it for a precise one.
    """
    levels, errors = dict(trimmed.levels), dict(trimmed.errors)
    for key, level in trimmed.levels.items():
        plain = plain_mean(trimmed.samples[key])
        distances = [abs(x - level) for other, x in trimmed.levels.items() if other != key]
        # The drifts have taken up the rest of each deviation.
        if may_trim((plain.value - level) / free_share, min(distances, default=0.0)):
            continue
        variance = plain.squares / (free_share * (plain.kept - 1))
        levels[key] = plain.value
        errors[key] = max(errors[key], math.sqrt(variance / plain.kept))
    if len(levels) == 2:
        # Of two arms, one that is slow in a block also makes the other look fast there.
        lowered_by = max(trimmed.levels[key] - level for key, level in levels.items())
        levels = {key: level + max(lowered_by, 0.0) for key, level in levels.items()}
    return dataclasses.replace(trimmed, levels=levels, errors=errors)


def fit(blocks: Sequence[Mapping[Key, float]], least_variance: float = 0.0) -> Fit[Key]:
    """Each block has a reading for some of the arms.

    A few readings can agree by chance, so their variance is taken to be at least `least_variance`.
    """
    logs = [{key: math.log(max(x, SMALLEST_READING)) for key, x in row.items()} for row in blocks]
    logs = [row for row in logs if row]
    keys = list(dict.fromkeys(key for row in logs for key in row))
    drifts = _first_drifts(logs) if len(keys) > 1 else [0.0] * len(logs)
    for remaining in range(PASSES if len(keys) > 1 else 0, -1, -1):
        samples = {
            key: [row[key] - drift for row, drift in zip(logs, drifts, strict=True) if key in row]
            for key in keys
        }
        levels = {key: trimmed_mean(values).value for key, values in samples.items()}
        if remaining:
            drifts = [statistics.median(x - levels[key] for key, x in row.items()) for row in logs]
            usual = statistics.median(drifts)
            drifts = [drift - usual for drift in drifts]
    means = [trimmed_mean(values) for values in samples.values()]
    squares, kept = sum(x.squares for x in means), [x.kept for x in means]
    # Each block's drift takes one of its readings' degrees of freedom.
    free_share = 1 - len(logs) / sum(map(len, logs)) if len(keys) > 1 else 1
    df = round(free_share * (sum(kept) - len(keys)))
    variance = max(squares / df, least_variance) if df else 0.0
    errors = {key: math.sqrt(variance / count) for key, count in zip(keys, kept, strict=True)}
    trimmed = Fit(levels, samples, errors, df)
    return _with_slow_blocks(trimmed, free_share) if df else trimmed
