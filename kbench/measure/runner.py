"""Divides cases into batches, and runs the task of each: here, or on a cluster."""

import abc
import dataclasses
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from ..model.cases import Case, case_name, families
from .host import Conditions, Host

# On an accelerator each task starts the device anew, so a worker gets few. Two even out its load.
DEVICE_TASKS_OF_A_WORKER = 2
# A short run gains more from the order of its suite than from a better forecast.
MOST_TASKS_IN_ORDER = 20

Item = TypeVar("Item")


@dataclasses.dataclass(frozen=True, eq=False)
class Task(Generic[Item]):
    """Work that stays on one machine. `run` is given that machine, and may be pickled."""

    run: Callable[[Host], Iterable[Item]]
    cases: Sequence[Case] = ()
    part: str = ""  # Begins its name, where several tasks have one family.
    work: float = 0.0  # A guess at its seconds.

    @property
    def name(self) -> str:
        if not self.cases:
            return "the discovery of the suite"
        first, *others = families(self.cases)
        owner, *params = first[0].family
        name = case_name(owner, params) if len(first) > 1 else first[0].name
        return self.part + (f"{name} and {len(others)} more" if others else name)


class GivenUp(NamedTuple):
    """In the place of the items of a task that no worker survived."""

    cause: str


class Begun:
    """Comes before the items of a task."""


class Runner(abc.ABC):
    conditions: Conditions

    @property
    def workers(self) -> int | None:
        """How many of a cluster's workers take tasks. None: there is no cluster."""
        return None

    @property
    def width(self) -> int:
        """How many tasks run at once."""
        return self.workers or 1

    @property
    def measures_here(self) -> bool:
        """Whether work on this machine could disturb a timing."""
        return True

    @abc.abstractmethod
    def follow(
        self, tasks: Iterable[Task[Item]]
    ) -> Iterator[tuple[Task[Item], Begun | Item | GivenUp]]:
        """Yields the tasks' items as they come. It takes a task only when that can begin."""

    def results(self, tasks: Iterable[Task[Item]]) -> Iterator[tuple[Task[Item], Item | GivenUp]]:
        """Yields the same, without saying when each task begins."""
        for task, item in self.follow(tasks):
            if not isinstance(item, Begun):
                yield task, item

    def in_order(self, tasks: Sequence[Task[Item]]) -> Sequence[Task[Item]]:
        """Spreads each class's tasks over the run, so that the first foretell the time left.

        Many are shuffled, alike in every run, because a suite tends to list its cheap cases first.
        """
        if len(tasks) > MOST_TASKS_IN_ORDER:
            tasks = random.Random(0).sample(tasks, len(tasks))
        by_class: dict[str, list[Task[Item]]] = {}
        for task in tasks:
            by_class.setdefault(task.cases[0].owner, []).append(task)
        places = {
            task: number / len(of_a_class)
            for of_a_class in by_class.values()
            for number, task in enumerate(of_a_class)
        }
        return sorted(tasks, key=places.__getitem__)

    def batches(self, cases: Iterable[Case]) -> list[list[Case]]:
        """Returns the cases that are measured together: a family, or on an accelerator many."""
        joined, apart = list[Case](), list[Case]()
        for case in cases:
            can_join = self.conditions.is_slow_to_start and case.can_join_a_batch
            (joined if can_join else apart).append(case)
        count = 1 if self.workers is None else DEVICE_TASKS_OF_A_WORKER * self.width
        dealt: list[list[Case]] = [[] for _ in range(count)]
        for number, family in enumerate(families(joined)):
            dealt[number % count] += family
        return [*filter(None, dealt), *families(apart)]


class LocalRunner(Runner):
    def __init__(self, host: Host) -> None:
        self.host, self.conditions = host, host.conditions

    def follow(self, tasks: Iterable[Task[Item]]) -> Iterator[tuple[Task[Item], Begun | Item]]:
        for task in tasks:
            yield task, Begun()
            for item in task.run(self.host):
                yield task, item
