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
    """The fitted model, by arm and in logarithms."""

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
    """Returns a first guess of each block's drift, from comparing it with those before it.

    Starting from no drift, the fit would converge too slowly for blocks that hold few of the arms.
    """
    seen: dict[Key, list[float]] = {}
    drifts = []
    for block in blocks:
        gaps = [
            reading - statistics.fmean(seen[key]) for key, reading in block.items() if key in seen
        ]
        drifts.append(statistics.median(gaps or [0.0]))
        for key, reading in block.items():
            seen.setdefault(key, []).append(reading - drifts[-1])
    return drifts


def _with_slow_blocks(trimmed: Fit[Key], free_share: float) -> Fit[Key]:
    """Returns the fit in which each arm that may not be trimmed has the mean of all its blocks.

    Such an arm also has the error that its own blocks show, which pooling would dilute. That
    error is stored, so no later reader of the result can take it for a precise one.
    """
    levels, errors = dict(trimmed.levels), dict(trimmed.errors)
    for key, level in trimmed.levels.items():
        plain = plain_mean(trimmed.samples[key])
        distances = [abs(trimmed.levels[other] - level) for other in levels if other != key]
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


def _without_drifts(
    blocks: Sequence[Mapping[Key, float]], drifts: Sequence[float]
) -> dict[Key, list[float]]:
    """Returns each arm's readings, less their blocks' drifts."""
    samples: dict[Key, list[float]] = {}
    for block, drift in zip(blocks, drifts, strict=True):
        for key, reading in block.items():
            samples.setdefault(key, []).append(reading - drift)
    return samples


def _drifts(blocks: Sequence[Mapping[Key, float]]) -> list[float]:
    """Returns each block's drift, by fitting the levels and the drifts in turn.

    This is Tukey's median polish, with a trimmed mean for the levels. The usual block has no drift.
    """
    drifts = _first_drifts(blocks)
    for _ in range(PASSES):
        samples = _without_drifts(blocks, drifts)
        levels = {key: trimmed_mean(values).value for key, values in samples.items()}
        drifts = [statistics.median(block[key] - levels[key] for key in block) for block in blocks]
        usual = statistics.median(drifts)
        drifts = [drift - usual for drift in drifts]
    return drifts


def fit(blocks: Sequence[Mapping[Key, float]], least_variance: float = 0.0) -> Fit[Key]:
    """Returns the model of these blocks, each of which has a reading for some of the arms.

    A few readings can agree by chance, so their variance is taken to be at least `least_variance`.
    """
    logs = [
        {key: math.log(max(reading, SMALLEST_READING)) for key, reading in block.items()}
        for block in blocks
        if block
    ]
    # With one arm, nothing tells the drift from the error.
    has_drifts = len({key for block in logs for key in block}) > 1
    samples = _without_drifts(logs, _drifts(logs) if has_drifts else [0.0] * len(logs))
    means = {key: trimmed_mean(values) for key, values in samples.items()}

    # Each block's drift takes one of its readings' degrees of freedom.
    free_share = 1 - len(logs) / sum(map(len, logs)) if has_drifts else 1
    df = round(free_share * sum(mean.kept - 1 for mean in means.values()))
    squares = sum(mean.squares for mean in means.values())
    variance = max(squares / df, least_variance) if df else 0.0

    levels = {key: mean.value for key, mean in means.items()}
    errors = {key: math.sqrt(variance / mean.kept) for key, mean in means.items()}
    trimmed = Fit(levels, samples, errors, df)
    return _with_slow_blocks(trimmed, free_share) if df else trimmed
