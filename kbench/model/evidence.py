"""What a worker can tell of a case that it has run. Two arms' evidence gives the causes."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

COLLECTIVE = re.compile(
    r"(all-gather|all-reduce|(ragged-)?all-to-all|reduce-scatter|collective-(permute|broadcast))"
    r"(-start)?"
)


@dataclasses.dataclass(frozen=True)
class Operation:
    name: str  # The opcode, or a custom call's target.
    shape: str
    size: int  # Of its results, in bytes.
    source: str = dataclasses.field(default="", compare=False)

    @property
    def is_collective(self) -> bool:
        return bool(COLLECTIVE.fullmatch(self.name))


@dataclasses.dataclass(frozen=True)
class Program:
    operations: tuple[Operation, ...]
    temporary_bytes: int
    aliased_bytes: int


@dataclasses.dataclass
class Traced:
    """One jitted function, in one timed call."""

    source: str = ""  # The innermost line of the project or the suite that led to it.
    callers: frozenset[str] = frozenset()  # The names of the functions that did.
    traces: float = 0.0
    compilations: float = 0.0
    seconds: float = 0.0

    @property
    def events(self) -> float:
        return self.traces + self.compilations


@dataclasses.dataclass(frozen=True)
class Function:
    """One Python function's part in one timed call. Its seconds include the built-ins it calls."""

    line: int
    code: str
    calls: float
    seconds: float
    is_own: bool = False  # It is the project's or the suite's.


@dataclasses.dataclass(frozen=True)
class Evidence:
    # By op: the implementation, and why it was taken.
    choices: Mapping[str, tuple[str, str]] = dataclasses.field(default_factory=dict)
    programs: Sequence[Program] = ()
    compiled: frozenset[str] = frozenset()  # The names of the jitted functions.
    retraced: Mapping[str, Traced] = dataclasses.field(default_factory=dict)
    # By file and name.
    functions: Mapping[tuple[str, str], Function] = dataclasses.field(default_factory=dict)
    seconds: float = 0.0  # Of one call under the profiler.
    lost: float = 0.0  # The part of those in which other work had the core.
    # The digest of each shared library of the build that is loaded.
    libraries: Mapping[str, str] = dataclasses.field(default_factory=dict)
    packages: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # By the target of a custom call, its seconds in one call of the case.
    handlers: Mapping[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Recordings:
    """What `--profile` saves of one arm. A part that the case does not have is empty."""

    hlo: str = ""  # All the optimised programs, as XLA prints them.
    # Their instructions without numbers or metadata, each with its line of source.
    instructions: Sequence[tuple[str, str]] = ()
    profile: bytes = b""  # As `pstats` reads it.
    trace: bytes = b""  # Gzipped JSON, as Perfetto reads it.
