"""How much of a stretch is done, from a guess at each case's work and the pace so far.

A guess cannot know how noisy a class is, or whether it will need each build. So each class has a
pace of its own: the seconds that its cases took, over those that were guessed for them.
"""

import collections
from collections.abc import Iterable, Mapping

from ..model.cases import Case

# A class begins at the others' pace, as though it had shown that over this much work.
PRIOR_WORK = 1.0


class Forecast:
    def __init__(self, work: Mapping[Case, float]) -> None:
        self._waiting = dict(work)
        # Both are by class.
        self._work_done: dict[str, float] = collections.defaultdict(float)
        self._seconds: dict[str, float] = collections.defaultdict(float)

    def add(self, seconds: Mapping[Case, float]) -> None:
        for case, its_seconds in seconds.items():
            self._work_done[case.owner] += self._waiting.pop(case)
            self._seconds[case.owner] += its_seconds

    def drop(self, cases: Iterable[Case]) -> None:
        for case in cases:
            self._waiting.pop(case, None)

    def _usual_pace(self) -> float:
        """That of all the work, since a few noisy classes take much of the time."""
        work = sum(self._work_done.values())
        return sum(self._seconds.values()) / work if work else 1.0

    def share_done(self) -> float:
        prior_seconds, left = PRIOR_WORK * self._usual_pace(), 0.0
        for case, work in self._waiting.items():
            seconds = prior_seconds + self._seconds[case.owner]
            left += work * seconds / (PRIOR_WORK + self._work_done[case.owner])
        done = sum(self._seconds.values())
        return done / (done + left) if left else 1.0
