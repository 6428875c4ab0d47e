"""Makes runs take turns: on one machine, and in a checkout that several machines share."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from ..errors import KbenchError
from . import sweeper

# Not in $TMPDIR, which differs between the users and the CI jobs of one machine.
DEFAULT_LOCK = "/tmp/kbench.lock"
LOCK = "KBENCH_LOCK"
REMEDY = f"name another file with {LOCK}"
FOLDER_LOCK = ".kbench.lock"

Notify = Callable[[str], None]


def _open(path: Path) -> int:
    """Opens a lock file for writing, without which NFS gives no exclusive lock."""
    try:
        lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        try:
            # Without O_CREAT, which Linux refuses for another user's file in /tmp.
            lock = os.open(path, os.O_RDWR)
        except PermissionError:
            return os.open(path, os.O_RDONLY)  # Enough on a local disk.
    # Every user's runs need it, whatever the umask was. A link or a file with content is not ours.
    status = path.lstat()
    is_bare = stat.S_ISREG(status.st_mode) and (status.st_size, status.st_nlink) == (0, 1)
    if is_bare and os.path.samestat(status, os.fstat(lock)):
        with contextlib.suppress(PermissionError):  # Only its owner may.
            os.fchmod(lock, 0o666)
    return lock


@contextlib.contextmanager
def _locked(
    path: Path, waiting: str, remedy: str, notify: Notify, shared: bool = False
) -> Iterator[int]:
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(os.close, lock := _open(path))
            try:
                fcntl.flock(lock, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                notify(waiting)
                fcntl.flock(lock, mode)
        except OSError as error:
            raise KbenchError(f"cannot lock {path}: {error.strerror}; {remedy}") from None
        yield lock


def host_of_a_worker(path: Path) -> contextlib.AbstractContextManager[int]:
    """Workers and their client may share a host with each other, but not with another run."""

    def refuse(reason: str) -> None:
        raise KbenchError(reason)

    busy = "another benchmark run has its host"
    return _locked(path, busy, REMEDY, refuse, shared=True)


@contextlib.contextmanager
def machine_to_ourselves(path: Path, notify: Notify, shared: bool = False) -> Iterator[str]:
    """Waits for any other run on this machine, and lets none begin until this one is swept up.

    It yields the run's temporary folder. With `shared`, a cluster's workers may still run here.
    """
    waiting = "Waiting for another benchmark run on this machine to finish"
    with (
        _locked(path, waiting, REMEDY, notify, shared) as lock,
        sweeper.leaving_nothing(lock) as folder,
    ):
        yield folder


@contextlib.contextmanager
def folder_to_ourselves(folder: str | Path, notify: Notify) -> Iterator[None]:
    """Waits for any run that works there from another node, container or job.

    Take the machine first: two runs that took them in opposite orders would wait for ever.
    """
    path = Path(folder).resolve() / FOLDER_LOCK
    path.parent.mkdir(parents=True, exist_ok=True)
    waiting = f"Waiting for another benchmark run in {path.parent} to finish"
    with _locked(path, waiting, "work in a folder that has file locks", notify):
        yield
