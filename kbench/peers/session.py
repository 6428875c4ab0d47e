"""Drives the workers of `kbench peers`, `check` and `tune`, on the installed library."""

import argparse
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Concatenate

from ..commands import environ
from ..errors import KbenchError, cause_in
from ..harness import suite
from ..measure.children import Answer, Arguments, Child
from ..measure.host import Workers
from ..measure.pool import Pool
from ..model.arms import Arm
from ..model.cases import Case
from ..model.endings import Ending
from ..project.settings import Settings
from ..system import cuda_toolkit, hardware, safeguards
from .protocol import Wanted, WorkloadRequests
from .worker.workloads import WorkloadWorker, preload

SECONDS_OF_A_REQUEST = 300
# The requests whose effect a new worker needs too.
LASTING: Sequence[object] = (
    WorkloadRequests.load,
    WorkloadRequests.admit,
    WorkloadRequests.admit_peers,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-b", "--bench", metavar="REGEX", action="append", help="only workloads whose name matches")
    add("--suite", metavar="DIR", type=Path, help="the suite (default: the nearest benchmarks/)")


class Session(Workers):
    """Asks one worker at a time.

    A contender that fails costs the worker, since a device may not recover from it. The next one
    is given the workload and the contenders that had been admitted.
    """

    def __init__(self, pool: Pool, wanted: Wanted, settings: Settings) -> None:
        self._pool = pool
        self._make = functools.partial(WorkloadWorker, wanted, Path.cwd())
        paths = os.pathsep.join(map(os.path.abspath, sys.path))  # The library may not be installed.
        self.variables = {
            **settings.variables,
            **hardware.insist(settings.variables),
            "PYTHONPATH": paths,
        }
        if hardware.chosen_platform(self.variables) == "gpu":
            self.variables |= cuda_toolkit.variables(self.variables, sys.path)
        self._child: Child | None = None
        self._block = 0
        self._to_repeat: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []

    def arm(self, title: str = "") -> Arm:
        return Arm(title, sys.executable, dict(self.variables))

    def start(self, arm: Arm, number: int, cases: Sequence[Case] = ()) -> Child:
        child = self._pool.start_worker(self._make, arm, number)
        started = child.ask(SECONDS_OF_A_REQUEST, WorkloadRequests.startup_seconds)
        if isinstance(started, Ending):
            child.close()
            error, _, cause = cause_in(started.cause).partition(": ")
            if error in ("KbenchError", "ManifestError", "MeasurementError"):
                raise KbenchError(cause)
            raise KbenchError(f"JAX or the suite did not start: {cause_in(started.cause)}")
        return child

    def renew(self, block: int = 0) -> None:
        """Ends the worker. The next request starts a fresh one, for the block of that number."""
        if self._child:
            self._child.close()
        self._child, self._block = None, block

    def ask(
        self,
        seconds: float | None,
        request: Callable[Concatenate[Any, Arguments], Answer],
        *args: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Answer | Ending:
        """Returns the answer, or why there is none if the worker raised, crashed or hung."""
        if request is WorkloadRequests.load:
            self._to_repeat.clear()
        if self._child is None:
            self._child = self.start(self.arm(), self._block)
            for earlier, its_args in self._to_repeat:
                self._child.ask(seconds, earlier, *its_args)
        answer = self._child.ask(seconds, request, *args, **keywords)
        if not isinstance(answer, Ending):
            if request in LASTING:
                self._to_repeat.append((request, args))
        elif answer.is_a_failure:
            self.renew()
        return answer

    def need(
        self,
        request: Callable[Concatenate[Any, Arguments], Answer],
        *args: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Answer:
        """Returns the answer, without which the command cannot go on."""
        answer = self.ask(SECONDS_OF_A_REQUEST, request, *args, **keywords)
        if isinstance(answer, Ending):
            raise KbenchError(cause_in(answer.cause).removeprefix("KbenchError: "))
        return answer


@contextlib.contextmanager
def opened(
    args: argparse.Namespace, settings: Settings, with_odd_shapes: bool = False
) -> Iterator[Session]:
    """Yields a session that has the machine to itself."""
    with (
        environ.machine_to_ourselves(settings, safeguards.say) as settings,
        contextlib.closing(Pool(preload)) as pool,
    ):
        wanted = Wanted((args.suite or suite.nearest()).resolve(), args.bench, with_odd_shapes)
        session = Session(pool, wanted, settings)
        try:
            yield session
        finally:
            session.renew()
