"""A block: one fresh worker for each arm, whose samples are interleaved. It is one replicate."""

import collections
import contextlib
import itertools
import os
import random
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from ..model.arms import Arm
from ..model.cases import Case, CaseKey
from ..model.endings import Ending
from ..stats.block_model import SMALLEST_READING
from ..stats.call_cost import mean_costs
from ..stats.rounds import interleave
from ..system import cgroups, clocks
from ..worker.protocol import Opened, Requests, Sampled, SuiteRequests, Turn
from .children import Answer, Child, Pending
from .host import Conditions, Host
from .turns import Job, Turns

MOST_ALIVE, MOST_ON_A_DEVICE = 12, 4
SHARE_OF_FREE_MEMORY = 0.5
ASSUMED_PEAK_BYTES = 2 << 30


class Slot(NamedTuple):
    """One worker of a block. It runs its arm's part of the cases that compare just `peers`."""

    arm: Arm
    peers: frozenset[Arm]
    peak: Case | None  # If set, it runs this case alone.

    @property
    def cohort(self) -> tuple[frozenset[Arm], Case | None]:
        """Equal for the workers that are compared with each other."""
        return self.peers, self.peak


def _slots(jobs: Sequence[Job]) -> dict[Job, Slot]:
    """Returns each job's worker.

    Workers that are compared run the same cases, since earlier work moves times by a tenth.
    """
    peers: dict[Case, set[Arm]] = collections.defaultdict(set)
    for case, arm in jobs:
        peers[case].add(arm)
    return {
        (case, arm): Slot(arm, frozenset(peers[case]), case if case.is_a_peak else None)
        for case, arm in jobs
    }


def _free_on_the_host() -> float:
    with contextlib.suppress(OSError):
        return 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2


def _free_bytes(conditions: Conditions) -> float:
    of_the_host = conditions.share_of_host * _free_on_the_host()
    return min(of_the_host, conditions.share_of_cgroup * cgroups.free_bytes())


def processes_that_fit(peak_bytes: float | None, conditions: Conditions) -> int:
    """Returns how many workers may be alive at once. Two can always be compared."""
    room = SHARE_OF_FREE_MEMORY * _free_bytes(conditions)
    fitting = room // (peak_bytes or ASSUMED_PEAK_BYTES)
    return int(max(2, min(MOST_ALIVE, fitting)))


def _by_case(jobs: Iterable[Job]) -> list[list[Job]]:
    return [list(group) for _, group in itertools.groupby(jobs, lambda job: job[0])]


class Block:
    """Measures `jobs`. Those of one slot share its worker, and run in the order given."""

    def __init__(self, host: Host, jobs: Sequence[Job], number: int) -> None:
        self._host, self._conditions = host, host.conditions
        self._jobs, self._number = jobs, number
        self.slots = _slots(jobs)
        self._children: dict[Slot, Child] = {}
        self._opened: dict[Job, Opened] = {}
        self._timeout_spent: dict[Job, float] = collections.defaultdict(float)

        self.values: dict[Job, Any] = {}
        # Of the values' logarithms, from the scatter of their own turns.
        self.errors: dict[Job, float] = {}
        self.endings: dict[Job, Ending] = {}
        self.output: dict[Job, str] = {}
        self.calls: dict[Job, int] = {}  # In one sample.
        self.calls_made: dict[Job, int] = {}
        self.peak_bytes: float | None = None
        self.startup_seconds = 0.0

    def take(self, order: Sequence[Arm], peak_bytes: float | None) -> None:
        """If not all workers fit in memory, they run in windows that overlap by one worker."""
        self.peak_bytes = peak_bytes
        waiting = self._slots_in_order(order)
        try:
            while waiting:
                waiting = self._take_window(waiting)
        finally:
            for child in self._children.values():
                child.close()

    def _slots_in_order(self, order: Sequence[Arm]) -> list[Slot]:
        arms = list(dict.fromkeys([*order, *(arm for _, arm in self._jobs)]))
        # The fewest peers first, so that a baseline is in the first window, which sets the scale.
        slots = sorted(dict.fromkeys(self.slots.values()), key=lambda slot: len(slot.peers))
        cohorts = [slot.cohort for slot in slots]
        slots.sort(key=lambda slot: (cohorts.index(slot.cohort), arms.index(slot.arm)))
        if self._conditions.whole_processes:
            random.shuffle(slots)
        return slots

    def _take_window(self, waiting: list[Slot]) -> list[Slot]:
        """Measures as many of the slots as fit, and returns those that still wait."""
        room = self._room()
        count = room - len(self._children)
        starting, waiting = waiting[:count], waiting[count:]
        for slot in random.sample(starting, len(starting)):
            cases = [case for case, _ in self._jobs_of(slot)]
            self._children[slot] = self._host.workers.start(slot.arm, self._number, cases)
        self._measure()

        ending = list(self._children)
        if starting and waiting and room > 1 and waiting[0].cohort == starting[-1].cohort:
            overlap = starting[-1]
            if self._conditions.is_slow_to_start:
                # It would set its cases up a second time, which its new peers would not.
                waiting.insert(0, overlap)
            else:
                ending.remove(overlap)
        self._end(ending)
        return waiting

    def _room(self) -> int:
        if self._conditions.whole_processes:
            return 1
        fitting = processes_that_fit(self.peak_bytes, self._conditions)
        return min(fitting, MOST_ON_A_DEVICE) if self._conditions.is_slow_to_start else fitting

    def shared_its_process(self, job: Job) -> bool:
        return len(self._jobs_of(self.slots[job])) > 1

    def _jobs_of(self, slot: Slot) -> list[Job]:
        return [job for job in self._jobs if self.slots[job] == slot]

    def _child(self, job: Job) -> Child:
        return self._children[self.slots[job]]

    def _ask_all(self, slots: Iterable[Slot], request: Callable[[Any], float]) -> list[float]:
        """Returns the answers of those workers that are still alive."""
        asked = [self._children[slot].send(request) for slot in slots]
        answers = [pending.result(self._jobs[0][0].timeout) for pending in asked]
        return [answer for answer in answers if not isinstance(answer, Ending)]

    def _end(self, slots: Sequence[Slot]) -> None:
        if self._conditions.is_slow_to_start:
            self.startup_seconds += max(self._ask_all(slots, Requests.startup_seconds), default=0.0)
        asked = {slot: self._children[slot].send(Requests.tear_down) for slot in slots}
        for slot, pending in asked.items():
            jobs = self._jobs_of(slot)
            peak = pending.result(max(case.timeout for case, _ in jobs))
            self._children.pop(slot).close()
            if isinstance(peak, Ending):
                for job in jobs:
                    self.endings.setdefault(job, peak)
            else:
                self.peak_bytes = max(self.peak_bytes or 0, peak)

    def _await(self, job: Job, pending: Pending[Answer]) -> Answer | Ending:
        case, _ = job
        answer = pending.result(max(0.0, case.timeout - self._timeout_spent[job]))
        if isinstance(answer, Ending):
            self.endings.setdefault(job, answer)
        return answer

    def _keep_output(self, job: Job) -> None:
        if text := self._child(job).output():
            self.output[job] = self.output.get(job, "") + text

    def _at_once(
        self, jobs: Sequence[Job], request: Callable[[Any, CaseKey], Answer]
    ) -> dict[Job, Answer]:
        """Returns the answers of the jobs that go on. Nothing is timed, so every core may work."""
        answers = {}
        queues = [[job for job in jobs if self.slots[job] == slot] for slot in self._children]
        for wave in itertools.zip_longest(*queues):
            asked = {job: self._child(job).send(request, job[0].key) for job in wave if job}
            for job, pending in asked.items():
                answer = self._await(job, pending)
                self._keep_output(job)
                if not isinstance(answer, Ending):
                    answers[job] = answer
        return answers

    def _measure(self) -> None:
        alive = [job for job in self._jobs if self.slots[job] in self._children]
        running = [job for job in alive if job not in self.endings]
        for _, group in itertools.groupby(running, lambda job: job[0].family):
            family = list(group)
            for _, of_a_benchmark in itertools.groupby(family, lambda job: job[0].benchmark):
                self._measure_benchmark(list(of_a_benchmark))
            if self._conditions.is_slow_to_start:  # The next family needs the device's memory.
                self._release(family)

    def _release(self, family: Sequence[Job]) -> None:
        last_of_each_worker = {self.slots[job]: job for job in family}
        for job in last_of_each_worker.values():
            self._await(job, self._child(job).send(Requests.release))
        self._opened.clear()

    def _measure_benchmark(self, jobs: Sequence[Job]) -> None:
        first, _ = jobs[0]
        unread = [job for job in jobs if job not in self.values]
        if first.is_timed:
            # A worker of the last window is timed again, to put the two windows on one scale.
            unfinished = {case for case, _ in unread}
            self._time([job for job in jobs if job[0] in unfinished])
        elif not first.harness:  # Its `setup` may own a file or a port.
            loaded = self._at_once(unread, SuiteRequests.load)
            self._read_in_turn(list(loaded))
        elif first.unit == "seconds":  # It times itself, anywhere in its case.
            for of_a_case in _by_case(unread):
                self._read_in_turn(of_a_case)
        else:
            self.values |= self._at_once(unread, SuiteRequests.read)

    def _read_in_turn(self, jobs: Sequence[Job]) -> None:
        for job in random.sample(jobs, len(jobs)):
            self.values |= self._at_once([job], SuiteRequests.read)

    def _time(self, jobs: Sequence[Job]) -> None:
        unopened = [job for job in jobs if job not in self._opened]
        self._opened |= self._at_once(unopened, Requests.open)
        every_case = []
        for of_a_case in _by_case(job for job in jobs if job not in self.endings):
            opened = {job: self._opened[job] for job in of_a_case}
            every_case.append(Turns(opened, self._number, self._conditions, self._take_turn))

        self._ask_all(self._children, Requests.cpu_used)  # The next answers count from here.
        load = clocks.Load()
        interleave([turns.rounds for turns in every_case])
        share = load.share(sum(self._ask_all(self._children, Requests.cpu_used)))
        for turns in every_case:
            self._keep(turns, share)

    def _take_turn(self, job: Job, turn: Turn) -> Sampled | None:
        started = monotonic()
        sampled = self._await(job, self._child(job).send(Requests.take_sample, job[0].key, turn))
        if isinstance(sampled, Ending):
            return None
        self.calls[job] = sampled.calls_of_a_sample or sampled.calls
        # As under asv, one timeout covers all the samples that asv would take.
        spent = self._timeout_spent[job] + monotonic() - started
        self._timeout_spent[job] = spent if sampled.owes_samples else 0.0
        return sampled

    def _keep(self, turns: Turns, load: float) -> None:
        for job in turns.rounds.keys:
            self._keep_output(job)
        seconds = {}
        for job, cost in mean_costs(turns.rounds.rows, load).items():
            seconds[job] = max(cost.seconds, SMALLEST_READING)
            self.errors[job], self.calls_made[job] = cost.error, cost.calls
        # The worker that two windows share puts the second on the first one's scale.
        overlap = [self.values[job] / seconds[job] for job in seconds if job in self.values]
        scale = statistics.fmean(overlap or [1])
        self.values |= {job: scale * value for job, value in seconds.items()}
