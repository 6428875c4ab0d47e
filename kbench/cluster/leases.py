"""What runs in a Dask worker's own process."""

import asyncio
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence

from ..errors import KbenchError
from ..measure.children import Server
from ..model.endings import Ending
from ..project.settings import Settings
from ..system import locks, sweeper
from ..system.labels import LabelRules
from ..system.processes import kill
from . import agent, seats
from .parcels import Parcel
from .seats import Offer, Seat


def _environ() -> dict[str, str]:
    """Returns its variables, without what Dask's nanny sets, such as OMP_NUM_THREADS=1."""
    import dask.config

    tables = (
        dask.config.get(f"distributed.nanny.{key}") for key in ("environ", "pre-spawn-environ")
    )
    usual = {name: str(value) for table in tables for name, value in table.items()}
    return {
        name: value
        for name, value in os.environ.items()
        if usual.get(name) != value and name != "PYTHONHASHSEED" and not name.startswith("DASK_")
    }


def offer(choices: Mapping[str, str], rules: LabelRules) -> Offer:
    """`choices` are the client's variables that choose the device."""
    return seats.offer(_environ() | dict(choices), rules)


class _Tenant:
    """One run's agent, which starts with the first task. `end` may come from any thread."""

    def __init__(self, seat: Seat, folder: str) -> None:
        self._seat, self._folder = seat, folder
        self._stack, self._busy = contextlib.ExitStack(), threading.Lock()
        self._server: Server | None = None
        self._has_ended = False

    def _start(self) -> Server:
        lock = self._stack.enter_context(locks.host_of_a_worker(Settings(_environ()).lock))
        folder = self._stack.enter_context(sweeper.leaving_nothing(lock, self._folder))
        server = Server(sys.executable, _environ() | {"TMPDIR": folder, sweeper.MARK: folder})
        return self._stack.enter_context(contextlib.closing(server))

    def ask(self, parcels: Sequence[tuple[Parcel, bytes]], message: bytes) -> agent.Report | Ending:
        with self._busy:
            try:
                self._server = self._server or self._start()
            except (KbenchError, OSError) as error:
                return Ending(agent.UNFIT, str(error))
            if not self._has_ended:
                reply = self._server.call(None, agent.answer, self._seat, parcels, message)
            if self._has_ended or self._server.connection.closed:
                return Ending(agent.LOST, "its measuring process was killed")
            return reply

    def end(self) -> None:
        self._has_ended = True
        if self._server and not self._server.connection.closed:
            kill(self._server.pid)
        with self._busy:
            self._stack.close()


_tenants: dict[str, _Tenant] = {}


def _end(lease: str) -> None:
    if tenant := _tenants.pop(lease, None):
        tenant.end()


async def end(leases: Sequence[str]) -> None:
    for lease in _tenants.keys() & leases:
        await asyncio.to_thread(_end, lease)


class Lease:
    """A Dask actor. The scheduler drops it when the client has gone, even by SIGKILL.

    That ends the agent, and the task in it, which Dask itself cannot interrupt.
    """

    def __init__(self, name: str, seat: Seat) -> None:
        from distributed import get_worker

        _tenants[name] = _Tenant(seat, get_worker().local_directory)
        weakref.finalize(self, threading.Thread(target=_end, args=[name], daemon=True).start)


def run(
    lease: str, parcels: Sequence[Parcel], packed: Sequence[bytes], message: bytes
) -> agent.Report | Ending:
    if not (tenant := _tenants.get(lease)):
        return Ending(agent.LOST, "its lease has ended")
    return tenant.ask(list(zip(parcels, packed, strict=True)), message)
