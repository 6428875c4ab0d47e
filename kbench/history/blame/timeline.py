"""What blame searches: commits or JAX releases in order, each built when first needed."""

import abc
from collections.abc import Sequence

from ...model.arms import Arm


class Timeline(abc.ABC):
    noun: str
    # How many are measured together, and how many may be built only to leave none out.
    width: int
    most_built: int

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.arms: dict[int, Arm | None] = {}

    @abc.abstractmethod
    def title(self, place: int) -> str: ...

    @abc.abstractmethod
    def _build(self, place: int) -> Arm | None:
        """None if it does not build."""

    def arm(self, place: int) -> Arm | None:
        if place not in self.arms:
            self.arms[place] = self._build(place)
        return self.arms[place]

    @property
    def unbuilt(self) -> set[int]:
        return {place for place, arm in self.arms.items() if arm is None}

    def spread_over(self, places: Sequence[int], most: int) -> list[int]:
        """Up to `most` of the places, evenly spaced. A neighbour stands in for a broken one."""
        while True:
            left = [place for place in places if place not in self.unbuilt]
            count = min(most, len(left))
            chosen = [left[(n + 1) * (len(left) + 1) // (count + 1) - 1] for n in range(count)]
            if all(map(self.arm, chosen)):
                return chosen
