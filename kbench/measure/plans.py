"""What a run is to measure of each case, and against which stored results."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..model.arms import Arm
from ..model.cases import Benchmark, Case
from ..model.results import Fingerprint, Record, Result
from ..project.suite_data import SuiteData
from .options import Options


class Anchor(NamedTuple):
    """An old commit that is timed beside the control, and its stored result."""

    arm: Arm
    result: Result


@dataclasses.dataclass
class Plan:
    """One case. `arms` are in the order of history, and include the control and neighbours."""

    case: Case
    arms: Sequence[Arm]
    operands: Sequence[Case] = ()  # Of a quotient.
    control: Arm | None = None
    # The control's result or, with `--append-samples`, the arms' own.
    stored: Mapping[Arm, Result] = dataclasses.field(default_factory=dict)
    anchor: Anchor | None = None
    anchor_is_lost: bool = False  # Then the control is the anchor of later runs.
    suite: Fingerprint | None = None  # Without what the case will be seen to read.
    # Stored commits that cannot be controls. They are measured again, to judge across the break.
    neighbours: Sequence[Arm] = ()
    commits: Sequence[str] = ()  # Those that get a result, whether or not they build.
    nearest: Record | None = None  # Of the nearest stored result, whether or not it is measured.

    @property
    def stored_arms(self) -> list[Arm]:
        """Those whose results the run stores. The others are only compared with."""
        return [arm for arm in self.arms if arm not in (self.control, *self.neighbours)]

    @property
    def control_is_shared_for(self) -> str:
        """How the control's run grouped the case, if that had exactly today's code of the suite."""
        record = self.stored[self.control].record if self.control else None
        if record and record.suite and self.suite and record.suite.code == self.suite.code:
            return record.shared_for
        return ""

    @property
    def all_arms(self) -> list[Arm]:
        """The arms, and the anchor next to the control."""
        if not self.anchor:
            return list(self.arms)
        is_first = self.arms[0] is self.control
        return [self.anchor.arm, *self.arms] if is_first else [*self.arms, self.anchor.arm]


def arms_by_case(plans: Iterable[Plan]) -> dict[Case, list[Arm]]:
    """Returns the arms of each case that runs. A quotient runs as the two that it divides."""
    arms: dict[Case, list[Arm]] = {}
    for plan in plans:
        for case in plan.operands or [plan.case]:
            known = arms.setdefault(case, [])
            known += [arm for arm in plan.all_arms if arm not in known]
    return arms


@dataclasses.dataclass(frozen=True)
class Terms:
    """What all the cases of a run have in common."""

    began: int  # In milliseconds. Each result records it.
    deduplicate: bool = True
    least_blocks: int = 0
    suite_data: SuiteData | None = None  # None: no case is watched for what it reads.
    thresholds: Mapping[str, Any] | None = None  # Of the steps to explain, if any are.
    with_profiles: bool = False


@dataclasses.dataclass(frozen=True)
class Order:
    """What one stretch of a run is to measure, in one environment."""

    commits: Sequence[str]  # Oldest first. Some case is wanted at each.
    wanted: Mapping[Case, Sequence[str]]
    benchmarks: Mapping[str, Benchmark]  # All of the suite's, among which are a quotient's two.
    platform: str
    options: Options
    is_stored: bool  # Otherwise its results are only printed.
