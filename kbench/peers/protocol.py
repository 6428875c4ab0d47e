"""What `kbench peers`, `check` and `tune` ask of their worker, and what it answers."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from ..harness.peers import Target
from ..model.roofline import Roofs
from ..worker.protocol import Requests

KernelOptions = Mapping[str, Any]  # `implementation`, and whatever else `Workload.kernel` takes.
Samples = Mapping[str, list[float]]  # Of one block: each contender's seconds, by round.
HOST_CLOCK = "KBENCH_HOST_CLOCK"  # With it set, a worker does without the profiler.
OURS = "ours"  # The project, among the samples of a swept shape.


@dataclasses.dataclass(frozen=True)
class Wanted:
    """The workloads that a command is asked for."""

    suite: Path
    patterns: Sequence[str] | None
    with_odd_shapes: bool = False


@dataclasses.dataclass(frozen=True)
class WorkloadFacts:
    op: str
    flops: int
    bytes_moved: int
    arithmetic: str
    project: str
    platform: str
    implementations: Sequence[str]
    device_kernels: Sequence[str] = ()  # Those of them that are written for this platform.
    # This is an accelerator, and the suite has kernels for one, whichever workloads were chosen.
    wants_a_device_kernel: bool = False
    is_odd: bool = False
    is_headline: bool = False


@dataclasses.dataclass(frozen=True)
class WorkloadBlock:
    samples: Samples  # Of the contenders and of the yardsticks.
    contenders: Sequence[str]
    implementation: str  # That the library chose.
    targets: Sequence[Target]


def is_peer(name: str, project: str) -> bool:
    return name.partition(",")[0] != project


class WorkloadRequests(Requests, Protocol):
    def setting(self) -> dict[str, Any]:
        """Returns what it measures on, as the commands' JSON has that."""

    def facts(self) -> dict[str, WorkloadFacts]:
        """Returns those of each workload that was asked for, by its name."""

    def suite_size(self) -> int:
        """Returns how many workloads the suite has, whichever were asked for."""

    def load(self, name: str) -> None:
        """Makes a workload's inputs and its reference, and drops the last one's."""

    def admit(self, name: str, options: KernelOptions) -> None:
        """Lets a kernel be timed under that name, if it compiles and gives the right result."""

    def admit_peers(self) -> list[str]:
        """Does the same for the other libraries, and returns their names."""

    def try_profiler(self) -> None:
        """Times a small program by the device's clock."""

    def times(self, seconds: float) -> dict[str, float]:
        """Samples all that were admitted for that long, and returns their medians."""

    def tunings(self, name: str) -> Sequence[KernelOptions]:
        """Returns the choices to try for a workload."""

    def store_tuning(self, name: str, options: KernelOptions | None, folder: Path) -> None:
        """Makes a choice the workload's default. None removes its entry."""

    def roofs(self) -> tuple[Roofs, int]:
        """Returns the machine's limits, and the size of the buffer that gave the bandwidth."""

    def block(self, name: str, seconds: float, with_targets: bool) -> WorkloadBlock:
        """Samples all the contenders of a workload, and the yardsticks of its targets."""

    def growth(self, name: str, seconds: float) -> dict[str, float] | None:
        """Returns how its time and memory grow at ten times its size."""

    def swept(self) -> list[dict[str, Any]]:
        """Returns the op and the keys of each shape of the sweep."""

    def sample_swept(self, index: int) -> Samples:
        """Samples one of those beside plain JAX."""
