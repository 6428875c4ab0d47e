"""The limits of this process's control groups, as a container or a Slurm job sets them.

Both versions of Linux's interface are read. A limit on a group also binds all that lie in it.
"""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

ROOT = Path("/")
# The limit, the usage, and the entry of memory.stat for the file cache that would be dropped first.
MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


class Quota(NamedTuple):
    cores: float
    group: int  # Equal for the processes of a host that share the quota.


NO_QUOTA = Quota(math.inf, 0)


def _folders(controller: str, root: Path) -> Iterator[Path]:
    """Yields this process's group and all above it. A container may see only the top one."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, own = root / "sys/fs/cgroup" / (controllers and controller), PurePath(group[1:])
            yield from (mount / folder for folder in (own, *own.parents))


def _quotas(root: Path) -> Iterator[Quota]:
    for folder in _folders("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # "max" and -1 stand for no limit.
                words = " ".join((folder / name).read_text() for name in names).split()
                allowed, period = map(int, words)
                if allowed > 0:
                    yield Quota(allowed / period, folder.stat().st_ino)


def cpu_quota(root: Path = ROOT) -> Quota:
    return min(_quotas(root), default=NO_QUOTA)


def free_bytes(root: Path = ROOT) -> float:
    """Returns how much more memory the groups allow, which is infinite if they set no limit."""
    least = math.inf
    for folder in _folders("memory", root):
        for limit, usage, cache in MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                allowed, used = (int((folder / name).read_text()) for name in (limit, usage))
                entries = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                least = min(least, allowed - used + int(entries.get(cache, 0)))
    return least
