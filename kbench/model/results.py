"""A stored result, and the record of how it was measured."""

import dataclasses
import enum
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
class Fingerprint:
    """Digests of what a case used of the suite. An empty one stands for nothing of its kind."""

    code: str
    data: str = ""  # The files that the code names, and the values behind a pytest id.
    opened: str | None = None  # The files that it was seen to read. None: it was not watched.
    # For a harness class, the fingerprint that its version stands for, if that is up to date.
    confirmed: str = ""
    recipe: str = ""  # The commands and the compiler's flags that built the commits.

    def having_opened(self, digest: str) -> "Fingerprint":
        return dataclasses.replace(self, opened=digest)

    def continues(self, earlier: "Fingerprint") -> bool:
        """Whether the case would give today what it gave with the earlier suite."""
        # A new confirmation under the same version is the author's word that nothing has changed.
        was_kept = all((self.confirmed, earlier.confirmed)) and self.confirmed != earlier.confirmed
        opened = {self.opened, earlier.opened} - {None}
        has_same_data = self.data == earlier.data and len(opened) <= 1
        has_same_code = self.code == earlier.code or was_kept
        return has_same_code and has_same_data and self.recipe == earlier.recipe


# Stands for a suite that is known only to differ from today's.
ANOTHER_SUITE = Fingerprint("another")


@dataclasses.dataclass(frozen=True)
class Bridge:
    """A neighbouring commit across a break, as measured again on this side of it."""

    commit: str
    value: float
    group: str
    error: float = 0.0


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
    quick: bool = False
    suite: Fingerprint | None = None
    # Results that no control scales are compared only within an edition of the suite.
    edition: str = ""
    bridges: tuple[Bridge, ...] = ()

    @classmethod
    def of(cls, stats: Mapping[str, Any] | None) -> "Record | None":
        """None for a result from before there were records."""
        stored = (stats or {}).get("record")
        if not stored:
            return None
        suite = Fingerprint(**stored["suite"]) if "suite" in stored else None
        bridges = tuple(Bridge(**bridge) for bridge in stored.get("bridges", ()))
        return cls(**stored | {"suite": suite, "bridges": bridges})

    def stored(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        for name in ("quick", "suite", "edition", "bridges"):  # Most results need no room for them.
            if not fields[name]:
                del fields[name]
        return {k: float(f"{x:.5g}") if isinstance(x, float) else x for k, x in fields.items()}

    @property
    def is_sound(self) -> bool:
        return all(map(_has_its_types, filter(None, [self, self.suite, *self.bridges])))

    def across(self, bridge: Bridge) -> "Record":
        """Returns the record of a bridge's value, which this result's run measured."""
        return dataclasses.replace(self, group=bridge.group, error=bridge.error, bridges=())

    @property
    def is_paired(self) -> bool:
        return self.origin not in ("", UNPAIRED)


@functools.cache
def _types(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    wider = {float: int | float, tuple[Bridge, ...]: tuple}  # A count is a whole number.
    return {name: wider.get(hint, hint) for name, hint in hints.items()}


def _has_its_types(value: Any) -> bool:
    cls: type = type(value)
    return all(isinstance(getattr(value, name), kind) for name, kind in _types(cls).items())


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
    is_cut_off: bool = False  # Its control did not run, so it is compared with no other commit.

    @property
    def is_skipped(self) -> bool:
        return isinstance(self.value, float) and math.isnan(self.value)


def origin(record: Record | None) -> str:
    """The scale that a result is on. Unpaired results of two methods are on two scales."""
    if not record:
        return ""
    return f"{record.origin} {record.method} {record.edition}" if record.origin else record.edition


class Strength(enum.IntEnum):
    """A result never replaces a stronger one."""

    NO_VALUE = 0
    QUICK = 1
    UNJOINED = 2  # It is unpaired, of an earlier method, or cut off from its control.
    FULL = 3


def strength(result: Result) -> Strength:
    record = result.record
    if result.value is None or result.is_skipped:
        return Strength.NO_VALUE
    if not record:
        return Strength.UNJOINED
    is_unpaired = record.origin == UNPAIRED
    if record.quick or (is_unpaired and len(result.samples or ()) == 1):
        return Strength.QUICK
    if is_unpaired or record.method != METHOD or result.is_cut_off:
        return Strength.UNJOINED
    return Strength.FULL
