"""Keeps results sound when a process is killed, a pipe closes or the disk fills."""

import contextlib
import errno
import io
import os
import select
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..errors import KbenchError, MachineTrouble

LEAST_FREE_BYTES = 500 << 20
LONGEST_ALARM = 1e8  # In seconds, which is macOS's limit.
FULL_DISK = (errno.ENOSPC, errno.EDQUOT)


def prepare_process() -> None:
    """Lets any text be printed, and has a signal unwind the command as an interrupt does."""

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))


class _OutOfTime(BaseException):
    """It unwinds the work as an interrupt does."""


def until(end: float, work: Callable[[], None]) -> None:
    """Does the work, or cuts it off when the monotonic clock reads `end`, whatever it waits for."""

    def stop(*_: object) -> None:
        raise _OutOfTime

    if (seconds := end - time.monotonic()) <= 0:
        return
    usual = signal.signal(signal.SIGALRM, stop)
    with contextlib.suppress(_OutOfTime):
        try:
            signal.setitimer(signal.ITIMER_REAL, min(seconds, LONGEST_ALARM))
            work()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, usual)


def say(message: str) -> None:
    """Beside the results, which go to standard output."""
    print(message, file=sys.stderr, flush=True)


def _has_no_reader(descriptor: int) -> bool:
    (poll := select.poll()).register(descriptor, select.POLLOUT)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))


@contextlib.contextmanager
def ending_with_the_reader() -> Iterator[None]:
    """Exits in silence when `| head` has read enough, with the status that SIGPIPE would give."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        if not (closed := list(filter(_has_no_reader, (1, 2)))):
            raise  # It was the pipe to a child.
        for descriptor in closed:  # Python flushes them again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        raise SystemExit(128 + signal.SIGPIPE) from None


def require_disk_space(folder: Path) -> None:
    """Stops before a full disk can pass for a commit that does not build, or for a failure."""
    for place in (folder.resolve(), Path(tempfile.gettempdir())):
        existing = next(path for path in (place, *place.parents) if path.exists())
        if (free := shutil.disk_usage(existing).free) < LEAST_FREE_BYTES:
            raise MachineTrouble(
                f"the disk that holds {place} is full: {free >> 20} MB are free, "
                f"and a run needs {LEAST_FREE_BYTES >> 20} MB"
            )


def is_a_full_disk(error: BaseException) -> bool:
    if isinstance(error, shutil.Error):  # `copytree` keeps only the text of its errors.
        return any(os.strerror(number) in str(error) for number in FULL_DISK)
    return getattr(error, "errno", None) in FULL_DISK


def write_atomically(write: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
    """`write(path, ...)`, such that the file is always either the old one or the whole new one."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        write(str(partial), *args, **kwargs)
        partial.replace(target)
    except OSError as error:
        if is_a_full_disk(error):
            raise KbenchError(f"the disk is full, so {path} was left as it was") from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        path.write_text(text, "utf-8")
    else:
        write_atomically(lambda name: Path(name).write_text(text, "utf-8"), path)


def keep_latest(folders: list[Path], count: int) -> None:
    """Removes all but that many of the folders, which are those that were touched last."""
    for path in sorted(folders, key=lambda path: -path.stat().st_mtime)[count:]:
        shutil.rmtree(path)
