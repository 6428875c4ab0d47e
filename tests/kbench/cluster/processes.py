"""A real Dask scheduler and real workers on loopback, each worker with folders of its own."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import psutil

from tests.kbench.scratch import ROOT


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def measuring_in(folder):
    """The processes that kbench has started for a run whose temporary files are in the folder."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("KBENCH_RUN", "").startswith(str(folder)):
                found.append(process)
    return found


class Cluster:
    def __init__(self, folder, variables):
        self.folder, self._variables = folder, variables | {"PYTHONPATH": str(ROOT)}
        self.address, self.workers, self._started = f"tls://127.0.0.1:{free_port()}", [], []
        folder.mkdir()

    def _dask(self, name, *args, **variables):
        (home := self.folder / name).mkdir()
        quiet = ["--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        with (home / "log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *args, *quiet],
                cwd=home,
                env=self._variables | {"HOME": str(home), "TMPDIR": str(home)} | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        process.home = home
        self._started.append(process)
        return process

    def start(self):
        self.scheduler = self._dask("scheduler", "scheduler", f"--host={self.address}")
        wait_until(lambda: "Scheduler at" in (self.scheduler.home / "log").read_text())

    def add_workers(self, *variables, nanny=False):
        """One for each table of variables."""
        flags = [self.address, "--nthreads=1", "--nanny" if nanny else "--no-nanny"]
        new = [
            self._dask(f"worker {number}", "worker", *flags, **own)
            for number, own in enumerate(variables, len(self.workers))
        ]
        self.workers += new
        wait_until(lambda: all("Registered to" in (x.home / "log").read_text() for x in new))
        return new

    def close(self):
        for process in self._started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
