"""The sampling loop. In a round, everything that is compared gives one sample, in random order."""

import dataclasses
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Generic, TypeVar

from ..model.sampling import Repeat

Key = TypeVar("Key")
Value = TypeVar("Value")


def repeated(
    least: int, most: int, seconds: float, clock: Callable[[], float] = perf_counter
) -> Iterator[None]:
    """Yields `least` times, and up to `most` times while time remains."""
    deadline = clock() + seconds
    for done in range(most):
        if done >= least and clock() > deadline:
            return
        yield


@dataclasses.dataclass
class Rounds(Generic[Key, Value]):
    """The rounds of one case. `sample(keys)` takes one, and leaves out any key that has ended."""

    sample: Callable[[list[Key]], dict[Key, Value]]
    keys: list[Key]
    repeat: Repeat
    # Whether to stop early. It is asked once the fewest rounds are done.
    is_enough: Callable[["Rounds[Key, Value]"], bool] = lambda rounds: False
    rows: list[dict[Key, Value]] = dataclasses.field(default_factory=list)
    seconds: float = 0.0

    def one_by_one(self) -> Iterator[bool]:
        for _ in repeated(*self.repeat, clock=lambda: self.seconds):
            started = perf_counter()
            self.rows.append(self.sample(random.sample(self.keys, len(self.keys))))
            self.seconds += perf_counter() - started
            self.keys = list(self.rows[-1])
            yield True
            if len(self.rows) >= self.repeat[0] and self.is_enough(self):
                return


def interleave(cases: Sequence[Rounds[Key, Value]]) -> None:
    """Takes one round of each case in turn, until each has had its rounds or its time."""
    going = [rounds.one_by_one() for rounds in cases]
    while going:
        going = [case for case in going if next(case, False)]


def alternate(
    samplers: Mapping[Key, Callable[[], float]], repeat: Repeat
) -> dict[Key, list[float]]:
    """Returns the samples of each, by round, for samplers that are all in this process."""
    rounds = Rounds(lambda order: {key: samplers[key]() for key in order}, list(samplers), repeat)
    interleave([rounds])
    return {key: [row[key] for row in rounds.rows] for key in samplers}
