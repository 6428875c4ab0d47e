"""Removes a run's temporary folder and, unless the run ended well, the processes that it started.

It is a process of its own, which waits for the run's end, so that even SIGKILL leaves nothing.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

# Its value is the run's folder. A process that has it descends from the run.
MARK = "KBENCH_RUN"
ENDED_WELL = b"."
ROUNDS, SECONDS_OF_A_ROUND = 100, 0.05


@contextlib.contextmanager
def leaving_nothing(lock: int, parent: str | None = None, always: bool = False) -> Iterator[str]:
    """Yields a folder for TMPDIR and MARK. The descriptor `lock` stays open until all is swept."""
    folder = tempfile.mkdtemp(prefix="kbench-", dir=parent)
    command = [sys.executable, "-I", "-S", __file__, folder]
    unmarked = {k: x for k, x in os.environ.items() if k != MARK}  # No other sweeper may end it.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, env=unmarked, pass_fds=[lock], start_new_session=True
    ) as sweeper:
        yield folder
        sweeper.communicate(b"" if always else ENDED_WELL)


def _marked(folder: str) -> Iterator[int]:
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.fsencode(f"{MARK}={folder}") in (path / "environ").read_bytes().split(b"\0"):
                yield int(path.name)


def _sweep(folder: str) -> None:
    for _ in range(0 if sys.stdin.buffer.read(1) == ENDED_WELL else ROUNDS):
        if not (alive := list(_marked(folder))):
            break
        for pid in alive:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(SECONDS_OF_A_ROUND)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _sweep(sys.argv[1])
