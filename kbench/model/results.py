"""A stored result, and the record of how it was measured."""

import dataclasses
import enum
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .causes import Cause

# Results of another method are no control, so raising this gives every series a marked break.
METHOD = 3
# The origin of results that no control can join, such as those of `--python=same`.
UNPAIRED = "unpaired"
# The cause of every failure at a commit that does not build begins with this.
NO_BUILD = "does not build"
# And that of a result which differs from its reference, with this.
WRONG_RESULT = "WrongResultError"

NO_PROJECT_CODE, ONE_KEY, ONE_BUILD = "no project code", "key", "build"
SHARED_FOR = {
    NO_PROJECT_CODE: "it runs none of the project's code",
    ONE_KEY: "they differ in nothing that it uses",
    ONE_BUILD: "they install the same files",
}


@dataclasses.dataclass(frozen=True, slots=True)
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
    value: int | float
    group: str
    error: float = 0.0


@dataclasses.dataclass(frozen=True, slots=True)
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
    # The part of `carried` that ends with this run, since later runs time the anchor again.
    transient: float = 0.0
    # The timed calls that one process made, or 0 if unknown. No rarer cost can have been seen.
    calls: int = 0
    quick: bool = False
    suite: Fingerprint | None = None
    # Results that no control scales are compared only within an edition of the suite.
    edition: str = ""
    bridges: tuple[Bridge, ...] = ()
    # Why commits share a result of this case, if any do: one of `SHARED_FOR`, or empty.
    shared_for: str = ""

    def across(self, bridge: Bridge) -> "Record":
        """Returns the record of a bridge's value, which this result's run measured."""
        return dataclasses.replace(self, group=bridge.group, error=bridge.error, bridges=())

    @property
    def inherited(self) -> float:
        """The part of `carried` that later runs take over."""
        return self.carried - self.transient

    @property
    def is_paired(self) -> bool:
        return self.origin not in ("", UNPAIRED)


@dataclasses.dataclass(frozen=True, slots=True)
class Spread:
    """asv's statistics of a result's samples, under its own names."""

    q_25: int | float | None = None
    q_75: int | float | None = None
    ci_99_a: int | float | None = None
    ci_99_b: int | float | None = None
    repeat: int | None = None  # How many samples there are.


@dataclasses.dataclass(frozen=True, slots=True)
class Result:
    """One case at one commit, whether it was just measured or is read from a file."""

    value: Any  # None: failed. NaN: skipped.
    samples: list[float] | None = None
    calls: int = 1  # In one sample.
    record: Record | None = None
    cause: str = ""  # Of a failure or a skip.
    is_lost: bool = False  # Skipped, although an earlier commit ran it.
    causes: "list[Cause] | None" = None  # Of the step to it. None: they were not sought.

    # Only a run knows these.
    output: str = ""
    profile: bytes | None = None
    is_cut_off: bool = False  # Its control did not run, so it is compared with no other commit.

    # Only a file has these.
    spread: Spread | None = None
    version: str | None = None  # Of its benchmark.
    is_unbuilt: bool = False  # It failed because its commit does not build.

    @property
    def is_skipped(self) -> bool:
        return isinstance(self.value, float) and math.isnan(self.value)

    @property
    def number(self) -> float | None:
        """Its value, if that is a finite number. A `track_` benchmark may return anything."""
        is_a_number = type(self.value) in (int, float) and math.isfinite(self.value)
        return self.value if is_a_number else None

    @property
    def status(self) -> str:
        """It is failed, unbuilt or lost, or else empty."""
        if self.value is None:
            return "unbuilt" if self.is_unbuilt else "failed"
        return "lost" if self.is_lost else ""

    @property
    def outcome(self) -> str:
        """Its status, but that a failure of the benchmark's own check is `wrong`."""
        is_wrong = self.status == "failed" and self.cause.startswith(WRONG_RESULT)
        return "wrong" if is_wrong else self.status

    @property
    def varies(self) -> bool:
        return len(set(self.samples or ())) > 1

    def with_record(self, **changes: Any) -> "Result":
        if not self.record:
            return self
        return dataclasses.replace(self, record=dataclasses.replace(self.record, **changes))

    def bridges(self) -> Iterator[tuple[str, "Result"]]:
        """Yields each commit across a break that this result's run measured, and what it read."""
        if not self.record:
            return
        for bridge in self.record.bridges:
            record = self.record.across(bridge)
            yield bridge.commit, Result(bridge.value, record=record, version=self.version)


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
