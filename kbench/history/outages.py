"""An outage: the commits for which some series have no value, and why."""

import dataclasses
import itertools
from collections.abc import Iterable

from .acceptance import Acceptance
from .series import Commit, Series

WORST_FIRST = "wrong", "failed", "lost"


@dataclasses.dataclass(frozen=True)
class Outage:
    """The series that have one outcome from one commit on."""

    outcome: str
    commit: Commit
    until: Commit | None  # The first with another outcome. None: it has lasted.
    is_accepted: bool
    causes: dict[Series, str] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def status(self) -> str:
        """As the JSON has it, where a wrong result is one kind of failure."""
        return "lost" if self.outcome == "lost" else "failed"

    @property
    def is_open(self) -> bool:
        return not (self.until or self.is_accepted)

    @property
    def series(self) -> list[Series]:
        return list(self.causes)

    @property
    def cases(self) -> set[str]:
        return {series.case.name for series in self.causes}


def of(every: Iterable[Series], acceptance: Acceptance) -> list[Outage]:
    """Returns the wrong results first, and of each outcome the newest first."""
    outages: dict[Outage, Outage] = {}
    for series in every:
        by_outcome = itertools.groupby(series.points, lambda point: point.result.outcome)
        runs = [list(points) for _, points in by_outcome]
        for run, following in itertools.zip_longest(runs, runs[1:]):
            since, last = run[0].commit, run[-1].result
            if last.outcome:
                until = following[0].commit if following else None
                outage = Outage(last.outcome, since, until, acceptance.covers(series, since))
                outages.setdefault(outage, outage).causes[series] = last.cause

    def order(outage: Outage) -> tuple[int, int]:
        return WORST_FIRST.index(outage.outcome), -outage.commit.position

    return sorted(outages, key=order)
