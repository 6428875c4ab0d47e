"""What a run tells its caller, which prints it, stores it or stops."""

import dataclasses
from collections.abc import Mapping, Sequence

from ..model.arms import Arm
from ..model.cases import Case
from ..model.results import Result
from .causes.inquiry import Findings
from .plans import Plan


@dataclasses.dataclass(frozen=True)
class Built:
    commit: str
    seconds: float
    failure: str  # Empty if it builds.


@dataclasses.dataclass(frozen=True)
class Planned:
    plans: Mapping[Case, Plan]
    arms: Sequence[Arm]  # Of the commits that build.


@dataclasses.dataclass(frozen=True)
class Keyed:
    """The keys of one more batch are known."""

    share: float  # Of all the batches that need them.


@dataclasses.dataclass(frozen=True)
class Deduplicated:
    """Measuring begins."""

    work: Mapping[Case, float]  # A guess at each case's share of the time.
    measures_here: bool  # Otherwise this machine is free for other work meanwhile.


@dataclasses.dataclass(frozen=True)
class Measuring:
    task: str  # The name of the one that has just begun.


@dataclasses.dataclass(frozen=True)
class Measured:
    """One family of cases has all its results."""

    results: Mapping[Case, dict[Arm, Result]]
    seconds: Mapping[Case, float]
    measured: Mapping[Case, int]  # How many of a case's results. The others are carried over.
    evidence: Sequence[Findings] = ()  # Of its steps. It has yet to become causes.
    workers: int | None = None  # Of the cluster, if there is one.


@dataclasses.dataclass(frozen=True)
class Abandoned:
    """No worker of the cluster survived these cases."""

    cases: Sequence[Case]
    cause: str


Event = Built | Planned | Keyed | Deduplicated | Measuring | Measured | Abandoned
