"""The mean cost of a call in each worker of a block, from their interleaved samples.

No sample is dropped or trimmed, since a slow one may be the program's own doing. Instead each
sample comes with the share of its time that the machine gave to other work, and that is taken off.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")

FAST_QUANTILE = 0.15


class Sample(NamedTuple):
    seconds: float  # For one call.
    calls: int
    lost: float = 0.0  # The share of those seconds for which it waited for a core.


class Cost(NamedTuple):
    seconds: float
    error: float  # The standard error of its logarithm, relative to the other processes.
    calls: int


def _own_seconds(samples: Sequence[Sample], load: float) -> list[float]:
    """Returns each sample's time, less what was lost.

    A program's threads also wait for each other, and to be woken. That recurs in its fastest
    samples too, so on an idle machine no sample is corrected to less than those took.
    """
    times = sorted(sample.seconds for sample in samples if sample.calls)
    fast = times[int(FAST_QUANTILE * len(times))]
    corrected = []
    for sample in samples:
        floor = min(sample.seconds, fast) * (1 - load)
        corrected.append(sample.calls * max(sample.seconds * (1 - sample.lost), floor))
    return corrected


def mean_costs(rounds: Sequence[Mapping[Key, Sample]], load: float) -> dict[Key, Cost]:
    """Returns the cost in each process that made calls, and was still running in the last round.

    `load` is the share of the otherwise idle processor time that other work took meanwhile.
    """
    means, calls, residuals = {}, {}, {}
    for key in rounds[-1]:
        samples = [row[key] for row in rounds]
        count = sum(sample.calls for sample in samples)
        if not count:
            continue
        seconds = _own_seconds(samples, load)
        total = math.fsum(seconds) or math.ulp(0)
        means[key], calls[key] = total / count, count
        # What each sample adds to the mean's relative error.
        pairs = zip(seconds, samples, strict=True)
        residuals[key] = [spent / total - sample.calls / count for spent, sample in pairs]
    errors = _paired_errors(residuals)
    return {key: Cost(means[key], errors[key], calls[key]) for key in means}


def _paired_errors(residuals: Mapping[Key, Sequence[float]]) -> dict[Key, float]:
    """Returns each process's error. Noise that hits a whole round cancels, and adds none."""
    processes, columns = len(residuals), list(zip(*residuals.values(), strict=True))
    shared = [statistics.fmean(column) if processes > 1 else 0.0 for column in columns]
    # The means of the rounds and of the processes each take degrees of freedom.
    inflation = processes / max(processes - 1, 1) * len(columns) / max(len(columns) - 1, 1)
    return {key: math.dist(row, shared) * math.sqrt(inflation) for key, row in residuals.items()}
