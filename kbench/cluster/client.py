"""Hands tasks to the workers of a pool, one at a time to each.

Each task is pinned to an idle worker. Left to itself, Dask would queue several on one, and would
hold all of them responsible if that worker died.
"""

import collections
import contextlib
import dataclasses
import itertools
import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from ..errors import KbenchError
from ..measure.runner import GivenUp, Runner, Task, nothing
from ..model.arms import Arm
from ..system.prefixes import CHECKOUT
from ..system.processes import Reply
from . import agent, connection, leases, seats
from .messages import AtTheClient
from .parcels import Environment, Files, Parcel
from .pool import ANSWER_SECONDS, POLL_SECONDS, Member, WorkerPool
from .replay import TaskLog

MOST_LOSSES = 2  # Of one task. The first may be bad luck.


@dataclasses.dataclass
class _Job:
    task: Task
    message: bytes
    parcels: Sequence[Parcel]
    losses: int = 0
    future: Any = None


class Dispatcher:
    """One for each connection. With `is_local`, the workers can read the client's environments."""

    def __init__(self, pool: WorkerPool, is_local: bool, log: TaskLog) -> None:
        self.pool, self.is_local, self.log = pool, is_local, log
        self.messages, self.stages = AtTheClient(), itertools.count()

    def stage(
        self,
        make_workers: Callable[[], agent.Workers],
        paths: Iterable[Path | None],
        left_out: Iterable[Path],
    ) -> "Stage":
        """`paths` are the files and folders that `make_workers` needs, but for `left_out`."""
        files = Files(tuple(filter(None, paths)), left_out=frozenset(left_out))
        return Stage(self, make_workers, files)

    def objection(self, member: Member, parcels: Iterable[Parcel]) -> str:
        """Why that worker cannot lend what these need, if it cannot."""
        offer = member.seat.offer
        for needed in (x for x in parcels if isinstance(x, Environment) and not self.is_local):
            own = {**offer.packages, "Python": offer.python.rpartition(".")[0]}
            wanted = dict(needed.lent) | {"Python": needed.python}
            if other := seats.differences(own, wanted, wanted):
                return f"it has {other}"
        return ""


class Stage:
    """The `Cluster` of one runner."""

    def __init__(
        self, dispatcher: Dispatcher, make_workers: Callable[[], agent.Workers], suite: Files
    ) -> None:
        self._dispatcher, self._pool = dispatcher, dispatcher.pool
        self._make_workers, self._suite = make_workers, suite
        self._number = next(dispatcher.stages)
        self._sent: dict[Parcel, Any] = {}
        self._passed_over: set[str] = set()

    @property
    def size(self) -> int:
        return len(self._pool.members.keys() - self._passed_over)

    def last_seconds(self, task: Task) -> float:
        return self._dispatcher.log.last_seconds.get(task.name, math.inf)

    def _parcels(
        self, task: Task, arms: Sequence[Arm], shared: dict[Path, Environment]
    ) -> Iterator[Parcel]:
        yield self._suite
        for arm in arms:
            if not (prefix := arm.prefix) or (prefix.shared / "conda-meta").exists():
                raise KbenchError("a cluster needs an environment of the type virtualenv or uv")
            if prefix.shared not in shared:
                shared[prefix.shared] = Environment.of(prefix, self._dispatcher.is_local)
            yield shared[prefix.shared]
            if arm.build:
                yield Files((arm.build,), prefix.shared)
            if arm.build and (not task.cases or any(x.reads_its_commit for x in task.cases)):
                wheels = arm.build_variables.get("ASV_BUILD_CACHE_DIR")
                sources = prefix.path / CHECKOUT, *([Path(wheels)] if wheels else [])
                yield Files(sources, prefix.shared)

    def _jobs(self, runner: Runner, tasks: Iterable[Task]) -> Iterator[_Job]:
        hooks: dict[str, Any] = dict.fromkeys(("start", "launch", "prepare"), nothing)
        bare, shared = dataclasses.replace(runner, cluster=None, **hooks), dict[Path, Any]()
        for task in tasks:
            order = agent.Order(self._number, self._make_workers, bare, task)
            message, arms = self._dispatcher.messages.dumps(order)
            yield _Job(task, message, list(dict.fromkeys(self._parcels(task, arms, shared))))

    def _submit(self, member: Member, function: Any, *args: Any, **options: Any) -> Any:
        key = f"kbench-{function.__name__}-{uuid.uuid4().hex}"
        with self._pool.asking():
            return self._pool.client.submit(
                function, *args, key=key, workers=[member.address], **options
            )

    def _send(self, job: _Job, member: Member) -> None:
        """A parcel leaves the client once. Dask copies it from worker to worker."""
        new = [parcel for parcel in job.parcels if parcel not in member.has]
        for parcel in (parcel for parcel in new if parcel not in self._sent):
            self._sent[parcel] = self._submit(
                member, bytes, parcel.pack(), allow_other_workers=True
            )
        member.has.update(new)
        packed = [self._sent[parcel] for parcel in new]
        job.future = self._submit(member, leases.run, member.name, new, packed, job.message)
        job.future.add_done_callback(lambda _: self._pool.news.set())

    def _reply(self, job: _Job, member: Member) -> Reply | None:
        """None while it runs."""
        if job.future.status == "finished":
            with contextlib.suppress(TimeoutError), self._pool.asking():
                return job.future.result(ANSWER_SECONDS)
        if job.future.status in ("error", "cancelled"):
            return Reply(agent.LOST, "Dask gave it up")
        return None if member in self._pool.members.values() else Reply(agent.LOST, "it died")

    def _begin(
        self, jobs: Iterator[_Job], again: collections.deque[_Job], running: dict[Member, _Job]
    ) -> None:
        for member in self._pool.ready():
            if member in running or member.address in self._passed_over:
                continue
            if not (job := again.popleft() if again else next(jobs, None)):
                return
            for other in self._pool.members.values():
                if objection := self._dispatcher.objection(other, job.parcels):
                    self._passed_over.add(other.address)
                    self._pool.name(other.address, objection)
            if member.address in self._passed_over:
                again.appendleft(job)
            else:
                self._send(job, member)
                running[member] = job

    def _outcome(self, job: _Job, member: Member, reply: Reply) -> list[Any] | None:
        """The task's items. None: it has to run again."""
        if reply.ok:
            self._dispatcher.log.add(job.task.name, reply.value.seconds, reply.value.set_up_seconds)
            return self._dispatcher.messages.loads(reply.value.items)
        if reply.status == agent.UNFIT:
            self._pool.exclude(member.address, reply.value)
            return None
        if reply.status != agent.LOST:
            raise RuntimeError(f"on the worker at {member.address}:\n{reply.value}")
        self._pool.dismiss([member])
        job.losses += 1
        then = "it runs again" if job.losses < MOST_LOSSES else "it is given up"
        self._pool.notify(
            f"Lost the worker at {member.address} in {job.task.name} ({reply.value}); {then}"
        )
        cause = f"it lost {job.losses} workers, the last because {reply.value}"
        return None if job.losses < MOST_LOSSES else [GivenUp(cause)]

    def each(self, runner: Runner, tasks: Iterable[Task]) -> Iterator[tuple[Task, Any]]:
        jobs, again = self._jobs(runner, tasks), collections.deque[_Job]()
        running: dict[Member, _Job] = {}
        had_a_worker = monotonic()
        self._dispatcher.log.begin()
        try:
            while True:
                self._pool.news.clear()
                self._pool.refresh()
                done: list[tuple[Task, Any]] = []
                for member, job in list(running.items()):
                    if reply := self._reply(job, member):
                        del running[member]
                        job.future = None
                        if (items := self._outcome(job, member, reply)) is None:
                            again.append(job)
                        done += ((job.task, item) for item in items or ())
                try:
                    self._begin(jobs, again, running)  # No worker waits while results are stored.
                except KbenchError:
                    yield from done
                    raise
                yield from done
                if not (running or again):
                    again.extend(itertools.islice(jobs, 1))
                    if not again:
                        return
                if not self.size:  # One that was just dismissed may get a new seat.
                    self._pool.refresh()
                if self.size:
                    had_a_worker = monotonic()
                elif self._pool.is_hopeless(monotonic() - had_a_worker):
                    raise self._pool.none_is_fit()
                self._pool.news.wait(POLL_SECONDS)
        finally:
            self._dispatcher.log.end()
            self._pool.dismiss(list(running))


@contextlib.contextmanager
def connected(
    address: str,
    local_workers: int,
    machine: Callable[[], Mapping[str, str]],
    patience: float,
    log: TaskLog,
    notify: Callable[[str], None],
) -> Iterator[Dispatcher]:
    """To the scheduler at `address`, or else to a new cluster on this machine."""
    with (
        (
            connection.to_scheduler(address)
            if address
            else connection.to_new_cluster(local_workers)
        ) as client,
        connection.to_ourselves(client, notify),
    ):
        pool = WorkerPool(client, machine, patience, notify, is_complete=not address)
        try:
            yield Dispatcher(pool, not address, log)
        finally:
            pool.dismiss(list(pool.members.values()))
    log.write()
