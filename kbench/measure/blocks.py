"""A block: one fresh worker for each arm, whose samples are interleaved. It is one replicate."""

import collections
import contextlib
import itertools
import math
import os
import random
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from ..model.arms import Arm
from ..model.cases import Case
from ..stats.block_model import SMALLEST_READING
from ..stats.call_cost import Sample, mean_costs
from ..system import clocks
from ..system.processes import Child, Reply
from ..system.rounds import ENDLESS, Rounds, interleave
from .runner import Runner

SAMPLE_SECONDS, LONGEST_BATCH_SECONDS = 0.004, 0.04
# Before each sample, a call that is shorter than the first figure is repeated for the second,
# untimed. That refills the caches, which the other arms have used meanwhile.
WARMED_SECONDS, WARM_UP_SECONDS = 0.003, 0.0003
# For a benchmark with no `repeat` of its own: the fewest and most rounds, and each arm's seconds.
USUAL_REPEAT = (2, 256, 0.15)
# In a run of many cases, the first blocks share these seconds for each arm. A case still gets the
# fewest seconds, since any less would be paid for in later blocks.
SECONDS_OF_A_RUN, FEWEST_SECONDS = 30.0, 0.1
# Later blocks are longer: an undecided case gains more from samples than from further processes.
FIRST_BLOCKS, LATER_BLOCKS_LONGER = 2, 2
# Longer again while a mean's standard error is above this, as with a rare cost or a busy machine.
FAIR_ERROR, NOISY_BLOCKS_LONGER = 0.025, 3
MOST_ALIVE, MOST_ON_A_DEVICE = 12, 4
SHARE_OF_FREE_MEMORY = 0.5
ASSUMED_PEAK_BYTES = 2 << 30

Job = tuple[Case, Arm]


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
    """Workers that are compared run the same cases, as earlier work moves times by a tenth."""
    peers: dict[Case, set[Arm]] = collections.defaultdict(set)
    for case, arm in jobs:
        peers[case].add(arm)
    return {
        (case, arm): Slot(arm, frozenset(peers[case]), case if case.is_a_peak else None)
        for case, arm in jobs
    }


def _free_bytes() -> float:
    with contextlib.suppress(OSError):
        return 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2


def processes_that_fit(peak_bytes: float | None, share_of_host: float) -> int:
    """Two can always be compared."""
    room = SHARE_OF_FREE_MEMORY * share_of_host * _free_bytes()
    fitting = room // (peak_bytes or ASSUMED_PEAK_BYTES)
    return int(max(2, min(MOST_ALIVE, fitting)))


def _is_precise(rows: Sequence[Mapping[Job, Sample]]) -> bool:
    """The load is not known until the samples end, so all that was lost is taken off."""
    return all(cost.error < FAIR_ERROR for cost in mean_costs(rows, load=1).values())


class Block:
    """Measures `jobs`. Those of one slot share its worker, and run in the order given."""

    def __init__(self, runner: Runner, jobs: Sequence[Job], number: int) -> None:
        self._runner, self._jobs, self._number = runner, jobs, number
        self.slots = _slots(jobs)
        self._children: dict[Slot, Child] = {}
        self._opened: dict[Job, dict[str, Any]] = {}
        self._batches: dict[Job, tuple[int, int]] = {}  # The calls of a sample, and of its warm-up.
        self._last: dict[Job, dict[str, Any]] = {}  # The reply to its last turn.
        self._spent: dict[Job, float] = collections.defaultdict(float)  # Of its timeout.
        self._round_numbers: dict[Case, int] = collections.defaultdict(
            lambda: random.randrange(1024)
        )
        self.values: dict[Job, Any] = {}
        # Of the values' logarithms, from the scatter of their own turns.
        self.errors: dict[Job, float] = {}
        self.endings: dict[Job, Reply] = {}
        self.output: dict[Job, str] = {}
        self.calls: dict[Job, int] = {}  # In one sample.
        self.calls_made: dict[Job, int] = {}
        self.peak_bytes: float | None = None
        self.startup_seconds = 0.0

    def take(self, order: Sequence[Arm], peak_bytes: float | None) -> None:
        """If not all workers fit in memory, they run in windows that overlap by one worker."""
        self.peak_bytes = peak_bytes
        arms = list(dict.fromkeys([*order, *(arm for _, arm in self._jobs)]))
        # The fewest peers first, so that a baseline is in the first window, which sets the scale.
        slots = sorted(dict.fromkeys(self.slots.values()), key=lambda slot: len(slot.peers))
        cohorts = [slot.cohort for slot in slots]
        waiting = sorted(slots, key=lambda x: (cohorts.index(x.cohort), arms.index(x.arm)))
        if self._runner.whole_processes:
            random.shuffle(waiting)
        try:
            while waiting:
                alive = self._room()
                new = waiting[: alive - len(self._children)]
                del waiting[: len(new)]
                for slot in random.sample(new, len(new)):
                    cases = [job[0] for job in self._jobs if self.slots[job] == slot]
                    self._children[slot] = self._runner.start(slot.arm, self._number, cases)
                self._measure()
                goes_on = waiting and alive > 1 and waiting[0].cohort == new[-1].cohort
                if goes_on and self._runner.is_slow_to_start:
                    # It would set its cases up a second time, which its new peers would not.
                    waiting.insert(0, new[-1])
                    goes_on = False
                self._end([slot for slot in self._children if not (goes_on and slot is new[-1])])
        finally:
            for child in self._children.values():
                child.close()

    def _room(self) -> int:
        if self._runner.whole_processes:
            return 1
        fitting = processes_that_fit(self.peak_bytes, self._runner.share_of_host)
        return min(fitting, MOST_ON_A_DEVICE) if self._runner.is_slow_to_start else fitting

    def _child(self, job: Job) -> Child:
        return self._children[self.slots[job]]

    def _end(self, slots: Sequence[Slot]) -> None:
        if self._runner.is_slow_to_start:
            replies = (self._children[x].ask(self._jobs[0][0].timeout, "startup") for x in slots)
            self.startup_seconds += max((x.value for x in replies if x.ok), default=0.0)
        for slot in slots:
            self._children[slot].send("tear_down")
        for slot in slots:
            jobs = [job for job in self._jobs if self.slots[job] == slot]
            reply = self._children[slot].receive(max(case.timeout for case, _ in jobs))
            self._children.pop(slot).close()
            if reply.ok:
                self.peak_bytes = max(self.peak_bytes or 0, reply.value)
            else:
                self.endings |= {job: reply for job in jobs if job not in self.endings}

    def _receive(self, job: Job) -> Reply:
        reply = self._child(job).receive(max(0.0, job[0].timeout - self._spent[job]))
        if not reply.ok:
            self.endings.setdefault(job, reply)
        return reply

    def _keep_output(self, job: Job) -> None:
        if text := self._child(job).output():
            self.output[job] = self.output.get(job, "") + text

    def _at_once(self, jobs: Sequence[Job], method: str) -> dict[Job, Any]:
        """Nothing is timed meanwhile, so every core may work."""
        replies = {}
        queues = [[job for job in jobs if self.slots[job] == slot] for slot in self._children]
        for wave in itertools.zip_longest(*queues):
            for job in filter(None, wave):
                self._child(job).send(method, job[0].benchmark, job[0].index)
            for job in filter(None, wave):
                replies[job] = self._receive(job)
                self._keep_output(job)
        return {job: reply.value for job, reply in replies.items() if reply.ok}

    def _measure(self) -> None:
        here = [x for x in self._jobs if self.slots[x] in self._children and x not in self.endings]
        for _, group in itertools.groupby(here, lambda job: job[0].family):
            self._measure_family(family := list(group))
            if self._runner.is_slow_to_start:  # The next one needs the device's memory.
                for job in {self.slots[job]: job for job in family}.values():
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
            elif not jobs[0][0].harness:  # Its `setup` may own a file or a port.
                self._at_once(new, "load")
                for job in random.sample(new, len(new)):
                    self.values |= {} if job in self.endings else self._at_once([job], "read")
            elif jobs[0][0].unit == "seconds":  # It times itself, anywhere in its case.
                for own in (list(own) for _, own in itertools.groupby(new, lambda job: job[0])):
                    for job in random.sample(own, len(own)):
                        self.values |= self._at_once([job], "read")
            else:
                self.values |= self._at_once(new, "read")

    def _time(self, jobs: Sequence[Job]) -> None:
        self._opened |= self._at_once([job for job in jobs if job not in self._opened], "open")
        ready = (job for job in jobs if job not in self.endings)
        every = [
            self._rounds_of(list(own)) for _, own in itertools.groupby(ready, lambda job: job[0])
        ]
        self._workers_cpu()
        load = clocks.Load()
        interleave(every)
        share = load.share(self._workers_cpu())
        for rounds in every:
            self._keep(rounds, share)

    def _workers_cpu(self) -> float:
        """The seconds that they have used since this was last asked."""
        timeout, children = self._jobs[0][0].timeout, self._children.values()
        for child in children:
            child.send("cpu_used")
        replies = [child.receive(timeout) for child in children]
        return sum(reply.value for reply in replies if reply.ok)

    def _rounds_of(self, jobs: Sequence[Job]) -> Rounds[Job, Sample]:
        seconds = [self._opened[job]["seconds"] or SAMPLE_SECONDS for job in jobs]
        # All span as many calls, so that the start of a sample weighs the same in each.
        shortest = max(min(seconds), 1e-9)
        calls = math.ceil(SAMPLE_SECONDS / shortest)
        warm_up = math.ceil(WARM_UP_SECONDS / shortest) if shortest < WARMED_SECONDS else 0
        for job, own in zip(jobs, seconds, strict=True):
            comparable = own < 10 * shortest or own * calls < LONGEST_BATCH_SECONDS
            self._batches[job] = (calls, warm_up) if comparable else (1, min(warm_up, 1))
        repeat = 1 if self._runner.quick else self._opened[jobs[0]]["repeat"] or USUAL_REPEAT
        least, most, each = (repeat, repeat, 0) if isinstance(repeat, int) else repeat
        is_later = self._number >= FIRST_BLOCKS
        if repeat == USUAL_REPEAT and not is_later:
            each = min(each, max(FEWEST_SECONDS, SECONDS_OF_A_RUN / self._runner.timed_cases))
        usual = each * len(jobs) * (LATER_BLOCKS_LONGER if is_later else 1)
        longest = usual * (NOISY_BLOCKS_LONGER if is_later and repeat == USUAL_REPEAT else 1)

        def has_had_time(rounds: Rounds[Job, Sample], seconds: float) -> bool:
            """However steady the samples look, a rarer cost may be yet to come."""
            return seconds > longest or (seconds > usual and _is_precise(rounds.rows))

        def has_had_asvs_samples_and_time(rounds: Rounds[Job, Sample]) -> bool:
            last = [self._last[job] for job in rounds.keys]
            if self._runner.quick or all(x["is_done"] for x in last):
                return True
            seconds = sum(x["sampled"] for x in last) * len(jobs) / len(last)
            return not any(x["owes_samples"] for x in last) and has_had_time(rounds, seconds)

        if self._opened[jobs[0]].get("counts_its_samples"):
            return Rounds(self._round, list(jobs), ENDLESS, has_had_asvs_samples_and_time)
        limits = least, most, longest
        return Rounds(self._round, list(jobs), limits, lambda x: has_had_time(x, x.seconds))

    def _round(self, order: Sequence[Job]) -> dict[Job, Sample]:
        # With samples of one length, a periodic cost could fall into the warm-up every time.
        row, one_more = {}, random.randrange(2)
        for job in order:
            case, (calls, warm_up), started = job[0], self._batches[job], monotonic()
            sample = calls + (one_more if warm_up else 0), warm_up, self._round_numbers[case]
            self._child(job).send("take_sample", case.benchmark, case.index, *sample)
            if (reply := self._receive(job)).ok:
                last = self._last[job] = reply.value
                row[job] = Sample(last["seconds"], last["calls"], last.get("lost", 0.0))
                self.calls[job] = last.get("number", last["calls"])
                # As under asv, one timeout covers all the samples that asv would take.
                spent = self._spent[job] + monotonic() - started
                self._spent[job] = spent if last.get("owes_samples") else 0.0
        for case in {case for case, _ in order}:
            self._round_numbers[case] += 1
        return row

    def _keep(self, rounds: Rounds[Job, Sample], load: float) -> None:
        for job in rounds.keys:
            self._keep_output(job)
        costs = mean_costs(rounds.rows, load)
        self.errors |= {job: cost.error for job, cost in costs.items()}
        self.calls_made |= {job: cost.calls for job, cost in costs.items()}
        found = {job: max(cost.seconds, SMALLEST_READING) for job, cost in costs.items()}
        known = [self.values[job] / found[job] for job in found if job in self.values]
        scale = statistics.fmean(known or [1])
        self.values |= {job: scale * value for job, value in found.items()}
