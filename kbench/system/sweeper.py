"""Removes a run's temporary folder and ends the processes that it started, however it ends.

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
ROUNDS, SECONDS_OF_A_ROUND = 100, 0.05


@contextlib.contextmanager
def leaving_nothing(lock: int, parent: str | None = None) -> Iterator[str]:
    """Yields a folder for TMPDIR and MARK. The descriptor `lock` stays open until all is swept."""
    folder = tempfile.mkdtemp(prefix="kbench-", dir=parent)
    unmarked = "/usr/bin/env", "-u", MARK  # No other sweeper may end it.
    command = [*unmarked, sys.executable, "-I", "-S", __file__, folder]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, pass_fds=[lock], start_new_session=True
    ) as sweeper:
        yield folder
        sweeper.communicate(b".")  # A fork of the run may still hold the pipe open.


def _descends_from_the_run(process: Path, folder: str) -> bool:
    """A child that was given other variables is known by printing into a worker's log."""
    variables = (process / "environ").read_bytes().split(b"\0")
    if os.fsencode(f"{MARK}={folder}") in variables:
        return True
    outputs = (os.readlink(process / "fd" / descriptor) for descriptor in "12")
    return any(output.startswith(folder + os.sep) for output in outputs)


def _descendants(folder: str) -> Iterator[int]:
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if _descends_from_the_run(process, folder):
                yield int(process.name)


def _sweep(folder: str) -> None:
    sys.stdin.buffer.read(1)
    for round_ in range(ROUNDS):
        if not (alive := list(_descendants(folder))):
            break
        for pid in alive:
            with contextlib.suppress(OSError):
                # git may be tidying a repository, and removes its locks only if it is asked to end.
                os.kill(pid, signal.SIGKILL if round_ else signal.SIGTERM)
        time.sleep(SECONDS_OF_A_ROUND)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _sweep(sys.argv[1])
