"""The cluster that KBENCH_SCHEDULER or KBENCH_WORKERS names. With neither, Dask is not imported."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asv.machine import Machine

from ..errors import KbenchError
from ..report.progress import notify, say
from ..system import hardware, settings
from ..units import counted
from .replay import TaskLog

if TYPE_CHECKING:
    from .client import Dispatcher

EXTRA = ("cryptography", "dask", "distributed")
USUAL_WAIT_SECONDS = 60

_joined: list["Dispatcher"] = []


def current() -> "Dispatcher | None":
    return _joined[0] if _joined else None


def has_a_scheduler() -> bool:
    return bool(os.environ.get(settings.SCHEDULER))


def log_path(conf: Any) -> Path:
    return Path(conf.env_dir).resolve().parent / "tasks.json"


def _number(name: str, kind: type, usual: float) -> Any:
    with contextlib.suppress(ValueError):
        if 0 < (value := kind(text) if (text := os.environ.get(name)) else usual) < math.inf:
            return value
    noun = "whole number" if kind is int else "number of seconds"
    raise KbenchError(f"{name} is {os.environ[name]!r}; it must be a {noun} above 0")


def _local_workers() -> int:
    if has_a_scheduler():
        raise KbenchError(f"set {settings.SCHEDULER} or {settings.WORKERS}, not both")
    if sys.platform != "linux":
        raise KbenchError("workers need Linux, which can give each its own cores")
    count = _number(settings.WORKERS, int, 1)
    limits = {"core": len(os.sched_getaffinity(0)), "device": hardware.detect().count or count}
    for noun, most in limits.items():
        if count > most:
            raise KbenchError(f"{count} workers need a {noun} each, and this machine has {most}")
    return count


@contextlib.contextmanager
def joined(conf: Any) -> Iterator[None]:
    """Meanwhile, the device and the machine that results are filed under are the pool's."""
    address = os.environ.get(settings.SCHEDULER, "")
    count = _local_workers() if os.environ.get(settings.WORKERS) else 0
    if _joined or not (address or count):
        yield
        return
    patience = _number(settings.WAIT, float, USUAL_WAIT_SECONDS)
    try:
        from . import client
    except ImportError as error:
        if (package := str(error.name).partition(".")[0]) not in EXTRA:
            raise
        raise KbenchError(f"{package} is missing; install kernellib's extra [cluster]") from None
    log = TaskLog(log_path(conf))
    with client.connected(
        address, count, Machine.get_defaults, patience, log, notify
    ) as dispatcher:
        pool = dispatcher.pool
        say(f"The pool has {counted(len(pool.members), 'worker')}, each with {pool.kind}")
        _joined.append(dispatcher)
        try:
            yield
        finally:
            _joined.clear()
