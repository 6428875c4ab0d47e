"""What every measuring process does. It needs only the standard library."""

import atexit
import contextlib
import gc
import os
import resource
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..model.cases import CaseKey
from ..model.sampling import CallSampler, MeasuredBy, Repeat
from ..stats.rounds import repeated
from ..system import clocks
from .addresses import heap_padding, move_later_code
from .protocol import Birth, Opened, Requests, Sampled, Turn

MOST_WARM_UPS, WARM_UP_SECONDS = 16, 0.2
# malloc has settled when this many samples in a row have had so few page faults.
SETTLED_SAMPLES, FEW_FAULTS = 3, 32


@contextlib.contextmanager
def threads_in_place(round_: int) -> Iterator[None]:
    """Binds each thread to a core, alike in all the processes of a round, and then frees it.

    Where a thread last ran decides where it wakes. Left alone, that differs between processes for
    as long as they live, and moves a short call's time by a fifth.
    """
    tasks = Path("/proc/self/task")
    threads = sorted(map(int, os.listdir(tasks))) if tasks.exists() else []
    allowed = os.sched_getaffinity(0) if threads else set()
    cores, bound = sorted(allowed), []
    for number, thread in enumerate(threads):
        with contextlib.suppress(ProcessLookupError):
            if os.sched_getaffinity(thread) == allowed:
                place = round_ if thread == os.getpid() else number
                os.sched_setaffinity(thread, {cores[place % len(cores)]})
                bound.append(thread)
    try:
        yield
    finally:
        # A thread that was started meanwhile has inherited its starter's core.
        started = set(map(int, os.listdir(tasks))) - set(threads) if threads else set()
        for thread in (*bound, *started):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread, allowed)


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _warm_up(sampler: CallSampler) -> float | None:
    """Returns the shortest of a few samples, or None if the sampler needs none."""
    if sampler.is_warm:
        return None
    if not sampler.spans_calls:
        return sampler.sample()
    # Until malloc has settled in each of the threads, calls pay for fresh memory.
    samples, settled = [], 0
    for _ in repeated(1, MOST_WARM_UPS, WARM_UP_SECONDS):
        faults_before = _page_faults()
        samples.append(sampler.sample())
        settled = settled + 1 if _page_faults() - faults_before < FEW_FAULTS else 0
        if settled == SETTLED_SAMPLES:
            break
    return min(samples)


class Worker(Requests):
    """Answers requests in a measuring process. A subclass finds the cases of its kind of suite."""

    def __init__(self, birth: Birth, quick: bool = False) -> None:
        self._padding = heap_padding(birth.lap or 0)
        self._is_a_fork = birth.lap is not None
        if self._is_a_fork:
            move_later_code()
        self._arm, self._quick = birth.arm, quick
        self._samplers: dict[CaseKey, CallSampler] = {}
        self._cpu_seconds = 0.0
        os.chdir(tempfile.mkdtemp(dir=birth.scratch))
        # Only the commit's own variables, since the server's imports may have set others.
        os.environ.update(self._arm.own_variables.items() - self._arm.variables.items())
        if self._arm.prefix:
            self._arm.prefix.enter()

    def _keep_open(self, case: CaseKey, sampler: Any, repeat: int | Repeat | None) -> Opened:
        """Warms a sampler up. A benchmark's own may have nothing but `sample()`."""
        if not isinstance(sampler, CallSampler):
            sampler = MeasuredBy(sampler.sample)
        self._samplers[case] = sampler
        return Opened(1.0 if self._quick else _warm_up(sampler), repeat)

    def take_sample(self, case: CaseKey, turn: Turn) -> Sampled:
        sampler = self._samplers[case]
        with threads_in_place(turn.round_number):
            sampler.resume(turn.calls, turn.warm_up)
        with clocks.Watch() as watch:
            seconds = float(sampler.sample())
        return Sampled(seconds, sampler.calls, watch.lost if sampler.is_by_the_wall else 0.0)

    def cpu_used(self) -> float:
        before, self._cpu_seconds = self._cpu_seconds, clocks.cpu_seconds()
        return self._cpu_seconds - before

    def startup_seconds(self) -> float:
        devices = sys.modules.get("kbench.harness.devices")  # Only a harness case imports it.
        return float(devices.startup_seconds) if devices else 0.0

    def _end_cases(self) -> None:
        """Runs the `teardown` of any case that is open."""

    def release(self) -> None:
        self._end_cases()
        self._samplers.clear()
        gc.collect()

    def tear_down(self) -> int:
        self._end_cases()
        if not self._is_a_fork:  # It is about to be killed, where asv's process would exit.
            atexit._run_exitfuncs()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else 1024 * peak
