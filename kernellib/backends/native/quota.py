"""The CPU quota of a container or a batch job, which XLA's thread pool does not heed."""

import contextlib
import math
from pathlib import Path, PurePath


def cores(root: Path = Path("/")) -> int | None:
    """The least quota of this process's control groups, rounded up to whole cores."""
    listing, quotas = root / "proc/self/cgroup", []
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        mount, own = root / "sys/fs/cgroup" / (controllers and "cpu"), PurePath(group[1:])
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # "max" and -1 stand for no limit.
                words = " ".join((mount / folder / name).read_text() for name in files).split()
                quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return min((quota for quota in quotas if quota > 0), default=None)
