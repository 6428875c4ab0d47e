"""Connects to a scheduler, or starts one. A scheduler runs any code that it is sent."""

import contextlib
import logging
import sys
import tempfile
import urllib.parse
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import cryptography  # noqa: F401  Dask would miss it only in another process.
import dask.config
import distributed

from ..errors import KbenchError
from ..measure.children import SERVER_SECONDS, Server
from ..model.endings import Ending
from ..project.settings import Settings
from ..system import locks

CONNECT_SECONDS = 10
LOCAL_SETTINGS: dict[str, Any] = {
    # A scheduler and a worker always serve HTTP, to any user of the host. This leaves it empty.
    "scheduler.http.routes": [],
    "worker.http.routes": [],
    "nanny.pre-spawn-environ": {},
    # These would wake many times a second, on the cores that measure.
    "worker.profile.enabled": False,
    "admin.tick.interval": "1s",
    "admin.system-monitor.interval": "10s",
    "admin.system-monitor.gil.enabled": False,
}

_running: list[Any] = []


def _parts(address: str) -> urllib.parse.SplitResult:
    return urllib.parse.urlsplit(address if "://" in address else f"tcp://{address}")


def is_safe(address: str) -> bool:
    """Whether it takes only those who have its certificates. Loopback is open to every user."""
    return _parts(address).scheme == "tls"


@contextlib.contextmanager
def to_scheduler(address: str, security: Any = None) -> Iterator[Any]:
    """A Dask client. Its certificates come from Dask's configuration."""
    for library in ("distributed", "tornado.application"):  # We say what matters in a line.
        logging.getLogger(library).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "Sending large graph")  # A task carries its parcels.
    try:
        if not _parts(address).port:
            raise KbenchError(f"{address} has no port; write it as tls://127.0.0.1:8786")
        if not is_safe(address):
            raise KbenchError(
                f"the scheduler at {address} needs Dask's TLS, or anyone who can reach it could "
                "run code on its workers; see docs/cluster.md, or use --workers on one machine"
            )
        security = security or distributed.Security()
        if not (security.tls_ca_file and security.tls_client_cert):
            raise KbenchError(
                f"{address} needs certificates; set distributed.comm.tls.ca-file, .client.cert "
                "and .client.key in Dask's configuration"
            )
        options = {"timeout": CONNECT_SECONDS, "security": security, "set_as_default": False}
        client = distributed.Client(address, **options)
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error.__cause__ or error).rpartition(">: ")[2] or "no answer"
        raise KbenchError(f"cannot reach the scheduler at {address}: {cause}") from None
    try:
        yield client
    finally:
        with contextlib.suppress(OSError):
            client.close(timeout=CONNECT_SECONDS)


@contextlib.contextmanager
def to_ourselves(client: Any, notify: Callable[[str], None]) -> Iterator[None]:
    """Runs take turns on a cluster. Dask frees the lock of a killed client within a minute."""
    lock = distributed.Lock("kbench", scheduler_rpc=client.scheduler, loop=client.loop)
    if not lock.acquire(blocking=False):
        notify("Waiting for another benchmark run on this cluster to finish")
        lock.acquire()
    try:
        yield
    finally:
        with contextlib.suppress(Exception):  # The scheduler may have gone.
            if client.status == "running":
                lock.release()


def _start(count: int) -> tuple[str, Any]:
    dask.config.set({f"distributed.{key}": value for key, value in LOCAL_SETTINGS.items()})
    security, loopback = distributed.Security.temporary(), "127.0.0.1"
    cluster = distributed.LocalCluster(
        n_workers=count,
        threads_per_worker=1,
        memory_limit=0,
        host=loopback,
        security=security,
        dashboard_address=f"{loopback}:0",
        scheduler_kwargs={"dashboard": False},
    )
    _running.append(cluster)
    return cluster.scheduler_address, security


@contextlib.contextmanager
def to_new_cluster(count: int, settings: Settings) -> Iterator[Any]:
    """Its certificate is made for this run and kept in memory, which shuts other users out.

    It has a process of its own, since a nanny changes the variables of the one that it is in.
    """
    with tempfile.NamedTemporaryFile() as lock:  # The client holds the machine's, for all of them.
        variables = {
            name: value
            for name, value in settings.variables.items()
            if not name.startswith("DASK_")
        }
        server = Server(sys.executable, variables | {locks.LOCK: lock.name})
        with contextlib.closing(server):
            started = server.call(SERVER_SECONDS, _start, count)
            if isinstance(started, Ending):
                cause = started.cause.splitlines()[-1]
                raise KbenchError(f"the local cluster did not start: {cause}")
            with to_scheduler(*started) as client:
                yield client
