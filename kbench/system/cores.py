"""The cores that a run may use, and how it keeps to them."""

import collections
import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from . import cgroups


def allowed() -> list[int]:
    """Returns those that this process may run on. Threads of one core are neighbours."""

    def siblings(core: int) -> str:
        path = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        return path.read_text() if path.exists() else str(core)

    by_core = collections.defaultdict(list)
    for core in sorted(os.sched_getaffinity(0)):
        by_core[siblings(core)].append(core)
    return [core for threads in by_core.values() for core in threads]


def within(count: int, quota: float) -> float:
    """Returns how many of that many cores a quota keeps busy, or its fraction of a single one."""
    return math.floor(min(count, quota)) or quota


def usable() -> float:
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return within(len(os.sched_getaffinity(0)), cgroups.cpu_quota().cores)


def as_a_share(cores: float, of_the_host: int) -> str:
    """Returns the label of a part of a host, which is empty for all of it."""
    return "" if cores >= of_the_host else f"{cores:.3g} of {of_the_host} cores"


def share() -> str:
    return as_a_share(usable(), os.cpu_count() or 1)


def _current() -> int:
    return int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[36])


@contextlib.contextmanager
def within_the_quota() -> Iterator[None]:
    """Binds this process, and all that it starts, to as many cores as its quota keeps busy.

    On more of them, XLA's threads would spend the quota early in each period, and the kernel would
    then stop them all in the middle of a sample.
    """
    count = math.ceil(usable())
    if sys.platform != "linux" or count >= len(os.sched_getaffinity(0)):
        yield
        return
    cores = allowed()
    # The scheduler has found this core free, and would give another container another one.
    first = min(cores.index(_current()) // count * count, len(cores) - count)
    os.sched_setaffinity(0, cores[first : first + count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
