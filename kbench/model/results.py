"""A stored result, and the record of how it was measured."""

import dataclasses
import functools
import math
import typing
from collections.abc import Mapping
from typing import Any

# Results of another method are no control, so raising this gives every series a marked break.
METHOD = 3
# The origin of results that no control can join, such as those of `--python=same`.
UNPAIRED = "unpaired"
# The cause of every failure at a commit that does not build begins with this.
NO_BUILD = "does not build"


@dataclasses.dataclass(frozen=True)
class Record:
    """How a result was measured. Errors are standard errors of logarithms."""

    run: int  # When its run began, in milliseconds.
    group: str  # Results of one group are one measurement.
    origin: str = ""  # Only results of one origin are on one scale. Empty: it needs no scale.
    method: int = METHOD
    shared: bool = False
    raw: float | None = None  # As measured, before a control scaled it.
    resolution: float | None = 0.0  # The minimum detectable effect, if it is known.
    error: float = 0.0
    freedom: int = 0  # The error's degrees of freedom.
    # The control's group, and the error with which this run measured it.
    control: str = ""
    control_error: float = 0.0
    # The variance that all controls since the origin have added, and its degrees of freedom.
    carried: float = 0.0
    carried_freedom: int = 0
    # The commit that later runs time again, and how many controls lie between it and this result.
    anchor: str = ""
    links: int = 0
    # The part of `carried` that later runs do not inherit, as they time the anchor again.
    transient: float = 0.0
    # The timed calls that one process made, or 0 if unknown. No rarer cost can have been seen.
    calls: int = 0

    @classmethod
    def of(cls, stats: Mapping[str, Any] | None) -> "Record | None":
        """None for a result from before there were records."""
        stored = (stats or {}).get("record")
        return cls(**stored) if stored else None

    def stored(self) -> dict[str, Any]:
        kept = {x.name: getattr(self, x.name) for x in dataclasses.fields(self)}
        return {k: float(f"{x:.5g}") if isinstance(x, float) else x for k, x in kept.items()}

    @property
    def is_sound(self) -> bool:
        return all(isinstance(getattr(self, name), kind) for name, kind in _kinds().items())

    @property
    def is_paired(self) -> bool:
        return self.origin not in ("", UNPAIRED)


@functools.cache
def _kinds() -> dict[str, Any]:
    return typing.get_type_hints(Record)


@dataclasses.dataclass(frozen=True)
class Cause:
    """One thing that differs across a step."""

    # implementation, jit, retrace, program, memory, collectives, native, python or environment
    kind: str
    text: str


@dataclasses.dataclass(frozen=True)
class Result:
    value: Any  # None: failed. NaN: skipped.
    samples: list[float] | None = None
    calls: int = 1  # In one sample.
    record: Record | None = None
    cause: str = ""  # Of a failure or a skip.
    is_lost: bool = False  # Skipped, although an earlier commit ran it.
    output: str = ""
    profile: bytes | None = None
    causes: list[Cause] | None = None  # Of the step up to it. None: they were not sought.

    @property
    def is_skipped(self) -> bool:
        return isinstance(self.value, float) and math.isnan(self.value)


def origin(record: Record | None) -> str:
    """The scale that a result is on. Unpaired results of two methods are on two scales."""
    return f"{record.origin} {record.method}" if record and record.origin else ""
