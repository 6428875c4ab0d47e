"""Keeps results sound when runs overlap, a process is killed or the disk fills."""

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .errors import KbenchError

# Not in $TMPDIR, which differs between the users and the CI jobs of one machine.
DEFAULT_LOCK = "/tmp/kbench.lock"
LEAST_FREE_BYTES = 500 << 20

_holding = False


def _open_lock() -> int:
    path = os.environ.get("KBENCH_LOCK") or DEFAULT_LOCK
    try:
        # Reading is enough for flock, and another user's file in /tmp allows no more.
        with contextlib.suppress(FileNotFoundError):
            return os.open(path, os.O_RDONLY)
        return os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
    except OSError as error:
        raise KbenchError(f"cannot open {path}: {error.strerror}; set KBENCH_LOCK") from None


@contextlib.contextmanager
def machine_to_ourselves(notify: Callable[[str], None]) -> Iterator[None]:
    """Waits for any other run on this machine. The kernel frees the lock of a killed process."""
    global _holding
    if _holding:
        yield
        return
    lock = _open_lock()
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            notify("Waiting for another benchmark run on this machine to finish")
            fcntl.flock(lock, fcntl.LOCK_EX)
        _holding = True
        yield
    finally:
        _holding = False
        os.close(lock)


def require_disk_space(folder: Path) -> None:
    """Stops before a full disk can pass for a commit that does not build, or for a failure."""
    for place in (folder.resolve(), Path(tempfile.gettempdir())):
        existing = next(path for path in (place, *place.parents) if path.exists())
        if (free := shutil.disk_usage(existing).free) < LEAST_FREE_BYTES:
            raise KbenchError(
                f"the disk that holds {place} is full: {free >> 20} MB are free, "
                f"and a run needs {LEAST_FREE_BYTES >> 20} MB"
            )


def write_atomically(write: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
    """`write(path, ...)`, such that the file is always either the old one or the whole new one."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        write(str(partial), *args, **kwargs)
        partial.replace(target)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise KbenchError(f"the disk is full, so {path} was left as it was") from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        path.write_text(text, "utf-8")
    else:
        write_atomically(lambda name: Path(name).write_text(text, "utf-8"), path)
