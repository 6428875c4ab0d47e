"""A project, and the machine or the cluster that measures it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Protocol

from ..project.project import Project
from .host import Conditions, Host
from .options import Options
from .runner import LocalRunner, Runner
from .suite import Suite
from .workers import SuiteWorkers


class Cluster(Protocol):
    def runner(self, suite: Suite, conditions: Conditions) -> Runner: ...


@dataclasses.dataclass(frozen=True)
class Testbed:
    project: Project
    cluster: Cluster | None = None

    @contextlib.contextmanager
    def runner(
        self, platform: str, options: Options | None = None, timed_cases: int = 1
    ) -> Iterator[Runner]:
        """Yields a runner whose workers end with the context."""
        options = options or Options()
        suite = Suite.of(self.project, options)
        conditions = Conditions(
            whole_processes=options.whole_processes or self.project.admits_one_process(platform),
            quick=options.quick,
            is_slow_to_start=platform != "cpu",
            timed_cases=timed_cases,
        )
        if self.cluster:
            yield self.cluster.runner(suite, conditions)
            return
        with contextlib.closing(SuiteWorkers(suite)) as workers:
            yield LocalRunner(Host(workers, conditions))
