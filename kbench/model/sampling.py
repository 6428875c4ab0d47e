"""What the command, the workers and the harness agree on about samples."""

import abc
import math
import sys
from collections.abc import Callable

# A sample of a short call spans as many calls as fill this time.
SAMPLE_SECONDS = 0.004
# The fewest rounds, the most rounds, and the seconds after which to stop.
Repeat = tuple[int, int, float]
USUAL_REPEAT: Repeat = (2, 256, 0.15)  # For a benchmark with no `repeat` of its own.
ENDLESS: Repeat = (1, sys.maxsize, math.inf)


def calls_to_fill_a_sample(calls: int, seconds: float) -> int:
    """Returns the next batch to try, when that many calls took too few seconds."""
    growth = min(8.0, 1.3 * SAMPLE_SECONDS / max(seconds, 1e-9))
    return math.ceil(calls * growth)


class CallSampler(abc.ABC):
    """All that a worker needs of something that it times."""

    calls = 1  # In one sample.
    spans_calls = False  # Whether `resume` can set how many.
    is_warm = False  # Whether it needs no warm-up.
    # Any other clock, such as a device's, does not count the time that a process waits for a core.
    is_by_the_wall = False

    @abc.abstractmethod
    def sample(self) -> float:
        """Returns the seconds of one call."""

    def resume(self, calls: int, warm_up: int) -> None:
        """Makes `warm_up` untimed calls, before samples of `calls` calls, if it spans calls."""
        return None


class MeasuredBy(CallSampler):
    """Takes each sample from a function, which has its own way to time the call."""

    def __init__(self, sample: Callable[[], float]) -> None:
        self._sample = sample

    def sample(self) -> float:
        return self._sample()
