"""Whether a worker has started other processes, which could use the project unseen."""

import os
import resource
from pathlib import Path

# In /proc/PID/stat, counting from the field after the command's name.
FAULTS_OF_ENDED_CHILDREN = 8


def has_had_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt > 0
    return True


def _has_only_living_forks(process: Path) -> bool:
    fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
    if int(fields[FAULTS_OF_ENDED_CHILDREN]):
        return False
    lists = [(thread / "children").read_text() for thread in (process / "task").iterdir()]
    children = [Path("/proc", pid) for pids in lists for pid in pids.split()]
    command = (process / "cmdline").read_bytes()
    return all(
        (child / "cmdline").read_bytes() == command and _has_only_living_forks(child)
        for child in children
    )


def may_have_run_a_program() -> bool:
    """Returns False if every descendant is still a fork, and so has this process's import hooks."""
    try:
        return has_had_children() and not _has_only_living_forks(Path("/proc/self"))
    except OSError:  # A process has just ended, or the system does not say.
        return True
