"""The process in which a worker's tasks run, on the cores of its seat and away from Dask's threads.

It lives as long as the client's run, so its fork servers serve many tasks.
"""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, Protocol

from ..errors import KbenchError, MachineTrouble
from ..measure.runner import Runner, Task
from ..system import safeguards
from ..system.processes import Refusal
from .messages import DATA_CACHE, AtTheWorker
from .parcels import Parcel
from .seats import Seat

# The statuses of a task that shows its machine to be unfit, and of one that another may manage.
UNFIT, LOST = "unfit", "lost"


class Workers(Protocol):
    import_seconds: float

    def serving(self, runner: Runner) -> Runner: ...

    def close(self) -> None: ...


class Order(NamedTuple):
    stage: int  # The tasks of one stage share their workers.
    make_workers: Callable[[], Workers]
    runner: Runner
    task: Task


class Answer(NamedTuple):
    items: bytes
    seconds: float
    set_up_seconds: float  # Of those, what only a worker's first task needs.


class _Agent:
    def __init__(self, seat: Seat) -> None:
        os.sched_setaffinity(0, seat.cores)
        self._seat, self._folder = seat, Path(tempfile.gettempdir())
        os.environ.setdefault(DATA_CACHE, str(self._folder / "data"))
        self._messages = AtTheWorker(self._folder, dict(os.environ), seat.variables)
        self._stage: tuple[int, Workers] | None = None

    def _workers(self, order: Order) -> Workers:
        if self._stage and self._stage[0] != order.stage:
            self._stage[1].close()
            self._stage = None
        self._stage = self._stage or (order.stage, order.make_workers())
        return self._stage[1]

    def answer(self, parcels: Sequence[tuple[Parcel, bytes]], message: bytes) -> Answer:
        started = monotonic()
        safeguards.require_disk_space(self._folder)
        for parcel, packed in parcels:
            parcel.unpack(packed, self._folder)
        workers = self._workers(order := self._messages.loads(message))
        set_up = monotonic() - started - workers.import_seconds
        runner = dataclasses.replace(
            workers.serving(order.runner),
            share_of_host=self._seat.share_of_host,
            whole_processes=order.runner.whole_processes or self._seat.offer.is_exclusive,
        )
        items = self._messages.dumps(list(order.task.run(runner)))
        safeguards.require_disk_space(self._folder)  # Or a failure may be no commit's fault.
        return Answer(items, monotonic() - started, set_up + workers.import_seconds)


_agents: list[_Agent] = []


def answer(seat: Seat, *request: Any) -> Answer:
    _agents[:] = _agents or [_Agent(seat)]
    try:
        return _agents[0].answer(*request)
    except KbenchError as error:
        raise Refusal(UNFIT if isinstance(error, MachineTrouble) else LOST, str(error)) from None
    except OSError as error:
        if not safeguards.is_a_full_disk(error):
            raise
        raise Refusal(UNFIT, "its disk is full") from None
