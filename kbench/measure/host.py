"""The machine on which a task runs: its workers, and what it allows of them."""

import abc
import contextlib
import dataclasses
from collections.abc import Sequence

from ..model.arms import Arm
from ..model.cases import Case
from .children import Child
from .footprints import FootprintStore


class Workers(abc.ABC):
    @abc.abstractmethod
    def start(self, arm: Arm, number: int, cases: Sequence[Case]) -> Child:
        """Returns a worker for the cases, in the block of that number."""

    def launch_servers(self, arm: Arm, cases: Sequence[Case]) -> None:
        """Lets the fork servers begin to import, all at once."""
        return None

    def footprints(self, arm: Arm, cases: Sequence[Case]) -> FootprintStore:
        """Returns those of today's suite, in that arm's environment."""
        return FootprintStore()

    def prepare(self, arms: Sequence[Arm], number: int) -> None:
        """Does all that a block needs first, so that no budget has to pay for that."""
        return None


@dataclasses.dataclass(frozen=True)
class Conditions:
    """How the blocks of one run are taken."""

    whole_processes: bool = False  # Only one may be alive at a time.
    quick: bool = False
    # An accelerator takes seconds to start, so there one process serves many families.
    is_slow_to_start: bool = False
    timed_cases: int = 1  # In the whole run. The more there are, the shorter their first blocks.
    # Of the free memory of the host, and of the control group, that is this run's to fill.
    share_of_host: float = 1.0
    share_of_cgroup: float = 1.0


@dataclasses.dataclass(frozen=True)
class Host:
    workers: Workers
    conditions: Conditions = Conditions()

    def one_process_at_a_time(self) -> "Host":
        return Host(self.workers, dataclasses.replace(self.conditions, whole_processes=True))

    def worker(self, arm: Arm, cases: Sequence[Case]) -> contextlib.closing[Child]:
        """Returns a worker that is part of no block, as a context that ends it."""
        return contextlib.closing(self.workers.start(arm, 0, cases))
