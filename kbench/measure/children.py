"""The parent's end of a connection to a child process, which ends with whoever started it.

A request is a method of the protocol that the child follows, so its arguments and its answer are
checked as those of any call are. Only the method's name travels.
"""

import abc
import contextlib
import dataclasses
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing import reduction
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from ..errors import KbenchError
from ..model.endings import FAILED, Ending
from ..system import ignored, sweeper
from ..system.processes import KBENCH, ending, kill, prepend, reap
from ..worker import serving

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")
SERVER_SECONDS = 600


LAST_WORDS = 2000


def _last_words(output: str) -> str:
    """Python's report of a crash begins with the place of the crash, so its start is kept."""
    before, crash, report = output.partition("Fatal Python error")
    return before[-LAST_WORDS:] + crash + report.partition("\nExtension modules:")[0][:LAST_WORDS]


@dataclasses.dataclass(frozen=True)
class Pending(Generic[Answer]):
    """A request that has been sent. A child answers its requests in order."""

    child: "Child"

    def result(self, timeout: float | None) -> Answer | Ending:
        answer: Answer | Ending = self.child.receive(timeout)
        return answer


class Child(abc.ABC):
    """Something that answers requests."""

    @abc.abstractmethod
    def deliver(self, method: str, args: Sequence[Any]) -> None: ...

    @abc.abstractmethod
    def receive(self, timeout: float | None) -> Any:
        """Returns the next answer, or an Ending."""

    def send(
        self,
        request: Callable[Concatenate[Any, Arguments], Answer],
        *args: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Pending[Answer]:
        assert not keywords
        self.deliver(request.__name__, args)
        return Pending(self)

    def ask(
        self,
        timeout: float | None,
        request: Callable[Concatenate[Any, Arguments], Answer],
        *args: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Answer | Ending:
        return self.send(request, *args, **keywords).result(timeout)

    def output(self) -> str:
        """Returns what it has printed since this was last asked."""
        return ""

    def close(self) -> int | None:
        """Ends it and all that it started, and returns its exit code, if that is known."""
        return 0


class Refusing(Child):
    """Stands for a child that may not start, and fails every request with the cause."""

    def __init__(self, cause: str) -> None:
        self._ending = Ending(FAILED, cause)

    def deliver(self, method: str, args: Sequence[Any]) -> None:
        return None

    def receive(self, timeout: float | None) -> Ending:
        return self._ending


class Process(Child):
    """Once it has died or been silent for too long, every request gets that as its ending."""

    def __init__(
        self,
        connection: Connection,
        pid: int,
        end: Callable[[], int | None],
        log: Path | None = None,
    ) -> None:
        self.connection, self.pid, self._end, self._log = connection, pid, end, log
        self._ending = Ending(FAILED, "the process has ended")
        self._bytes_read = 0
        # Files that the suite has and this machine lacks. A failure that names one says so.
        self.left_behind: Sequence[Path] = ()

    @classmethod
    def forked(cls, start: Callable[[], object]) -> "Process":
        """Returns a fork of this process, whose requests go to `start()`."""
        ours, theirs = Pipe()
        os.register_at_fork(after_in_child=ours.close)
        pid = serving.fork(theirs, functools.partial(serving.answer, start=start))
        return cls(ours, pid, functools.partial(reap, pid))

    def deliver(self, method: str, args: Sequence[Any]) -> None:
        with contextlib.suppress(OSError):  # `receive` reports it.
            self.connection.send((method, args))

    def receive(self, timeout: float | None) -> Any:
        if self.connection.closed:
            return self._ending
        try:
            if not self.connection.poll(timeout):
                self.close()
                self._ending = Ending(FAILED, "the process timed out")
                return self._ending
            answer = self.connection.recv()
        except (EOFError, ConnectionError):
            self._ending = self._death()
            return self._ending
        if isinstance(answer, Ending) and answer.is_a_failure:
            return Ending(FAILED, ignored.explained(self.left_behind, answer.cause))
        return answer

    def _death(self) -> Ending:
        last_words = _last_words(self.output())
        code = self.close()
        if code is None:  # It died with its server, which runs no commit's code.
            raise KbenchError("the fork server was killed; is memory short?") from None
        return Ending(FAILED, f"{last_words}\n{ending(code)}".strip())

    def output(self) -> str:
        if not (self._log and self._log.exists()):
            return ""
        unread = self._log.read_bytes()[self._bytes_read :]
        self._bytes_read += len(unread)
        return unread.decode(errors="replace")

    def close(self) -> int | None:
        if self.connection.closed:
            return 0
        code = self._end()
        self.connection.close()
        if self._log:
            self._log.unlink(missing_ok=True)
        return code


@contextlib.contextmanager
def _importable(parent: str | None, *packages: Path) -> Iterator[Path]:
    """Yields a folder for PYTHONPATH that holds the running kbench and `packages` alone."""
    folder = Path(tempfile.mkdtemp(prefix="kbench-", dir=parent))
    try:
        for package in (KBENCH, *packages):
            (folder / package.name).symlink_to(package.resolve())
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class Server(Process):
    """A new interpreter. It runs functions, and starts children of its own."""

    def __init__(self, python: str, variables: Mapping[str, str], *packages: Path) -> None:
        self._cleanup = contextlib.ExitStack()
        self.folder = self._cleanup.enter_context(
            _importable(variables.get(sweeper.MARK) or None, *packages)
        )
        self._forks = 0
        ours, theirs = Pipe()
        log = self.folder / "server.log"
        program = f"import sys, {serving.__name__} as serving; serving.serve(*sys.argv[1:])"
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
        super().__init__(ours, self._process.pid, self._kill, log)

    def _kill(self) -> int:
        with self._cleanup:
            kill(self.pid)
            return self._process.wait()

    def start_call(
        self,
        function: Callable[Arguments, Answer],
        *args: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Pending[Answer]:
        assert not keywords
        return self.send(serving.Forker.call, function, args)

    def call(
        self,
        timeout: float | None,
        function: Callable[Arguments, Answer],
        *args: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Answer | Ending:
        return self.start_call(function, *args, **keywords).result(timeout)

    def fork(self, start: Callable[[], object]) -> Process:
        """Returns a fork of the server, whose requests go to `start()`."""
        return self._child(functools.partial(serving.answer, start=start))

    def spawn(
        self, python: str, variables: Mapping[str, str], start: Callable[[], object]
    ) -> Process:
        """Returns the same in a new interpreter. Its peak of memory starts at the server's."""
        variables = {**variables, "PYTHONPATH": prepend(self.folder, variables.get("PYTHONPATH"))}
        child = self._child(functools.partial(serving.become, python, variables))
        with contextlib.suppress(OSError):  # `receive` reports it.
            child.connection.send(start)
        return child

    def _child(self, run: Callable[[Connection], None]) -> Process:
        self._forks += 1
        log = self.folder / f"{self._forks:08}.log"
        ours, theirs = Pipe()
        forking = self.send(serving.Forker.fork, run, log)
        with theirs, contextlib.suppress(OSError):
            reduction.send_handle(self.connection, theirs.fileno(), self.pid)
        pid = forking.result(SERVER_SECONDS)
        if isinstance(pid, Ending):
            raise KbenchError(f"the fork server failed: {pid.cause.splitlines()[-1]}")
        return Process(ours, pid, functools.partial(self._end_child, pid), log)

    def _end_child(self, pid: int) -> int | None:
        kill(pid)
        code = self.ask(SERVER_SECONDS, serving.Forker.reap, pid)
        return None if isinstance(code, Ending) else code
