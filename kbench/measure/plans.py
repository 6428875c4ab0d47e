"""What a run is to measure of each case, and against which stored results."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..model.arms import Arm
from ..model.cases import Case
from ..model.results import Fingerprint, Record, Result
from .runner import Runner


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
    nearest: Record | None = None  # Of the nearest stored result, whether or not it is measured.

    @property
    def all_arms(self) -> list[Arm]:
        """The arms, and the anchor next to the control."""
        if not self.anchor:
            return list(self.arms)
        is_first = self.arms[0] is self.control
        return [self.anchor.arm, *self.arms] if is_first else [*self.arms, self.anchor.arm]


@dataclasses.dataclass(frozen=True)
class Conditions:
    """What all the cases of a run have in common."""

    runner: Runner
    run: int
    deduplicate: bool
    least_blocks: int
    # Gives a digest of the suite's data among the files that a case read. None: none is watched.
    digest_of_data: Callable[[Sequence[Path]], str] | None = None
