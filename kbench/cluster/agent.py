"""The process in which a worker's tasks run, on the cores of its seat and away from Dask's threads.

It lives as long as the client's run, so its fork servers serve many tasks.
"""

import dataclasses
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from ..errors import KbenchError, MachineTrouble
from ..measure.host import Conditions, Host
from ..measure.runner import Task
from ..measure.suite import Suite
from ..measure.workers import SuiteWorkers
from ..model.endings import Refusal
from ..project.settings import DATA_CACHE
from ..system import safeguards
from ..system.labels import HAS_NEIGHBOURS
from .messages import AtTheWorker
from .parcels import Parcel
from .seats import Seat

# The statuses of a task that shows its machine to be unfit, and of one that another may manage.
UNFIT, LOST = "unfit", "lost"


class Assignment(NamedTuple):
    stage: int  # The tasks of one stage share their workers.
    suite: Suite
    conditions: Conditions
    task: Task[Any]


class Report(NamedTuple):
    items: bytes
    seconds: float
    set_up_seconds: float  # Of those, what only a worker's first task needs.


class _Agent:
    def __init__(self, seat: Seat) -> None:
        os.sched_setaffinity(0, seat.cores)
        self._seat, self._folder = seat, Path(tempfile.gettempdir())
        os.environ.setdefault(DATA_CACHE, str(self._folder / "data"))
        company = {HAS_NEIGHBOURS: "1"} if seat.share_of_host < 1 else {}
        self._messages = AtTheWorker(self._folder, dict(os.environ), seat.variables | company)
        self._stage: tuple[int, SuiteWorkers] | None = None

    def _workers(self, assignment: Assignment) -> SuiteWorkers:
        if self._stage and self._stage[0] != assignment.stage:
            self._stage[1].close()
            self._stage = None
        self._stage = self._stage or (assignment.stage, SuiteWorkers(assignment.suite))
        return self._stage[1]

    def answer(self, parcels: Sequence[tuple[Parcel, bytes]], message: bytes) -> Report:
        started = monotonic()
        safeguards.require_disk_space(self._folder)
        for parcel, packed in parcels:
            parcel.unpack(packed, self._folder)
        assignment: Assignment = self._messages.loads(message)
        workers = self._workers(assignment)
        set_up = monotonic() - started - workers.pool.import_seconds
        conditions = dataclasses.replace(
            assignment.conditions,
            share_of_host=self._seat.share_of_host,
            share_of_cgroup=self._seat.share_of_cgroup,
            whole_processes=assignment.conditions.whole_processes or self._seat.offer.is_exclusive,
        )
        items = self._messages.dumps(list(assignment.task.run(Host(workers, conditions))))
        safeguards.require_disk_space(self._folder)  # Or a failure may be no commit's fault.
        return Report(items, monotonic() - started, set_up + workers.pool.import_seconds)


_agents: list[_Agent] = []


def answer(seat: Seat, parcels: Sequence[tuple[Parcel, bytes]], message: bytes) -> Report:
    if not _agents:
        _agents.append(_Agent(seat))
    try:
        return _agents[0].answer(parcels, message)
    except KbenchError as error:
        raise Refusal(UNFIT if isinstance(error, MachineTrouble) else LOST, str(error)) from None
    except OSError as error:
        if not safeguards.is_a_full_disk(error):
            raise
        raise Refusal(UNFIT, "its disk is full") from None
