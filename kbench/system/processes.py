"""Child processes that answer requests, and that end with whoever started them.

A request names a method of the child's own object. A `Server` is a new interpreter, and can fork.
"""

import contextlib
import ctypes
import dataclasses
import faulthandler
import functools
import gc
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing import reduction
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from ..errors import KbenchError
from . import sweeper

KBENCH = Path(__file__).resolve().parents[1]
SERVER_SECONDS = 600
LAST_WORDS = 2000

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


@dataclasses.dataclass(frozen=True)
class Reply:
    status: str  # ok, failed, or that of a Refusal
    value: Any = None

    @property
    def ok(self) -> bool:
        return self.status == "ok"


class Refusal(BaseException):
    """Ends a request with this status and cause, past any `except Exception` on the way."""


def _answer(connection: Connection, start: Callable[[], Any]) -> None:
    os.register_at_fork(after_in_child=connection.close)  # Or a fork would hide this one's death.
    target = functools.cache(start)
    while True:
        try:
            method, *args = connection.recv()
        except (EOFError, ConnectionError):
            return
        try:
            reply = Reply("ok", getattr(target(), method)(*args))
        except Refusal as refusal:
            reply = Reply(*refusal.args)
        except Exception:
            reply = Reply("failed", traceback.format_exc())
        sys.stdout.flush()
        with contextlib.suppress(ConnectionError):
            connection.send(reply)


def _answer_as_told(descriptor: str) -> None:
    """In a new interpreter, whose first message says how to make its object."""
    os.set_inheritable(int(descriptor), False)
    faulthandler.enable(2, all_threads=False)
    connection = Connection(int(descriptor))
    _answer(connection, connection.recv())


def _become(python: str, variables: Mapping[str, str], connection: Connection) -> None:
    os.set_inheritable(connection.fileno(), True)
    program = f"import sys, {__name__} as processes; processes._answer_as_told(sys.argv[1])"
    os.execve(python, [python, "-P", "-c", program, str(connection.fileno())], variables)


def _fork(
    connection: Connection, run: Callable[[Connection], None], log: Path | None = None
) -> int:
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
    _reap(os.fork() or os._exit(0))
    return len(list(Path("/proc/self/task").glob("*"))) <= 1


def packages_for_forks() -> set[str] | None:
    """The packages that a fork of this process would find loaded. None: it cannot fork."""
    return {name.partition(".")[0] for name in sys.modules} if _can_fork() else None


def kill(pid: int) -> None:
    for send in (os.killpg, os.kill):  # SIGKILL: jax.distributed takes SIGTERM for a notice.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            send(pid, signal.SIGKILL)


def _reap(pid: int) -> int:
    kill(pid)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def ending(code: int) -> str:
    how = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    return f"the process {how}"


def _last_words(output: str) -> str:
    """Python's report of a crash begins with the place of the crash, so its start is kept."""
    before, crash, report = output.partition("Fatal Python error")
    return before[-LAST_WORDS:] + crash + report.partition("\nExtension modules:")[0][:LAST_WORDS]


class Child:
    """Once it has died or been silent for too long, every request gets that as its reply."""

    def __init__(
        self,
        connection: Connection,
        pid: int,
        reap: Callable[[], int | None],
        log: Path | None = None,
    ) -> None:
        self.connection, self.pid, self._reap, self._log = connection, pid, reap, log
        self._ending = Reply("failed", "the process has ended")
        self._read = 0
        self.explain: Callable[[str], str] = str  # May add to the text of a failure.

    @classmethod
    def refusing(cls, cause: str) -> "Child":
        """Returns a child that was never started, and fails every request with the cause."""
        ours, theirs = Pipe()
        ours.close()
        theirs.close()
        child = cls(ours, 0, lambda: 0)
        child._ending = Reply("failed", cause)
        return child

    @classmethod
    def forked(cls, start: Callable[[], Any]) -> "Child":
        """A fork of this process, whose object is `start()`."""
        ours, theirs = Pipe()
        os.register_at_fork(after_in_child=ours.close)
        pid = _fork(theirs, functools.partial(_answer, start=start))
        return cls(ours, pid, functools.partial(_reap, pid))

    def send(self, *request: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` reports it.
            self.connection.send(request)

    def receive(self, timeout: float | None) -> Reply:
        if self.connection.closed:
            return self._ending
        try:
            if self.connection.poll(timeout):
                reply = self.connection.recv()
                is_a_failure = reply.status == "failed"
                return Reply("failed", self.explain(reply.value)) if is_a_failure else reply
            self.close()
            self._ending = Reply("failed", "the process timed out")
        except (EOFError, ConnectionError):
            last_words, code = _last_words(self.output()), self.close()
            if code is None:  # It died with its server, which runs no commit's code.
                raise KbenchError("the fork server was killed; is memory short?") from None
            self._ending = Reply("failed", f"{last_words}\n{ending(code)}".strip())
        return self._ending

    def ask(self, timeout: float | None, *request: Any) -> Reply:
        self.send(*request)
        return self.receive(timeout)

    def output(self) -> str:
        """What it has printed since this was last asked."""
        if not (self._log and self._log.exists()):
            return ""
        new = self._log.read_bytes()[self._read :]
        self._read += len(new)
        return new.decode(errors="replace")

    def close(self) -> int | None:
        """Ends it and all that it started, and returns its exit code, if that is known."""
        if self.connection.closed:
            return 0
        code = self._reap()
        self.connection.close()
        if self._log:
            self._log.unlink(missing_ok=True)
        return code


@contextlib.contextmanager
def _importable(parent: str | None, *packages: Path) -> Iterator[Path]:
    """A folder for PYTHONPATH that holds the running kbench and `packages`, but no neighbour."""
    folder = Path(tempfile.mkdtemp(prefix="kbench-", dir=parent))
    try:
        for package in (KBENCH, *packages):
            (folder / package.name).symlink_to(package.resolve())
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def prepend(folder: Path, paths: str | None) -> str:
    return os.pathsep.join(filter(None, [str(folder), paths]))


class _Forker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.children: set[int] = set()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def fork(self, run: Callable[[Connection], None], log: Path) -> int:
        gc.freeze()  # Or a child's collections would copy every page that it shares with us.
        pid = _fork(Connection(reduction.recv_handle(self._connection)), run, log)
        self.children.add(pid)
        return pid

    def reap(self, pid: int) -> int:
        self.children.remove(pid)
        return _reap(pid)


def serve(descriptor: str, folder: str) -> None:
    connection = Connection(int(descriptor))
    forker = _Forker(connection)
    try:
        _answer(connection, lambda: forker)
    except BaseException:
        traceback.print_exc()
        raise
    for pid in forker.children:  # Whoever started this was killed, and cannot tidy up.
        kill(pid)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


class Server(Child):
    """A new interpreter. `ask(seconds, "call", function, *args)` runs a function in it."""

    def __init__(self, python: str, variables: Mapping[str, str], *packages: Path) -> None:
        self._cleanup = contextlib.ExitStack()
        self.folder = self._cleanup.enter_context(
            _importable(variables.get(sweeper.MARK) or None, *packages)
        )
        self._forks = 0
        ours, theirs = Pipe()
        log = self.folder / "server.log"
        program = f"import sys, {__name__} as processes; processes.serve(*sys.argv[1:])"
        with theirs, log.open("ab") as output:
            self._process = subprocess.Popen(
                [python, "-P", "-c", program, str(theirs.fileno()), self.folder],
                env={**variables, "PYTHONPATH": prepend(self.folder, variables.get("PYTHONPATH"))},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        super().__init__(ours, self._process.pid, self._end, log)

    def _end(self) -> int:
        with self._cleanup:
            kill(self.pid)
            return self._process.wait()

    def fork(self, start: Callable[[], Any]) -> Child:
        """A child of the server, whose object is `start()`."""
        return self._child(functools.partial(_answer, start=start))

    def spawn(self, python: str, variables: Mapping[str, str], start: Callable[[], Any]) -> Child:
        """The same in a new interpreter. Its peak of memory starts at the server's."""
        variables = {**variables, "PYTHONPATH": prepend(self.folder, variables.get("PYTHONPATH"))}
        child = self._child(functools.partial(_become, python, variables))
        with contextlib.suppress(OSError):  # `receive` reports it.
            child.connection.send(start)
        return child

    def _child(self, run: Callable[[Connection], None]) -> Child:
        self._forks += 1
        log = self.folder / f"{self._forks:08}.log"
        ours, theirs = Pipe()
        with theirs, contextlib.suppress(OSError):
            self.send("fork", run, log)
            reduction.send_handle(self.connection, theirs.fileno(), self.pid)
        if not (reply := self.receive(SERVER_SECONDS)).ok:
            raise KbenchError(f"the fork server failed: {reply.value.splitlines()[-1]}")

        def reap() -> int | None:
            kill(reply.value)
            reaped = self.ask(SERVER_SECONDS, "reap", reply.value)
            return reaped.value if reaped.ok else None

        return Child(ours, reply.value, reap, log)
