"""The child's end of a connection: it answers requests, and as a server it forks."""

import contextlib
import ctypes
import faulthandler
import functools
import gc
import os
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ..model.endings import FAILED, Ending, Refusal
from ..system.processes import kill, reap

_PR_SET_PDEATHSIG = 1


_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def answer(connection: Connection, start: Callable[[], object]) -> None:
    """Answers requests until the parent has gone. Each names a method of `start()`."""
    os.register_at_fork(after_in_child=connection.close)  # Or a fork would hide this one's death.
    target = functools.cache(start)
    while True:
        try:
            method, args = connection.recv()
        except (EOFError, ConnectionError):
            return
        try:
            reply = getattr(target(), method)(*args)
        except Refusal as refusal:
            reply = refusal.ending
        except Exception:
            reply = Ending(FAILED, traceback.format_exc())
        sys.stdout.flush()
        with contextlib.suppress(ConnectionError):
            connection.send(reply)


def _answer_as_told(descriptor: str) -> None:
    """In a new interpreter, whose first message says how to make its object."""
    os.set_inheritable(int(descriptor), False)
    faulthandler.enable(2, all_threads=False)
    connection = Connection(int(descriptor))
    answer(connection, connection.recv())


def become(python: str, variables: Mapping[str, str], connection: Connection) -> None:
    os.set_inheritable(connection.fileno(), True)
    program = f"import sys, {__name__} as serving; serving._answer_as_told(sys.argv[1])"
    os.execve(python, [python, "-P", "-c", program, str(connection.fileno())], variables)


def fork(connection: Connection, run: Callable[[Connection], None], log: Path | None = None) -> int:
    """Returns the ID of a fork that runs `run`, prints into `log`, and dies with this process."""
    sys.stdout.flush()
    with connection:
        if pid := os.fork():
            return pid
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if _prctl:
                _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if log:
                os.setpgid(0, 0)  # So that all that it starts can be ended with it.
                output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
                os.dup2(output, 1)
                os.dup2(output, 2)
                faulthandler.enable(2, all_threads=False)
            run(connection)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def _can_fork() -> bool:
    """Whether this process has one thread. A fork would wait for any others for ever."""
    started = sys.modules.get("jax._src.xla_bridge")
    if threading.active_count() > 1 or (started and started.backends_are_initialized()):
        return False
    # OpenBLAS and its like end their threads before a fork, and start them again when needed.
    pid = os.fork()
    if not pid:
        os._exit(0)
    reap(pid)
    return len(list(Path("/proc/self/task").glob("*"))) <= 1


def packages_for_forks() -> set[str] | None:
    """Returns the packages that a fork of this process would find loaded, or None if unsafe."""
    return {name.partition(".")[0] for name in sys.modules} if _can_fork() else None


class Forker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.children: set[int] = set()

    def call(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        return function(*args)

    def fork(self, run: Callable[[Connection], None], log: Path) -> int:
        gc.freeze()  # Or a child's collections would copy every page that it shares with us.
        pid = fork(Connection(reduction.recv_handle(self._connection)), run, log)
        self.children.add(pid)
        return pid

    def reap(self, pid: int) -> int:
        self.children.remove(pid)
        return reap(pid)


def serve(descriptor: str, folder: str) -> None:
    connection = Connection(int(descriptor))
    forker = Forker(connection)
    try:
        answer(connection, lambda: forker)
    except BaseException:
        traceback.print_exc()
        raise
    for pid in forker.children:  # Whoever started this was killed, and cannot tidy up.
        kill(pid)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
