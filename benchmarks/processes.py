"""Samples in two JAX processes on this machine, joined by `jax.distributed` over loopback."""

import atexit
import contextlib
import os
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import jax

from .harness import Sampler, Skip, devices, jax_internals
from .harness.errors import MeasurementError

LOOPBACK = "127.0.0.1"
REPLY_SECONDS = 120


def _exit_when_closed(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(1)


def _serve(parent: Connection, start: Callable[..., Callable[[], Any]], *args: Any) -> None:
    try:
        answer = start(*args)
        while True:
            parent.recv()
            parent.send(answer())
    except Skip as skip:
        parent.send(skip)
    except Exception:
        parent.send(MeasurementError(f"a worker process failed:\n{traceback.format_exc()}"))


class Workers:
    """A forked child for each tuple of arguments. None outlives this process, however it ends.

    Each runs `start(*args)` once, and then the function that it returned for every `ask`.
    """

    def __init__(self, start: Callable[..., Callable[[], Any]], *each: tuple[Any, ...]) -> None:
        if jax_internals.backends_are_initialized():
            raise MeasurementError("JAX has started in this process, and cannot survive a fork")
        self._children: dict[Connection, int] = {}
        # Only this process holds the writing end, so the pipe closes when it ends.
        lifeline, self._held = Pipe(duplex=False)
        atexit.register(self.close)
        for args in each:
            ours, theirs = Pipe()
            if (pid := os.fork()) == 0:
                try:
                    self._held.close()
                    threading.Thread(target=_exit_when_closed, args=[lifeline.fileno()]).start()
                    _serve(theirs, start, *args)
                finally:
                    os._exit(1)
            theirs.close()
            self._children[ours] = pid

    def ask(self) -> list[Any]:
        """Every child's answer, in the order of arrival. One failure ends them all."""
        try:
            return self._ask()
        except (EOFError, ConnectionError) as error:
            self.close()
            raise MeasurementError("a worker process died") from error
        except BaseException:
            self.close()
            raise

    def _ask(self) -> list[Any]:
        waiting, answers = list(self._children), []
        if not waiting:
            raise MeasurementError("the worker processes have ended")
        for child in waiting:
            with contextlib.suppress(ConnectionError):  # It may have left its reason to be read.
                child.send(None)
        while waiting:
            ready: list[Any] = wait(waiting, REPLY_SECONDS)
            if not ready:
                raise MeasurementError(f"a worker process was silent for {REPLY_SECONDS} s")
            waiting.remove(ready[0])
            answers.append(ready[0].recv())
            if isinstance(answers[-1], Exception):
                raise answers[-1]
        return answers

    def close(self) -> None:
        pids, self._children = list(self._children.values()), {}
        for pid in pids:
            os.kill(pid, signal.SIGKILL)  # jax.distributed takes SIGTERM for a notice, and goes on.
        for pid in pids:
            os.waitpid(pid, 0)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def _wait_until_listening(port: int) -> None:
    """A client that comes before the coordinator backs off for a second or more."""
    while True:
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK, port)) == 0:
                return
        time.sleep(0.005)


def _join(rank: int, port: int, local_devices: int, build: Callable[[], Sampler]) -> Any:
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]  # gRPC would send even loopback traffic there.
    devices.configure(local_devices)
    # Gloo would listen on the machine's outside address.
    jax.config.update("jax_cpu_collectives_implementation", None)
    if rank:
        _wait_until_listening(port)
    jax.distributed.initialize(
        coordinator_address=f"{LOOPBACK}:{port}",
        coordinator_bind_address=f"{LOOPBACK}:{port}",
        num_processes=2,
        process_id=rank,
        local_device_ids=list(range(rank * local_devices, (rank + 1) * local_devices)),
        cluster_detection_method="deactivate",
    )
    return build().sample


def _look_for_devices(count: int) -> Callable[[], None]:
    if devices.start(count)[0].platform == "tpu":
        raise Skip("one process owns all of a machine's TPUs")
    return lambda: None


class InTwoProcesses:
    """Samples `build()` in two processes at once, and gives the slower one's time.

    Each has half of the devices. Nothing is set up for collectives between CPU processes.
    """

    def __init__(self, build: Callable[[], Sampler], device_count: int) -> None:
        if devices.labelled_platform() != "cpu":
            # From a child, so that this process does not hold the devices.
            scout = Workers(_look_for_devices, (device_count,))
            scout.ask()
            scout.close()
        port = _free_port()
        self.workers = Workers(_join, *[(rank, port, device_count // 2, build) for rank in (0, 1)])

    def sample(self) -> float:
        return max(self.workers.ask())
