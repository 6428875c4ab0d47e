"""How blocks are run, and where: in this process's pool, or as tasks on a cluster."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from ..model.arms import Arm
from ..model.cases import Case, case_name, families
from ..system.processes import Child

# On an accelerator each task starts the device anew, so a worker gets few. Two even out its load.
DEVICE_TASKS_OF_A_WORKER = 2

Start = Callable[[Arm, int, Sequence[Case]], Child]
Item = TypeVar("Item")


@dataclasses.dataclass(frozen=True, eq=False)
class Task(Generic[Item]):
    """Work that stays on one machine. `run` is given that machine's runner, and may be pickled."""

    run: Callable[["Runner"], Iterable[Item]]
    cases: Sequence[Case] = ()

    @property
    def name(self) -> str:
        first, *others = families(self.cases) or [[]]
        if not first:
            return "the discovery of the suite"
        family = case_name(first[0].family[0], first[0].family[1:]) if first[1:] else first[0].name
        return f"{family} and {len(others)} more" if others else family


class GivenUp(NamedTuple):
    """In the place of the items of a task that no worker survived."""

    cause: str


class Cluster(Protocol):
    @property
    def size(self) -> int:
        """The workers that take tasks."""

    def last_seconds(self, task: Task) -> float:
        """What a task of that name took when it last ran. Infinite if it has not."""

    def each(self, runner: "Runner", tasks: Iterable[Task]) -> Iterator[tuple[Task, Any]]: ...


def nothing(*_: Any) -> None:
    """A hook's default. A lambda could not be sent to a worker."""


@dataclasses.dataclass
class Runner:
    """`start(arm, number, cases)` gives a worker for that block. With a cluster, only tasks may."""

    start: Start
    whole_processes: bool = False  # Only one may be alive at a time.
    quick: bool = False
    # An accelerator takes seconds to start, so there one process serves many families.
    is_slow_to_start: bool = False
    timed_cases: int = 1  # In the whole run. The more there are, the shorter their first blocks.
    # Called with an arm, some cases and a number of blocks, so that fork servers start together.
    launch: Callable[[Arm, Sequence[Case], int], None] = nothing
    # Called with the arms and the number of a block, before a block whose time is budgeted.
    prepare: Callable[[Sequence[Arm], int], None] = nothing
    share_of_host: float = 1.0
    cluster: Cluster | None = None

    @classmethod
    def on(cls, platform: str, start: Any, quick: bool = False) -> "Runner":
        return cls(start, admits_one_process(platform), quick, platform != "cpu")

    @property
    def width(self) -> int:
        """How many tasks run at once."""
        return max(1, self.cluster.size) if self.cluster else 1

    def batches(self, cases: Iterable[Case]) -> list[list[Case]]:
        """The cases that are measured together."""
        joined, others = list[Case](), list[Case]()
        for case in cases:
            (joined if self.is_slow_to_start and case.can_join_a_batch else others).append(case)
        count = DEVICE_TASKS_OF_A_WORKER * self.width if self.cluster else 1
        dealt = (families(joined)[first::count] for first in range(count))
        batches = ([case for family in own for case in family] for own in dealt)
        return [*filter(None, batches), *families(others)]

    def each(self, tasks: Iterable[Task[Item]]) -> Iterator[tuple[Task[Item], Item | GivenUp]]:
        """The tasks' items, as they come. A task is taken from `tasks` only when it can begin."""
        if self.cluster:
            return self.cluster.each(self, tasks)
        return ((task, item) for task in tasks for item in task.run(self))


def admits_one_process(platform: str) -> bool:
    return platform == "tpu" or os.environ.get("KBENCH_WHOLE_PROCESSES") == "1"
