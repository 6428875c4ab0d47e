"""Drives the workers of `kbench peers`, `check` and `tune`, on the installed library."""

import argparse
import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import KbenchError
from ..harness import suite
from ..measure.pool import Pool
from ..model.arms import Arm
from ..model.cases import cause_in
from ..system import hardware, locks, safeguards
from ..system.processes import Child, Reply, packages_for_forks
from .worker.workloads import WorkloadWorker

SECONDS_OF_A_REQUEST = 300


def _preload(withheld: Sequence[str]) -> set[str] | None:
    """To unpickle this, the server has imported JAX and the worker."""
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch")
    return packages_for_forks()


class Session:
    """Asks one worker at a time.

    A contender that fails costs the worker, since a device may not recover from it. The next one
    is given the workload and the contenders that had been admitted.
    """

    def __init__(self, pool: Pool, args: argparse.Namespace) -> None:
        chosen = argparse.Namespace(
            bench=args.bench, suite=(args.suite or suite.nearest()).resolve()
        )
        self._pool, self._make = (
            pool,
            functools.partial(WorkloadWorker, args=chosen, folder=Path.cwd()),
        )
        paths = os.pathsep.join(map(os.path.abspath, sys.path))  # The library may not be installed.
        self.variables = os.environ | hardware.insist() | {"PYTHONPATH": paths}
        self._child: Child | None = None
        self._block = 0
        self._done: list[tuple[Any, ...]] = []

    def arm(self, title: str = "") -> Arm:
        return Arm(title, sys.executable, dict(self.variables))

    def start(self, arm: Arm, number: int, cases: Any = ()) -> Child:
        child = self._pool.start_worker(self._make, arm, number)
        if not (reply := child.ask(SECONDS_OF_A_REQUEST, "startup")).ok:
            child.close()
            error, _, cause = cause_in(reply.value).partition(": ")
            if error in ("KbenchError", "ManifestError", "MeasurementError"):
                raise KbenchError(cause)
            raise KbenchError(f"JAX or the suite did not start: {cause_in(reply.value)}")
        return child

    def renew(self, block: int = 0) -> None:
        """Ends the worker. The next request starts a fresh one, for the block of that number."""
        if self._child:
            self._child.close()
        self._child, self._block = None, block

    def ask(self, seconds: float | None, *request: Any) -> Reply:
        """The reply says why, if the worker raised, crashed or hung."""
        if request[0] == "load":
            self._done.clear()
        if self._child is None:
            self._child = self.start(self.arm(), self._block)
            for earlier in self._done:
                self._child.ask(seconds, *earlier)
        if (reply := self._child.ask(seconds, *request)).status == "failed":
            self.renew()
        elif reply.ok and request[0].startswith(("load", "admit")):
            self._done.append(request)
        return reply

    def need(self, *request: Any) -> Any:
        if not (reply := self.ask(SECONDS_OF_A_REQUEST, *request)).ok:
            raise KbenchError(cause_in(reply.value).removeprefix("KbenchError: "))
        return reply.value


@contextlib.contextmanager
def opened(args: argparse.Namespace) -> Iterator[Session]:
    """With the machine to itself."""
    with locks.machine_to_ourselves(safeguards.say), contextlib.closing(Pool(_preload)) as pool:
        session = Session(pool, args)
        try:
            yield session
        finally:
            session.renew()
