"""How much of a stretch of time the machine gave to other work, while this process wanted it.

Linux counts the time for which each thread ran, and the time for which it was ready to run but had
no core. Time that a program spends computing or sleeping is never counted as lost.
"""

import contextlib
import os
import resource
import sys
import time
from pathlib import Path
from typing import NamedTuple

THREADS = "/proc/self/task"


class Usage(NamedTuple):
    """Over a stretch of time, in seconds."""

    wall: float
    cpu: float  # Of all threads.
    waited: float  # For a core, by all threads.
    main_cpu: float  # Of the calling thread.
    main_waited: float
    main_sleeps: int


def lost_share(used: Usage, cores: int) -> float:
    waited = used.waited
    if not used.main_sleeps:  # Then all its other time was taken away, by a hypervisor too.
        waited += max(0.0, used.wall - used.main_cpu) - used.main_waited
    # Threads that wait while the process itself fills the cores are waiting for each other.
    waited = max(0.0, min(waited, cores * used.wall - used.cpu))
    # Several threads that are ready at once share the loss.
    return waited / max(used.wall, used.cpu + waited) if waited else 0.0


def _waits() -> dict[int, float]:
    by_thread = {}
    for thread in os.listdir(THREADS):
        with contextlib.suppress(OSError), open(f"{THREADS}/{thread}/schedstat", "rb", 0) as file:
            by_thread[int(thread)] = int(file.read(100).split()[1]) / 1e9
    return by_thread


def _clocks() -> tuple[float, float, float, int]:
    sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return time.perf_counter(), time.process_time(), time.thread_time(), sleeps


class Watch:
    """After its `with` block, `lost` is the share of the block's time that went to other work."""

    def __enter__(self) -> "Watch":
        self.lost = 0.0
        if sys.platform == "linux":
            self._waits, self._clocks = _waits(), _clocks()
        self._started = time.perf_counter()
        return self

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def __exit__(self, *_: object) -> None:
        if sys.platform != "linux":
            return
        wall, cpu, main_cpu, sleeps = (b - a for a, b in zip(self._clocks, _clocks(), strict=True))
        waits = {thread: now - self._waits.get(thread, 0.0) for thread, now in _waits().items()}
        main_waited = waits.get(os.getpid(), 0.0)
        used = Usage(wall, cpu, sum(waits.values()), main_cpu, main_waited, int(sleeps))
        self.lost = lost_share(used, len(os.sched_getaffinity(0)))


def cpu_seconds() -> float:
    """Of this process, and of the children that it has waited for."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _idle_seconds(cores: set[int]) -> float:
    names = {f"cpu{core}" for core in cores}
    rows = (line.split() for line in Path("/proc/stat").read_text().splitlines())
    ticks = sum(int(row[4]) + int(row[5]) for row in rows if row[0] in names)  # idle, iowait
    return ticks / os.sysconf("SC_CLK_TCK")


class Load:
    """What other work has taken of this process's cores since this was made."""

    def __init__(self) -> None:
        if sys.platform == "linux":
            self._cores = os.sched_getaffinity(0)
            self._start = self._now()

    def _now(self) -> tuple[float, float, float]:
        return time.perf_counter(), time.process_time(), _idle_seconds(self._cores)

    def share(self, workers_cpu: float) -> float:
        """Of the processor time that neither this process nor its workers used."""
        if sys.platform != "linux":
            return 0.0
        wall, cpu, idle = (b - a for a, b in zip(self._start, self._now(), strict=True))
        spare = len(self._cores) * wall - cpu - workers_cpu
        return max(0.0, 1 - idle / spare) if spare > 0 else 0.0
