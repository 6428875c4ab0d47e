"""A measuring process. It runs in an arm's environment, so it needs only the standard library."""

import atexit
import contextlib
import gc
import os
import random
import resource
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..model.arms import Arm
from ..system import clocks
from ..system.rounds import repeated

# The status with which a worker refuses a case that it cannot run while the project is withheld.
NEEDS_THE_BUILD = "needs the build"
MOST_WARM_UPS, WARM_UP_SECONDS, FEW_FAULTS = 16, 0.2, 32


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


def heap_padding(seed: int) -> list[bytes]:
    """Allocations that shift all later ones while they live. Seed 0 gives none.

    Forks of one server and one build place their buffers alike, so a lucky place would repeat from
    block to block and pass for a change.
    """
    chance = random.Random(seed)
    return [bytes(int(2 ** chance.uniform(9, 16))) for _ in range(seed and chance.randrange(256))]


def _warm_up(sampler: Any) -> float | None:
    """The shortest of a few samples, or None if the sampler needs none."""
    if getattr(sampler, "is_warm", False):
        return None
    if not hasattr(sampler, "resume"):
        return sampler.sample()
    # Until malloc has settled in each of the threads, calls pay for fresh memory.
    samples, settled = [], 0
    for _ in repeated(1, MOST_WARM_UPS, WARM_UP_SECONDS):
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        samples.append(sampler.sample())
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
        if (settled := settled + 1 if faults < FEW_FAULTS else 0) == 3:
            break
    return min(samples)


class Worker:
    """The object that answers requests in a measuring process.

    A subclass finds the cases of one kind of suite, and answers `open` and `read`. A case is named
    by its benchmark and the index of its parameters.

    `lap` counts the blocks that have forked from this worker's server. None: it is not a fork.
    """

    def __init__(self, arm: Arm, scratch: Path, lap: int | None) -> None:
        self._padding, self._is_a_fork = heap_padding(lap or 0), lap is not None
        self._arm = arm
        self._samplers: dict[tuple[str, int], Any] = {}
        self._cpu_seconds = 0.0
        os.chdir(tempfile.mkdtemp(dir=scratch))
        # Only the commit's own variables, since the server's imports may have set others.
        os.environ.update(arm.own_variables.items() - arm.variables.items())
        if arm.prefix:
            arm.prefix.enter()

    def startup(self) -> float:
        """The seconds that JAX took to start its device."""
        return getattr(sys.modules.get("kbench.harness.devices"), "startup_seconds", 0.0)

    def _end_cases(self) -> None:
        """Runs the `teardown` of any case that is open."""

    def release(self) -> None:
        """Ends the cases that are open, and frees what they hold."""
        self._end_cases()
        self._samplers.clear()
        gc.collect()

    def tear_down(self) -> int:
        """Returns the most memory that this process has held, in bytes."""
        self._end_cases()
        if not self._is_a_fork:  # It is about to be killed, where asv's process would exit.
            atexit._run_exitfuncs()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else 1024 * peak

    def cpu_used(self) -> float:
        """Since this was last asked."""
        before, self._cpu_seconds = self._cpu_seconds, clocks.cpu_seconds()
        return self._cpu_seconds - before

    def opened(self, name: str, index: int, sampler: Any, repeat: Any) -> dict[str, Any]:
        """Takes a first sample, which only warms up, and gives the answer to `open`."""
        self._samplers[name, index] = sampler
        return {
            "seconds": 1.0 if os.environ.get("KBENCH_QUICK") else _warm_up(sampler),
            "repeat": repeat,
        }

    def take_sample(
        self, name: str, index: int, calls: int, warm_up: int, round_: int
    ) -> dict[str, Any]:
        """If the sampler allows, it spans `calls` calls, after `warm_up` untimed ones."""
        sampler = self._samplers[name, index]
        with threads_in_place(round_):
            if hasattr(sampler, "resume"):
                sampler.resume(calls, warm_up)
        with clocks.Watch() as watch:
            seconds = float(sampler.sample())
        # Any other clock, such as a device's, did not count what this process lost.
        lost = watch.lost if getattr(sampler, "is_by_the_wall", False) else 0.0
        return {"seconds": seconds, "calls": getattr(sampler, "calls", 1), "lost": lost}
