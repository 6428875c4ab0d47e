"""Every request that the command can make of a worker, and every answer.

Both sides import this. It runs nothing.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from ..model.arms import Arm
from ..model.cases import Benchmark, CaseKey
from ..model.endings import Ending
from ..model.evidence import Evidence, Recordings
from ..model.sampling import Repeat
from ..system.ownership import Ownership

# Among the attributes that were read of a module, it stands for all of them.
EVERY_NAME = "__dict__"


@dataclasses.dataclass(frozen=True)
class Birth:
    """Where a worker starts."""

    arm: Arm
    scratch: Path
    # How many blocks have forked from its server before. None: it is a new interpreter.
    lap: int | None


@dataclasses.dataclass(frozen=True)
class AdaptedSetup:
    home: Path  # The folder of asv.conf.json.
    pytest_args: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class SuiteSetup:
    """What a worker is told of an asv suite."""

    root: Path
    attributes: Mapping[str, Any]  # asv's -a.
    quick: bool
    ownership: Ownership
    # By its key, the folder of each `setup_cache` that the cases need, or why there is none.
    caches: Mapping[str, Path | Ending]
    adapted: AdaptedSetup
    benchmarks: Mapping[str, Mapping[str, Any]]  # Those of its cases that are adapted.
    is_adapted: bool
    runs_large: bool = False  # Unless KBENCH_LARGE says otherwise.


@dataclasses.dataclass(frozen=True)
class Opened:
    """A timed case that is ready to be sampled."""

    seconds: float | None = None  # Of one call in the warm-up, if it had one.
    repeat: int | Repeat | None = None  # The benchmark's own.
    counts_its_samples: bool = False  # Each of its answers then says whether it needs more.


@dataclasses.dataclass(frozen=True)
class Turn:
    calls: int  # To span with the sample, if the case allows that.
    warm_up: int  # Untimed calls before it.
    round_number: int


@dataclasses.dataclass(frozen=True)
class Sampled:
    """What one turn gave."""

    seconds: float  # For one call.
    calls: int
    lost: float = 0.0  # The share of the time for which the process waited for a core.
    # The rest is for a case that counts its samples. A turn may hold several of those.
    calls_of_a_sample: int | None = None
    seconds_so_far: float = 0.0
    owes_samples: bool = False  # It has yet to take all that asv would take.
    is_done: bool = False  # It may take no more.


@dataclasses.dataclass(frozen=True)
class ModuleUse:
    entered: frozenset[str]  # The qualified names of its outermost functions that ran.
    read: frozenset[str]  # The attributes that other modules asked it for.


@dataclasses.dataclass(frozen=True)
class Use:
    """What a process has used of its build. Files are named from the build's packages."""

    modules: Mapping[str, ModuleUse]
    libraries: frozenset[str] | None  # Those that are loaded. None: unknown.
    state: str  # A digest of what has changed in the process's settings.


@dataclasses.dataclass(frozen=True)
class ProgramSize:
    """What a program costs to compile and to run, roughly."""

    lines: int = 0
    elements: int = 0  # Of its largest array.


@dataclasses.dataclass(frozen=True)
class WatchedCase:
    use: Use  # By this case and the earlier ones.
    program: str = ""  # A digest, if it is a compiled call.
    size: ProgramSize = ProgramSize()
    handlers: frozenset[str] = frozenset()  # The libraries that only running the program needs.
    was_run: bool = False  # Lowering it could not show all that it uses.
    is_skipped: bool = False


@dataclasses.dataclass(frozen=True)
class Watched:
    cases: Sequence[WatchedCase | None]  # None: that case could run anything.
    on_import: Mapping[str, ModuleUse]  # Before the first case began.
    # For each module, the lines that called a function of the build until then.
    calling_lines: Mapping[str, frozenset[int]]
    use: Use  # At the end.
    opened: frozenset[str]  # The build's files that were read, other than to import them.
    outside: Sequence[Path]  # The files that were read, and belong to no environment.


class Requests(Protocol):
    """What a block asks of any worker."""

    def open(self, case: CaseKey) -> Opened:
        """Sets a timed case up, and warms it up."""

    def take_sample(self, case: CaseKey, turn: Turn) -> Sampled:
        """Times an open case."""

    def cpu_used(self) -> float:
        """Returns the processor seconds that it has used since this was last asked."""

    def startup_seconds(self) -> float:
        """Returns the time that JAX took to start its device."""

    def release(self) -> None:
        """Ends the cases that are open, and frees what they hold."""

    def tear_down(self) -> int:
        """Ends the cases, and returns the most bytes of memory that the process has held."""


class SuiteRequests(Requests, Protocol):
    """What the worker of an asv suite answers too."""

    def discover(self) -> list[Benchmark]:
        """Returns the benchmarks in asv's `benchmark_dir`."""

    def check(self) -> bool:
        """Returns whether those pass `asv check`. Each prints its own complaints."""

    def setup_cache(self, benchmark: str, folder: Path) -> list[Path]:
        """Runs it in the folder, and returns the files that it has left at fixed paths."""

    def load(self, case: CaseKey) -> None:
        """Imports what the case needs, which other processes may do at the same time."""

    def read(self, case: CaseKey) -> Any:
        """Returns the value of a case that is not timed."""

    def early_skips(self, cases: Sequence[CaseKey]) -> dict[CaseKey, Ending]:
        """Returns the harness cases that skip before `setup`, without asking for the project."""

    def watch(self, cases: Sequence[CaseKey], are_programs: bool) -> Watched:
        """Returns what the cases use. It lowers a program, and runs whatever runs Python."""

    def files_of_the_suite(self) -> list[Path]:
        """Imports the suite, and returns what that has read outside the environment."""

    def profile(self, case: CaseKey) -> bytes:
        """Returns cProfile's data for what the case times."""

    def fixed_paths(self, case: CaseKey) -> list[Path]:
        """Returns the files that the case keeps between its turns, where every commit would."""

    def inputs(self, case: CaseKey) -> list[Path]:
        """Runs the case once, and returns the files and folders that it read."""

    def run_for_evidence(self, case: CaseKey) -> None:
        """Runs the case once, and notes what JAX compiles meanwhile."""

    def evidence(self, case: CaseKey) -> Evidence:
        """Returns what it took to run the case. It follows `run_for_evidence`."""

    def recordings(self, case: CaseKey) -> Recordings:
        """Returns its programs, a profile and a trace. It follows `run_for_evidence`."""


class AdaptedRequests(SuiteRequests, Protocol):
    def discover_adapted(self, adapter: str, files: Sequence[Path]) -> list[Benchmark]:
        """Returns the benchmarks in those files, in the form in which asv lists its own."""
