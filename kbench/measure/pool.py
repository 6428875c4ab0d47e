"""Starts workers, each in its arm's environment: as forks of a server, or as new interpreters."""

import dataclasses
import functools
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic

from ..model.arms import Arm
from ..worker.protocol import Birth, Requests
from .children import SERVER_SECONDS, Pending, Process, Server

# The forks of one server share its address layout, so its bias cancels within a block. One layout
# may still suit one build, so the blocks rotate over several servers.
SERVERS = 4

# Runs in a server, and imports what its forks need, but for the packages that it is given. It
# returns the packages that are then loaded, or None if the server can no longer fork.
Preload = Callable[[Sequence[str]], set[str] | None]
MakeWorker = Callable[[Birth], Requests]


class Pool:
    """With no `preload`, it never forks."""

    def __init__(self, preload: Preload | None) -> None:
        self._preload = preload
        self._servers: dict[tuple[str, int], Server] = {}
        self._spawners: dict[str, Server] = {}
        self._importing: dict[Server, Pending[set[str] | None]] = {}
        self._preloaded: set[str] = set()
        self._assembled: set[Path] = set()
        self.import_seconds = 0.0  # For which it has waited for its servers.
        self._seed = random.randrange(1, 2**31)

    def _assemble(self, arm: Arm) -> None:
        if arm.prefix and arm.prefix.path not in self._assembled:
            arm.prefix.assemble(arm.build)
            self._assembled.add(arm.prefix.path)

    def _variables(self, arm: Arm, number: int) -> dict[str, str]:
        return {"PYTHONHASHSEED": str(self._seed + number)} | arm.own_variables

    def launch(self, arm: Arm, number: int) -> None:
        """Lets the server of that block begin to import, so that several can do so at once."""
        key = arm.runtime, number % SERVERS
        is_running = key in self._servers and not self._servers[key].connection.closed
        if is_running or not self._preload:
            return
        bare = dataclasses.replace(arm.without_project(), commit="")
        self._assemble(bare)
        server = self._servers[key] = Server(bare.own_python, self._variables(bare, number))
        self._importing[server] = server.start_call(self._preload, bare.withheld)

    def _wait_for_imports(self) -> None:
        """Waits for all servers, since none may be at work beside a timing."""
        while self._importing:
            server, importing = self._importing.popitem()
            started = monotonic()
            packages = importing.result(SERVER_SECONDS)
            self.import_seconds += monotonic() - started
            if isinstance(packages, set):
                self._preloaded |= packages
            else:  # The suite has started threads, or crashed. A new interpreter shows which case.
                self._preload = None
                server.close()

    def prepare(self, arms: Sequence[Arm], number: int) -> None:
        """Gets ready for a block.

        Arms of two environments fork from two servers, whose biases do not cancel. Then each block
        gets new servers, so that the bias is random.
        """
        if len({arm.runtime for arm in arms}) > 1:
            self._close_servers()
        for arm in arms:
            self._assemble(arm)
            self.launch(arm, number)
        self._wait_for_imports()

    def start_worker(self, make: MakeWorker, arm: Arm, number: int, fork: bool = True) -> Process:
        """Returns a worker for that block. With `fork` it is one, if that is safe."""
        self._assemble(arm)
        if fork:
            self.launch(arm, number)
        self._wait_for_imports()
        # A build may hold its own version of a package that the servers have imported.
        installed = arm.without_project().withheld if arm.build else ()
        if fork and self._preload and self._preloaded.isdisjoint(installed):
            server = self._servers[arm.runtime, number % SERVERS]
            return server.fork(
                functools.partial(make, Birth(arm, server.folder, number // SERVERS))
            )
        if arm.runtime not in self._spawners:
            self._spawners[arm.runtime] = Server(arm.python, arm.variables)
        server = self._spawners[arm.runtime]
        start = functools.partial(make, Birth(arm, server.folder, None))
        return server.spawn(arm.own_python, self._variables(arm, number), start)

    def _close_servers(self) -> None:
        self._importing.clear()
        while self._servers:
            self._servers.popitem()[1].close()

    def close(self) -> None:
        self._close_servers()
        while self._spawners:
            self._spawners.popitem()[1].close()
