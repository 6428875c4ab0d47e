"""Ends processes, and says how one has ended."""

import contextlib
import os
import signal
from pathlib import Path

KBENCH = Path(__file__).resolve().parents[1]


def kill(pid: int) -> None:
    for send in (os.killpg, os.kill):  # SIGKILL: jax.distributed takes SIGTERM for a notice.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            send(pid, signal.SIGKILL)


def reap(pid: int) -> int:
    kill(pid)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def ending(code: int) -> str:
    how = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    return f"the process {how}"


def prepend(folder: Path, paths: str | None) -> str:
    return os.pathsep.join(filter(None, [str(folder), paths]))
