"""kbench's end of a fork server (worker.py)."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

WORKER = Path(__file__).with_name("worker.py")
IMPORT_SECONDS, LEAVE_SECONDS = 600, 60


@dataclasses.dataclass(frozen=True)
class Side:
    """A or B: a Python, and the variables under which it imports that side's library."""

    title: str
    python: str
    variables: Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class Reply:
    status: str  # ok, skipped or failed
    value: Any = None


class Server:
    """A new interpreter that imports the suite, and has at most one child at a time."""

    def __init__(self, side: Side, suite: Path, modules: Sequence[str], hash_seed: int) -> None:
        self._command = [str(suite), *modules]
        self._python = side.python
        self._variables = {"PYTHONHASHSEED": str(hash_seed), **side.variables}
        self._start()

    def _start(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="kbench-compare-")
        self._log = Path(self._folder.name, "output.log")
        self._connection, theirs = multiprocessing.Pipe()
        with theirs, self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [self._python, "-P", str(WORKER), str(theirs.fileno()), *self._command],
                env=self._variables,
                cwd=self._folder.name,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._imported: Reply | None = None
        self._has_child = False

    def imported(self) -> Reply:
        """Waits for the import. Its value is asv's list of benchmarks, if no module was named."""
        if self._imported is None:
            self._imported = self.receive(IMPORT_SECONDS)
        return self._imported

    def send(self, *request: Any) -> None:
        """Asks the child, which is forked if there is none."""
        if self._connection.closed and self.imported().status == "ok":
            self._start()
        if self.imported().status != "ok":
            return
        with contextlib.suppress(ConnectionError):  # `receive` reports it.
            if not self._has_child:
                os.truncate(self._log, 0)
                self._connection.send(("fork",))
                self._has_child = True
            self._connection.send(request)

    def has_answered(self) -> bool:
        return self._connection.poll()

    def receive(self, timeout: float) -> Reply:
        if self._imported and self._imported.status != "ok":
            return self._imported
        try:
            if not self._connection.poll(timeout):
                self.close()
                return Reply("failed", f"no answer within {timeout:g} s")
            status, value = self._connection.recv()
        except (EOFError, ConnectionError):
            death = self._death(self._process.wait())
            self.close()
            return death
        if status == "ended":
            self._has_child = False
            return self._death(value)
        return Reply(status, value)

    def _death(self, code: int) -> Reply:
        how = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        last_words = self._log.read_bytes()[-2000:].decode(errors="replace")
        return Reply("failed", f"{last_words}\nthe process {how}".strip())

    def end_child(self) -> None:
        if self._has_child:
            self.send("leave")
            self.receive(LEAVE_SECONDS)

    def close(self) -> None:
        """Ends the server and all that it started. A later `send` starts another."""
        if self._connection.closed:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()
        self._folder.cleanup()
        self._has_child = False
