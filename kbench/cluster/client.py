"""Hands tasks to the workers of a pool, one at a time to each.

Each task is pinned to an idle worker. Left to itself, Dask would queue several on one, and would
hold all of them responsible if that worker died.
"""

import collections
import contextlib
import dataclasses
import itertools
import math
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from ..errors import KbenchError
from ..measure.host import Conditions
from ..measure.runner import Begun, GivenUp, Item, Runner, Task
from ..measure.suite import Suite
from ..model.arms import Arm
from ..model.endings import Ending
from ..project.log import notify
from ..project.project import Project
from ..project.settings import SCHEDULER
from ..system import ignored
from ..system.labels import tuning_folder
from ..system.prefixes import CHECKOUT
from . import agent, connection, leases, seats
from .messages import AtTheClient
from .parcels import Environment, Files, Parcel
from .pool import ANSWER_SECONDS, POLL_SECONDS, Member, WorkerPool
from .replay import TaskLog

MOST_NAMED = 5
MOST_LOSSES = 2  # Of one task. The first may be bad luck.


@dataclasses.dataclass
class _Job:
    task: Task[Any]
    message: bytes
    parcels: Sequence[Parcel]
    losses: int = 0
    future: Any = None


class Dispatcher:
    """What one connection's stages share.

    With `is_local`, the workers can read the client's environments.
    """

    def __init__(self, project: Project, pool: WorkerPool, is_local: bool, log: TaskLog) -> None:
        self._project, self.pool, self.is_local, self.log = project, pool, is_local, log
        self.messages = AtTheClient(project.settings, project.rules)
        self.stages = itertools.count()
        self._has_named_what_stays = False

    def runner(self, suite: Suite, conditions: Conditions) -> "Stage":
        if not self.is_local:
            suite = suite.without_ignored_files()
            self._name_what_stays(suite.left_behind)
        tables = tuning_folder(self._project.name, self._project.settings.variables)
        paths = tuple(filter(None, [*suite.layout.files(), tables]))
        return Stage(self, suite, conditions, Files(paths, left_out=frozenset(suite.left_behind)))

    def _name_what_stays(self, left_behind: Sequence[Path]) -> None:
        names = [os.path.relpath(path) for path in left_behind if path.name != "__pycache__"]
        if names and not self._has_named_what_stays:
            listed = ", ".join(names[:MOST_NAMED]) + (" and more" if names[MOST_NAMED:] else "")
            notify(f"Workers do not get what git ignores: {listed}; to send one, {ignored.REMEDY}")
            self._has_named_what_stays = True

    def objection(self, member: Member, parcels: Iterable[Parcel]) -> str:
        """Returns why that worker cannot lend what these need, if it cannot."""
        if self.is_local:
            return ""
        offer = member.seat.offer
        offered = {**offer.packages, "Python": offer.python.rpartition(".")[0]}
        for parcel in parcels:
            if isinstance(parcel, Environment):
                wanted = dict(parcel.lent) | {"Python": parcel.python}
                if mismatch := seats.differences(offered, wanted, wanted):
                    return f"it has {mismatch}"
        return ""


class Stage(Runner):
    """Runs tasks on the cluster. They share the suite's files, and each worker's fork servers."""

    def __init__(
        self, dispatcher: Dispatcher, suite: Suite, conditions: Conditions, files: Files
    ) -> None:
        self._dispatcher, self._pool = dispatcher, dispatcher.pool
        self._suite, self.conditions, self._files = suite, conditions, files
        self._number = next(dispatcher.stages)
        self._packed: dict[Parcel, bytes] = {}
        self._passed_over: set[str] = set()

    @property
    def workers(self) -> int:
        return len(self._pool.members.keys() - self._passed_over)

    @property
    def measures_here(self) -> bool:
        return any(offer.host == seats.this_host() for offer in self._pool.offers.values())

    def in_order(self, tasks: Sequence[Task[Item]]) -> Sequence[Task[Item]]:
        """Returns the longest first, since a long task that came last would leave workers idle."""

        def length(task: Task[Item]) -> tuple[float, float]:
            last_seconds = self._dispatcher.log.last_seconds.get(task.name, math.inf)
            return last_seconds, task.work

        return sorted(tasks, key=length, reverse=True)

    def _parcels(
        self, task: Task[Any], arms: Sequence[Arm], shared: dict[Path, Environment]
    ) -> Iterator[Parcel]:
        needs_the_checkout = not task.cases or any(case.reads_its_commit for case in task.cases)
        yield self._files
        for arm in arms:
            prefix = arm.prefix
            if not prefix or (prefix.shared / "conda-meta").exists():
                raise KbenchError("a cluster needs an environment of the type virtualenv or uv")
            if prefix.shared not in shared:
                shared[prefix.shared] = Environment.of(prefix, self._dispatcher.is_local)
            yield shared[prefix.shared]
            if arm.build:
                yield Files((arm.build,), prefix.shared)
            if arm.build and needs_the_checkout:
                wheels = arm.build_variables.get("ASV_BUILD_CACHE_DIR")
                sources = prefix.path / CHECKOUT, *([Path(wheels)] if wheels else [])
                yield Files(sources, prefix.shared)

    def _jobs(self, tasks: Iterable[Task[Any]]) -> Iterator[_Job]:
        shared: dict[Path, Environment] = {}
        for task in tasks:
            order = agent.Assignment(self._number, self._suite, self.conditions, task)
            message, arms = self._dispatcher.messages.dumps(order)
            yield _Job(task, message, list(dict.fromkeys(self._parcels(task, arms, shared))))

    def _send(self, job: _Job, member: Member) -> None:
        """Starts a job, with the parcels that its worker lacks.

        They go with the task. Dask would copy them between workers, and wait for ever on two that
        cannot reach each other.
        """
        new = [parcel for parcel in job.parcels if parcel not in member.has]
        self._packed |= {parcel: parcel.pack() for parcel in new if parcel not in self._packed}
        member.has.update(new)
        arguments = member.name, new, [self._packed[parcel] for parcel in new], job.message
        with self._pool.asking():
            job.future = self._pool.client.submit(
                leases.run, *arguments, key=f"kbench-{uuid.uuid4().hex}", workers=[member.address]
            )
        job.future.add_done_callback(lambda _: self._pool.news.set())

    def _reply(self, job: _Job, member: Member) -> agent.Report | Ending | None:
        """Returns how a job has ended, or None while it runs."""
        if job.future.status == "finished":
            with contextlib.suppress(TimeoutError), self._pool.asking():
                reply: agent.Report | Ending = job.future.result(ANSWER_SECONDS)
                return reply
        if job.future.status in ("error", "cancelled"):
            return Ending(agent.LOST, "Dask gave it up")
        return None if member in self._pool.members.values() else Ending(agent.LOST, "it died")

    def _begin(
        self, jobs: Iterator[_Job], again: collections.deque[_Job], running: dict[Member, _Job]
    ) -> None:
        """Gives each idle worker a job, beginning with those that have to run `again`."""
        for member in self._pool.ready():
            if member in running or member.address in self._passed_over:
                continue
            job = again.popleft() if again else next(jobs, None)
            if not job:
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

    def _outcome(self, job: _Job, member: Member, reply: agent.Report | Ending) -> list[Any] | None:
        """Returns the task's items, or None if it has to run again."""
        if isinstance(reply, agent.Report):
            self._dispatcher.log.add(job.task.name, reply.seconds, reply.set_up_seconds)
            return list(self._dispatcher.messages.loads(reply.items))
        if reply.status == agent.UNFIT:
            self._pool.exclude(member.address, reply.cause)
            return None
        if reply.status != agent.LOST:
            raise RuntimeError(f"on the worker at {member.address}:\n{reply.cause}")
        self._pool.dismiss([member])
        job.losses += 1
        then = "it runs again" if job.losses < MOST_LOSSES else "it is given up"
        notify(f"Lost the worker at {member.address} in {job.task.name} ({reply.cause}); {then}")
        cause = f"it lost {job.losses} workers, the last because {reply.cause}"
        return None if job.losses < MOST_LOSSES else [GivenUp(cause)]

    def _collect(
        self, running: dict[Member, _Job], again: collections.deque[_Job]
    ) -> list[tuple[Task[Any], Any]]:
        """Returns the items of the jobs that have ended. One that was lost goes into `again`."""
        done: list[tuple[Task[Any], Any]] = []
        for member, job in list(running.items()):
            reply = self._reply(job, member)
            if reply is None:
                continue
            del running[member]
            job.future = None
            items = self._outcome(job, member, reply)
            if items is None:
                again.append(job)
            else:
                done += [(job.task, item) for item in items]
        return done

    def follow(self, tasks: Iterable[Task[Any]]) -> Iterator[tuple[Task[Any], Any]]:
        jobs, again = self._jobs(tasks), collections.deque[_Job]()
        running: dict[Member, _Job] = {}
        begun: set[Task[Any]] = set()
        had_a_worker = monotonic()
        self._dispatcher.log.begin()
        try:
            while True:
                self._pool.news.clear()
                self._pool.refresh()
                done = self._collect(running, again)
                try:
                    self._begin(jobs, again, running)  # No worker waits while results are stored.
                except KbenchError:
                    yield from done
                    raise
                yield from done
                for job in running.values():
                    if job.task not in begun:
                        begun.add(job.task)
                        yield job.task, Begun()
                if not (running or again):
                    again.extend(itertools.islice(jobs, 1))
                    if not again:
                        return
                if not self.workers:  # One that was just dismissed may get a new seat.
                    self._pool.refresh()
                if self.workers:
                    had_a_worker = monotonic()
                elif self._pool.is_hopeless(monotonic() - had_a_worker):
                    raise self._pool.none_is_fit()
                self._pool.news.wait(POLL_SECONDS)
        finally:
            self._dispatcher.log.end()
            self._pool.dismiss(list(running))


@contextlib.contextmanager
def connected(
    project: Project, local_workers: int, patience: float, log: TaskLog
) -> Iterator[Dispatcher]:
    """Connects to a new cluster of that many workers on this machine, or else to the scheduler."""
    if local_workers:
        connecting = connection.to_new_cluster(local_workers, project.settings)
    else:
        connecting = connection.to_scheduler(project.settings.get(SCHEDULER))
    with connecting as client, connection.to_ourselves(client, notify):
        pool = WorkerPool(client, project, patience, is_complete=bool(local_workers))
        try:
            yield Dispatcher(project, pool, bool(local_workers), log)
        finally:
            pool.dismiss(list(pool.members.values()))
    log.write()
