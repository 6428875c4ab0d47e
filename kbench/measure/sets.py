"""A set: one fresh process for each side, all alive and taking turns. It is one replicate."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import os
import random
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import turn_values
from .builds import Side
from .cases import Case, families
from .processes import Child, Reply
from .turns import Heat, take_turns

SAMPLE_SECONDS, LONGEST_BATCH_SECONDS = 0.0005, 0.012
# A shorter call is made once more before each turn, as the others have had the caches.
WARMED_SECONDS = 0.003
# For a benchmark with no `repeat` of its own. The seconds are each side's.
USUAL_REPEAT = (2, 256, 0.15)
# For the first sets of a run of many cases. Less would be paid for in later sets.
FEWEST_SECONDS = 0.1
# Turns end early once a process's value has this standard error.
SMALL_ERROR = 0.01
# A later set is for a case in doubt, and more turns help it more than more processes would.
FIRST_SETS, LATER_SETS_LONGER = 2, 2
# Longer again while the turns scatter, as those of a call on several cores do.
FAIR_ERROR, NOISY_SETS_LONGER = 0.025, 3
MOST_ALIVE, MOST_ON_A_DEVICE = 12, 4
SHARE_OF_FREE_MEMORY = 0.5
ASSUMED_PEAK_BYTES = 2 << 30

Job = tuple[Case, Side]


class Host(NamedTuple):
    """A process. It takes its side's part in the cases that compare just these `peers`."""

    side: Side
    peers: frozenset[Side]
    peak: Case | None  # It takes part in this case alone.

    @property
    def circle(self) -> tuple[frozenset[Side], Case | None]:
        """The same for the processes that are compared."""
        return self.peers, self.peak


@dataclasses.dataclass
class Bench:
    """Where sets are taken. `start(side, number)` gives a worker for the set of that number."""

    start: Callable[[Side, int], Child]
    whole_processes: bool = False  # Only one may be alive at a time.
    quick: bool = False
    # An accelerator takes seconds to start, so there one process serves many families.
    is_slow_to_start: bool = False
    allowance: float = math.inf  # A timed case's seconds for each build.

    @classmethod
    def on(cls, platform: str, start: Callable[[Side, int], Child], quick: bool = False) -> "Bench":
        return cls(start, admits_one_process(platform), quick, platform != "cpu")

    def batches(self, cases: Iterable[Case]) -> list[list[Case]]:
        """The cases that are measured together."""
        batch, others = list[Case](), list[Case]()
        for case in cases:
            (batch if self.is_slow_to_start and case.can_join_a_batch else others).append(case)
        return [*filter(None, [batch]), *families(others)]

    def hosts(self, jobs: Sequence[Job]) -> dict[Job, Host]:
        """Processes that are compared run the same cases: what one has run can move its times by
        a tenth. An accelerator is too slow to start for that."""
        peers: dict[Case, set[Side]] = collections.defaultdict(set)
        for case, side in () if self.is_slow_to_start else jobs:
            peers[case].add(side)
        return {
            (case, side): Host(side, frozenset(peers[case]), case if case.is_a_peak else None)
            for case, side in jobs
        }


def admits_one_process(platform: str) -> bool:
    return platform == "tpu" or os.environ.get("KBENCH_WHOLE_PROCESSES") == "1"


def _free_bytes() -> float:
    with contextlib.suppress(OSError):
        return 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2


def processes_that_fit(peak_bytes: float | None) -> int:
    """Two can always be compared."""
    fitting = SHARE_OF_FREE_MEMORY * _free_bytes() // (peak_bytes or ASSUMED_PEAK_BYTES)
    return int(max(2, min(MOST_ALIVE, fitting)))


def _has_enough_turns(usual_seconds: float, heat: Heat[Job]) -> bool:
    rows, is_late = heat.rows, heat.seconds > usual_seconds
    if len(rows) < turn_values.TURNS_FOR_AN_ERROR or (len(rows) % 4 and not is_late):
        return False
    limit = FAIR_ERROR if is_late else SMALL_ERROR
    return all(value.error < limit for value in turn_values.of_turns(rows).values())


class Set:
    """Takes `jobs`. Those of a host share its process, in the order in which they are given."""

    def __init__(self, bench: Bench, jobs: Sequence[Job], number: int) -> None:
        self._bench, self._jobs, self._number = bench, jobs, number
        self.hosts = bench.hosts(jobs)
        self._children: dict[Host, Child] = {}
        self._opened: dict[Job, dict[str, Any]] = {}
        self._warms: dict[Job, bool] = {}
        self._rounds: dict[Case, int] = collections.defaultdict(lambda: random.randrange(1024))
        self.values: dict[Job, Any] = {}
        # Of the values' logarithms, from the scatter of their own turns.
        self.errors: dict[Job, float] = {}
        self.endings: dict[Job, Reply] = {}
        self.output: dict[Job, str] = {}
        self.calls: dict[Job, int] = {}
        self.peak_bytes: float | None = None
        self.startup_seconds = 0.0

    def take(self, order: Sequence[Side], peak_bytes: float | None) -> None:
        """Where not all fit in memory, a window of neighbours shares one process with the next."""
        self.peak_bytes = peak_bytes
        sides = list(dict.fromkeys([*order, *(side for _, side in self._jobs)]))
        # The fewest peers first, so that a baseline is in the first window, which sets the scale.
        hosts = sorted(dict.fromkeys(self.hosts.values()), key=lambda host: len(host.peers))
        circles = [host.circle for host in hosts]
        waiting = sorted(hosts, key=lambda x: (circles.index(x.circle), sides.index(x.side)))
        if self._bench.whole_processes:
            random.shuffle(waiting)
        try:
            while waiting:
                alive = self._room()
                new = waiting[: alive - len(self._children)]
                del waiting[: len(new)]
                for host in random.sample(new, len(new)):
                    self._children[host] = self._bench.start(host.side, self._number)
                self._measure()
                goes_on = waiting and alive > 1 and waiting[0].circle == new[-1].circle
                self._end([host for host in self._children if not (goes_on and host is new[-1])])
        finally:
            for child in self._children.values():
                child.close()

    def _room(self) -> int:
        if self._bench.whole_processes:
            return 1
        fitting = processes_that_fit(self.peak_bytes)
        return min(fitting, MOST_ON_A_DEVICE) if self._bench.is_slow_to_start else fitting

    def _child(self, job: Job) -> Child:
        return self._children[self.hosts[job]]

    def _end(self, hosts: Sequence[Host]) -> None:
        if self._bench.is_slow_to_start:
            replies = (self._children[x].ask(self._jobs[0][0].timeout, "startup") for x in hosts)
            self.startup_seconds += max((x.value for x in replies if x.ok), default=0.0)
        for host in hosts:
            self._children[host].send("tear_down")
        for host in hosts:
            jobs = [job for job in self._jobs if self.hosts[job] == host]
            reply = self._children[host].receive(max(case.timeout for case, _ in jobs))
            self._children.pop(host).close()
            if reply.ok:
                self.peak_bytes = max(self.peak_bytes or 0, reply.value)
            else:
                self.endings |= {job: reply for job in jobs if job not in self.endings}

    def _receive(self, job: Job) -> Reply:
        reply = self._child(job).receive(job[0].timeout)
        if not reply.ok:
            self.endings.setdefault(job, reply)
        return reply

    def _at_once(self, jobs: Sequence[Job], method: str) -> dict[Job, Any]:
        """Nothing is timed meanwhile, so every core may work."""
        replies = {}
        queues = [[job for job in jobs if self.hosts[job] == host] for host in self._children]
        for wave in itertools.zip_longest(*queues):
            for job in filter(None, wave):
                self._child(job).send(method, job[0].benchmark, job[0].index)
            for job in filter(None, wave):
                replies[job] = self._receive(job)
                if text := self._child(job).output():
                    self.output[job] = text
        return {job: reply.value for job, reply in replies.items() if reply.ok}

    def _measure(self) -> None:
        here = [x for x in self._jobs if self.hosts[x] in self._children and x not in self.endings]
        for _, group in itertools.groupby(here, lambda job: job[0].family):
            self._measure_family(family := list(group))
            if self._bench.is_slow_to_start:  # The next one needs the device's memory.
                for job in {self.hosts[job]: job for job in family}.values():
                    self._child(job).send("release")
                    self._receive(job)
                self._opened.clear()

    def _measure_family(self, family: Sequence[Job]) -> None:
        for _, group in itertools.groupby(family, lambda job: job[0].benchmark):
            jobs = list(group)
            new = [job for job in jobs if job not in self.values]
            if jobs[0][0].is_timed:
                unfinished = {case for case, _ in new}
                self._time([job for job in jobs if job[0] in unfinished])
            elif jobs[0][0].unit == "seconds":  # It times itself, anywhere in its case.
                for own in (list(own) for _, own in itertools.groupby(new, lambda job: job[0])):
                    for job in random.sample(own, len(own)):
                        self.values |= self._at_once([job], "read")
            else:
                self.values |= self._at_once(new, "read")

    def _time(self, jobs: Sequence[Job]) -> None:
        self._opened |= self._at_once([job for job in jobs if job not in self._opened], "open")
        ready = (job for job in jobs if job not in self.endings)
        heats = [self._heat(list(own)) for _, own in itertools.groupby(ready, lambda job: job[0])]
        take_turns(heats)
        for heat in heats:
            self._keep(heat)

    def _heat(self, jobs: Sequence[Job]) -> Heat[Job]:
        seconds = [self._opened[job]["seconds"] or WARMED_SECONDS for job in jobs]
        # All span as many calls, so that the start of a turn weighs the same in each.
        shortest = max(min(seconds), 1e-9)
        calls = math.ceil(SAMPLE_SECONDS / shortest)
        for job, own in zip(jobs, seconds, strict=True):
            comparable = own < 10 * shortest or own * calls < LONGEST_BATCH_SECONDS
            self.calls[job] = calls if comparable else 1
            self._warms[job] = shortest < WARMED_SECONDS
        repeat = 1 if self._bench.quick else self._opened[jobs[0]]["repeat"] or USUAL_REPEAT
        least, most, each = (repeat, repeat, 0) if isinstance(repeat, int) else repeat
        is_later = self._number >= FIRST_SETS
        if repeat == USUAL_REPEAT and not is_later:
            each = min(each, max(FEWEST_SECONDS, self._bench.allowance / FIRST_SETS))
        budget = each * len(jobs) * (LATER_SETS_LONGER if is_later else 1)
        longest = budget * (NOISY_SETS_LONGER if is_later and repeat == USUAL_REPEAT else 1)
        is_enough = functools.partial(_has_enough_turns, budget)
        return Heat(self._in_turn, list(jobs), (least, most, longest), is_enough)

    def _in_turn(self, order: Sequence[Job]) -> dict[Job, float]:
        row = {}
        for job in order:
            case, _ = job
            turn = self.calls[job], self._warms[job], self._rounds[case]
            self._child(job).send("turn", case.benchmark, case.index, *turn)
            if (reply := self._receive(job)).ok:
                row[job], self.calls[job] = reply.value["seconds"], reply.value["calls"]
        for case in {case for case, _ in order}:
            self._rounds[case] += 1
        return row

    def _keep(self, heat: Heat[Job]) -> None:
        values = turn_values.of_turns(heat.rows)
        self.errors |= {job: value.error for job, value in values.items()}
        found = {job: math.exp(value.log) for job, value in values.items()}
        known = [self.values[job] / found[job] for job in found if job in self.values]
        scale = statistics.fmean(known or [1])
        self.values |= {job: scale * value for job, value in found.items()}
