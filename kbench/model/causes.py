"""What differs across a step. A cause is data, and has its wording only for the reader."""

from typing import NamedTuple

import msgspec

from ..units import counted, quantity

SEPARATOR = "; "  # Between the items of a cause's text.


class Remark(NamedTuple):
    """One part of a cause, in the form in which the parts of many cases' causes are grouped."""

    source: str | None  # The line or file that it points to.
    verb: str  # With `name`, its gist: without the shapes and sizes that differ from case to case.
    name: str
    text: str


class Cause(
    msgspec.Struct, frozen=True, kw_only=True, tag=True, tag_field="form", omit_defaults=True
):
    """One thing that was seen to differ. A subclass's name and fields are stored in results."""

    # It explains a speed-up. Its fields still read from the faster arm to the slower one.
    is_a_gain: bool = False

    @property
    def kind(self) -> str:
        """The word that it is listed under."""
        raise NotImplementedError

    @property
    def text(self) -> str:
        raise NotImplementedError

    @property
    def comes_first(self) -> bool:
        """Whether most other differences follow from it."""
        return False

    def remarks(self) -> list[Remark]:
        return [Remark(None, self.text, "", self.text)]

    def _in_order(self, of_the_faster: str, of_the_slower: str) -> tuple[str, str]:
        """Returns two figures as the earlier and the later arm have them."""
        return (of_the_slower, of_the_faster) if self.is_a_gain else (of_the_faster, of_the_slower)


class OtherImplementation(Cause, frozen=True):
    kind = "implementation"
    comes_first = True
    op: str
    before: str
    now: str
    reason: str

    @property
    def text(self) -> str:
        return f"{self.op} takes {self.now}, and took {self.before}: {self.reason}"


class LostJit(Cause, frozen=True):
    kind = "jit"
    function: str
    source: str

    @property
    def text(self) -> str:
        who = f"{self.function} ({self.source})"
        if self.is_a_gain:
            return f"{who} has gained a jit, and no longer runs operation by operation"
        return f"{who} has lost its jit, and runs operation by operation"

    def remarks(self) -> list[Remark]:
        verb = "jitted" if self.is_a_gain else "lost the jit of"
        return [Remark(self.source, verb, self.function, self.text)]


class Retrace(Cause, frozen=True):
    kind = "retrace"
    function: str
    source: str  # Empty if no line of the project or the suite led to it.
    is_compiled: bool
    traces_before: float  # In a call.
    traces_now: float
    seconds_gained: float

    @property
    def text(self) -> str:
        who = f"{self.function} ({self.source})" if self.source else self.function
        what = "traced and compiled" if self.is_compiled else "traced"
        how = f"no longer {what}" if self.is_a_gain else f"{what} again"
        before, now = self._in_order(f"{self.traces_before:.3g}", f"{self.traces_now:.3g}")
        cost = quantity(self.seconds_gained, "seconds")
        return f"{who} is {how} on every call: {before} -> {now} traces, {cost}"

    def remarks(self) -> list[Remark]:
        if not self.source:
            return super().remarks()
        verb = "no longer retraces" if self.is_a_gain else "retraces"
        return [Remark(self.source, verb, self.function, self.text)]


class LostDonation(Cause, frozen=True):
    kind = "memory"
    size: int

    @property
    def text(self) -> str:
        size = quantity(self.size, "bytes")
        if self.is_a_gain:
            return f"a donation is gained: {size} of results now reuse an argument"
        return f"a donation is lost: {size} of results no longer reuse an argument"


class MoreTemporaries(Cause, frozen=True):
    kind = "memory"
    before: int
    now: int

    @property
    def text(self) -> str:
        before, now = self._in_order(quantity(self.before, "bytes"), quantity(self.now, "bytes"))
        return f"temporaries {'shrank' if self.is_a_gain else 'grew'} from {before} to {now}"


class ExtraOperation(msgspec.Struct, frozen=True):
    name: str
    shape: str
    count: int
    source: str

    @property
    def without_source(self) -> str:
        times = f"{self.count} x " if self.count > 1 else ""
        return f"{times}{self.name} {self.shape}"

    def __str__(self) -> str:
        return f"{self.without_source} at {self.source}" if self.source else self.without_source


class OtherOperations(Cause, frozen=True):
    """Those that only one of the two optimised programs has."""

    are_collectives: bool
    are_added: bool
    operations: tuple[ExtraOperation, ...]

    @property
    def kind(self) -> str:
        return "collectives" if self.are_collectives else "program"

    @property
    def text(self) -> str:
        listed = SEPARATOR.join(map(str, self.operations))
        return f"{'added' if self.are_added else 'gone'}: {listed}"

    def remarks(self) -> list[Remark]:
        if self.are_added:
            return [
                Remark(added.source or None, "added", added.name, f"added: {added.without_source}")
                for added in self.operations
            ]
        # The line of an operation that is gone is one of the earlier commit.
        return [Remark(None, "gone", gone.name, f"gone: {gone}") for gone in self.operations]


class EditedFile(msgspec.Struct, frozen=True):
    path: str
    added: str  # Lines, as git counts them.
    removed: str

    def __str__(self) -> str:
        return f"{self.path} (+{self.added} -{self.removed})"


class OtherNativeCode(Cause, frozen=True):
    kind = "native"
    libraries: tuple[str, ...]
    sources: tuple[EditedFile, ...]

    @property
    def text(self) -> str:
        libraries, sources = SEPARATOR.join(self.libraries), SEPARATOR.join(map(str, self.sources))
        if not sources:
            return f"{libraries} was built otherwise, from the same native sources"
        return f"{libraries} is built from changed sources: {sources}"

    def remarks(self) -> list[Remark]:
        if not self.sources:
            return super().remarks()
        return [
            Remark(SEPARATOR.join(map(str, self.sources)), "changed native code", "", self.text)
        ]


class SlowerHandler(Cause, frozen=True):
    kind = "native"
    target: str  # Of its custom call.
    seconds_before: float  # In a call of the case.
    seconds_now: float

    @property
    def text(self) -> str:
        seconds = (quantity(value, "seconds") for value in (self.seconds_before, self.seconds_now))
        before, now = self._in_order(*seconds)
        return f"the handler {self.target} went from {before} to {now}, traced"

    def remarks(self) -> list[Remark]:
        verb = "less time in" if self.is_a_gain else "more time in"
        return [Remark(None, verb, self.target, self.text)]


class SlowerFunction(Cause, frozen=True):
    kind = "python"
    function: str
    source: str
    seconds_gained: float
    calls_before: float
    calls_now: float
    # It has the same code and as many calls, so the time is that of compiled code which it calls.
    is_unchanged: bool = False

    @property
    def text(self) -> str:
        who, amount = f"{self.function} ({self.source})", quantity(self.seconds_gained, "seconds")
        verb = "saved" if self.is_a_gain else "gained"
        if self.is_unchanged:
            return f"{who} {verb} {amount}, profiled, in compiled code that it calls"
        before, now = self._in_order(f"{self.calls_before:.3g}", f"{self.calls_now:.3g}")
        return f"{who} {verb} {amount}, profiled; {before} -> {counted(round(float(now)), 'call')}"

    def remarks(self) -> list[Remark]:
        verb = "less time in" if self.is_a_gain else "more time in"
        return [Remark(self.source, verb, self.function, self.text)]


class MoreCalls(Cause, frozen=True):
    kind = "python"
    before: int
    now: int
    functions: tuple[tuple[str, str], ...]  # Each one's file and name.

    @property
    def _gist(self) -> str:
        before, now = self._in_order(f"{self.before:,}", f"{self.now:,}")
        return f"Python calls {'fell' if self.is_a_gain else 'rose'} from {before} to {now}"

    @property
    def text(self) -> str:
        named = SEPARATOR.join(f"{name} ({path})" for path, name in self.functions)
        return f"{self._gist}: {named}"

    def remarks(self) -> list[Remark]:
        return [Remark(None, self._gist, "", self.text)]


class OtherEnvironment(Cause, frozen=True):
    kind = "environment"
    # Of packages or of variables: each name, with its value before and now. Empty: it had none.
    changes: tuple[tuple[str, str, str], ...]

    @property
    def text(self) -> str:
        return SEPARATOR.join(
            f"{name} {before or '(none)'} -> {now or '(none)'}"
            for name, before, now in self.changes
        )

    @property
    def comes_first(self) -> bool:
        return any(name == "jax" for name, _, _ in self.changes)


def as_json(cause: Cause) -> dict[str, str]:
    """Returns the cause as the commands' JSON has it."""
    return {"kind": cause.kind, "text": cause.text}
