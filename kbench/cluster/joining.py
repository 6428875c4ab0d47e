"""Joins the cluster that KBENCH_SCHEDULER or KBENCH_WORKERS names."""

import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import KbenchError
from ..measure.testbed import Testbed
from ..project.log import say
from ..project.project import PoolHardware, Project
from ..project.settings import SCHEDULER, WAIT, WORKERS, Settings
from ..system import cores, hardware
from ..units import counted
from .replay import TaskLog

EXTRA = ("cryptography", "dask", "distributed")
USUAL_WAIT_SECONDS = 60


def log_path(project: Project) -> Path:
    return project.env_dir.resolve().parent / "tasks.json"


def _number(settings: Settings, name: str, kind: type, usual: float) -> Any:
    with contextlib.suppress(ValueError):
        value = kind(settings.get(name) or usual)
        if 0 < value < math.inf:
            return value
    noun = "whole number" if kind is int else "number of seconds"
    raise KbenchError(f"{name} is {settings.get(name)!r}; it must be a {noun} above 0")


def _local_workers(settings: Settings) -> int:
    if settings.get(SCHEDULER):
        raise KbenchError(f"set {SCHEDULER} or {WORKERS}, not both")
    if sys.platform != "linux":
        raise KbenchError("workers need Linux, which can give each its own cores")
    count: int = _number(settings, WORKERS, int, 1)
    devices = hardware.detect(settings.variables).count
    limits = {"core": math.ceil(cores.usable()), "device": devices or count}
    for noun, most in limits.items():
        if count > most:
            raise KbenchError(f"{count} workers need a {noun} each, and this machine has {most}")
    return count


@contextlib.contextmanager
def joined(project: Project) -> Iterator[Testbed]:
    """Yields a testbed whose results are filed under the pool's device and machine."""
    settings = project.settings
    count = _local_workers(settings) if settings.get(WORKERS) else 0
    patience = _number(settings, WAIT, float, USUAL_WAIT_SECONDS)
    try:
        from . import client
    except ImportError as error:
        package = str(error.name).partition(".")[0]
        if package not in EXTRA:
            raise
        raise KbenchError(f"{package} is missing; install kernellib's extra [cluster]") from None
    with client.connected(project, count, patience, TaskLog(log_path(project))) as dispatcher:
        kind, members = dispatcher.pool.kind, list(dispatcher.pool.members.values())
        say(f"The pool has {counted(len(members), 'worker')}, each with {kind}")
        machine = None if dispatcher.is_local else members[0].seat.offer.machine
        pool = PoolHardware(kind.device, kind.share, str(kind), machine)
        yield Testbed(project.with_pool(pool), dispatcher)
