"""The client's record of the Dask workers: which have a seat, and why the others have none."""

import contextlib
import dataclasses
import itertools
import platform
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..errors import KbenchError
from ..project.log import notify
from ..project.project import Project
from ..project.settings import WAIT
from ..system import hardware
from ..system.digests import kbench_digest
from . import connection, leases, seats
from .parcels import Parcel
from .seats import Kind, Offer, Seat

POLL_SECONDS = 1.0
# Workers that start together join within this time of each other.
SETTLING_SECONDS = 2.0
ANSWER_SECONDS = 30
# A worker past Dask's limit of memory begins no task, and only a short pause ends by itself.
LONGEST_PAUSE_SECONDS = 10
PAUSED = "Dask has paused it for its use of memory; start it with --memory-limit 0"


@dataclasses.dataclass(eq=False)
class Member:
    address: str
    seat: Seat
    name: str  # Of its lease.
    lease: Any  # The future of its `leases.Lease`.
    has: set[Parcel] = dataclasses.field(default_factory=set)


class WorkerPool:
    """The workers of one connection.

    `patience` is how many seconds it waits for one. With `is_complete`, all have joined already.
    """

    def __init__(self, client: Any, project: Project, patience: float, is_complete: bool) -> None:
        self.client, self.patience = client, patience
        self._settings, self._rules = project.settings, project.rules
        self.news = threading.Event()  # Set when a future is done.
        self.members: dict[str, Member] = {}
        self.offers: dict[str, Offer] = {}
        self._unfit: dict[str, str] = {}
        self._reasons: dict[str, str] = {}  # The last that was given for each worker.
        self._has_lost_one = False
        self._paused_since: dict[str, float] = {}
        self._demand: Any = None
        self.kind: Kind = self._first_kind(0 if is_complete else SETTLING_SECONDS)
        self.refresh()

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Turns the loss of the scheduler, during a call to Dask, into an error for the user."""
        try:
            yield
        except Exception as error:
            if self.client.status == "running" and not isinstance(error, OSError):
                raise
            raise KbenchError("lost the scheduler; what was stored so far is kept") from None

    def name(self, address: str, reason: str) -> None:
        """Tells the user why a worker gets no task, unless that has been said."""
        if self._reasons.get(address) != reason:
            self._reasons[address] = reason
            notify(f"The worker at {address} gets no task: {reason}")

    def none_is_fit(self) -> KbenchError:
        if not self._reasons:
            return KbenchError(
                f"the cluster had no worker for {self.patience:g} s; "
                f"start one, or raise {WAIT} to wait for a queue"
            )
        address, reason = next(iter(self._reasons.items()))
        return KbenchError(f"no worker can take a task; of the one at {address}: {reason}")

    def _objection(self, address: str, offer: Offer | Exception) -> str:
        if isinstance(offer, Exception):
            return str(offer) if isinstance(offer, KbenchError) else f"it raised {offer!r}"
        if not connection.is_safe(address):
            return "it does not use Dask's TLS"
        if offer.kbench != kbench_digest():
            return "it has another version of kbench"
        if offer.machine["arch"] != platform.machine():
            return f"it is {offer.machine['arch']}, and commits are built on {platform.machine()}"
        theirs = self._rules.shown(offer.settings)
        ours = self._rules.shown(seats.own_settings(self._settings.variables, self._rules))
        other = seats.differences(theirs, ours, theirs)
        return other and f"it has the setting {other}"

    def _statuses(self) -> dict[str, str]:
        """Returns Dask's word for the state of each worker."""
        with self.asking():
            if self.client.status != "running":  # A question would wait for it to reconnect.
                raise ConnectionError
            about = self.client.sync(
                self.client.scheduler.identity, n_workers=-1, callback_timeout=ANSWER_SECONDS
            )
            # An adaptive cluster starts a worker only for a task that waits.
            if about["workers"]:
                self._demand = None
            elif self._demand is None:
                self._demand = self.client.submit(int, pure=False)
        return {address: worker["status"] for address, worker in about["workers"].items()}

    def _exclude_paused(self, statuses: Mapping[str, str]) -> None:
        now, paused = time.monotonic(), (x for x in self.offers if statuses[x] == "paused")
        self._paused_since = {address: self._paused_since.get(address, now) for address in paused}
        for address, since in self._paused_since.items():
            if now > since + LONGEST_PAUSE_SECONDS:
                self.exclude(address, PAUSED)

    def _look(self) -> None:
        """Forgets the workers that have gone, and asks new ones what they have."""
        statuses = self._statuses()
        present = set(statuses)
        self._has_lost_one |= bool(self.offers.keys() - present)
        for known in (self.members, self.offers, self._unfit, self._reasons):
            for address in known.keys() - present:
                del known[address]
        self._exclude_paused(statuses)
        new = sorted(present - self.offers.keys() - self._unfit.keys())
        if not new:
            return
        choices = {
            name: self._settings.get(name) for name in filter(self._settings.get, hardware.CHOOSING)
        }
        with self.asking():
            answers = self.client.run(
                leases.offer, choices, self._rules, workers=new, on_error="return"
            )
        for address, offer in sorted(answers.items()):
            if isinstance(offer, OSError) and not offer.filename:  # It died meanwhile.
                continue
            if objection := self._objection(address, offer):
                self.exclude(address, objection)
            else:
                self.offers[address] = offer

    def _first_kind(self, settling: float) -> Kind:
        """Waits until no worker has joined for `settling` seconds. Returns the commonest kind."""
        began, seen, changed = time.monotonic(), set[str](), 0.0
        for attempt in itertools.count():
            self._look()
            present = self.offers.keys() | self._unfit
            if present != seen:
                seen, changed = present, time.monotonic()
            if seen and time.monotonic() >= changed + settling:
                break
            if not seen and time.monotonic() > began + self.patience:
                break
            if not (seen or attempt):
                notify(f"Waiting up to {self.patience:g} s for a worker")
            time.sleep(POLL_SECONDS / 4)
        if not self.offers:
            raise self.none_is_fit()
        return seats.commonest_kind(list(self.offers.values()))

    def refresh(self) -> None:
        """Gives a seat and a lease to each fit worker that has none."""
        self._look()
        for address in sorted(self.offers.keys() - self.members.keys()):
            occupied = [member.seat for member in self.members.values()]
            seat = seats.seat(self.offers[address], self.kind, occupied)
            if isinstance(seat, str):
                self.name(address, seat)
                continue
            key = f"kbench-lease-{uuid.uuid4().hex}"
            with self.asking():
                lease = self.client.submit(
                    leases.Lease, key, seat, key=f"{key}-actor", workers=[address], actor=True
                )
            self.members[address] = Member(address, seat, key, lease)
            lease.add_done_callback(lambda _: self.news.set())
            self._reasons.pop(address, None)

    def ready(self) -> Iterator[Member]:
        """Yields the members whose leases have begun."""
        for member in list(self.members.values()):
            if member.lease.status == "finished":
                yield member
            elif member.lease.status == "error":
                self.exclude(member.address, f"Dask reports {member.lease.exception()!r}")

    def is_hopeless(self, seconds: float) -> bool:
        """Returns whether to stop waiting for a fit worker. Only one that left may come back."""
        return seconds > self.patience or not self._has_lost_one

    def exclude(self, address: str, reason: str) -> None:
        self.dismiss([member for member in self.members.values() if member.address == address])
        self.offers.pop(address, None)
        self._unfit[address] = reason
        self.name(address, reason)

    def dismiss(self, members: Sequence[Member]) -> None:
        """Ends all that runs on them. Those that are still there get new seats."""
        present = [member for member in members if self.members.get(member.address) is member]
        if present and self.client.status == "running":
            with contextlib.suppress(Exception):  # A lease ends without this too, only later.
                self.client.run(
                    leases.end,
                    [member.name for member in present],
                    workers=[member.address for member in present],
                    on_error="ignore",
                    callback_timeout=connection.CONNECT_SECONDS,
                )
        for member in present:
            del self.members[member.address]
