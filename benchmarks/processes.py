"""Samples in two JAX processes on this machine, joined by `jax.distributed` over loopback."""

import atexit
import functools
import os
import socket
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any

import jax

from kbench.harness import Sampler, Skip, devices, jax_internals
from kbench.harness.errors import MeasurementError
from kbench.measure.children import Process
from kbench.model.endings import Ending, Refusal

LOOPBACK = "127.0.0.1"
REPLY_SECONDS = 120


def _start(start: Callable[..., Callable[[], Any]], args: tuple[Any, ...]) -> Callable[[], Any]:
    try:
        return start(*args)
    except Skip as skip:
        raise Refusal("skipped", str(skip)) from None


class Workers:
    """A forked child for each tuple of arguments. None outlives this process, however it ends.

    Each runs `start(*args)` once, and then the function that it returned for every `ask`.
    """

    def __init__(self, start: Callable[..., Callable[[], Any]], *each: tuple[Any, ...]) -> None:
        if jax_internals.backends_are_initialized():
            raise MeasurementError("JAX has started in this process, and cannot survive a fork")
        self._children = [Process.forked(functools.partial(_start, start, args)) for args in each]
        atexit.register(self.close)

    def ask(self) -> list[Any]:
        """Every child's answer, in the order of arrival. If one fails, all are closed."""
        waiting, answers = {child.connection: child for child in self._children}, []
        for child in self._children:
            child.deliver("__call__", ())
        while waiting:
            ready: list[Any] = wait(waiting, REPLY_SECONDS) or list(waiting)
            answer = waiting.pop(ready[0]).receive(0)
            if isinstance(answer, Ending):
                self.close()
                raise (MeasurementError if answer.is_a_failure else Skip)(answer.cause)
            answers.append(answer)
        return answers

    def close(self) -> None:
        for child in self._children:
            child.close()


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
    if devices.labelled_platform() == "tpu" or devices.start(count)[0].platform == "tpu":
        raise Skip("one process owns all of a machine's TPUs")
    return lambda: None


class InTwoProcesses:
    """Samples `build()` in two processes at once, and gives the slower one's time.

    Each has half of the devices. Nothing is set up for collectives between CPU processes.
    """

    def __init__(self, build: Callable[[], Sampler], device_count: int) -> None:
        if devices.labelled_platform() != "cpu":
            # Look for devices in a child, so that this process does not hold them.
            scout = Workers(_look_for_devices, (device_count,))
            scout.ask()
            scout.close()
        port = _free_port()
        self.workers = Workers(_join, *[(rank, port, device_count // 2, build) for rank in (0, 1)])

    def sample(self) -> float:
        return max(self.workers.ask())
