"""Starts JAX on the device that the results are labelled with, and on no other."""

import contextlib
import functools
import importlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp

from ..system import hardware
from . import jax_internals, memory
from .errors import MeasurementError, Skip

_IMPORTED_BY = os.getpid()
_started_by: int | None = None
startup_seconds = 0.0

# JAX imports these on first use, which every fork would repeat.
for _module in ("jax.experimental.multihost_utils", "jax.extend", "jaxlib.mlir.dialects.mhlo"):
    with contextlib.suppress(ImportError):
        importlib.import_module(_module)

# Several times the largest L2 cache of a current GPU.
EVICTION_BYTES = 512 << 20
GRAPHS_WHILE_PROFILING = "xla_enable_command_buffers_during_profiling"


def labelled_platform() -> str | None:
    """The platform that results will be filed under, known without starting JAX. None: JAX's."""
    platform = os.environ.get("KBENCH_DEVICE") or None
    if platform is not None and platform not in hardware.PLATFORMS:
        raise MeasurementError(f"KBENCH_DEVICE is {platform!r}; it must be cpu, gpu, rocm or tpu")
    return platform


def _started_platform() -> str:
    """JAX calls both makers' cards a gpu."""
    global _started_by
    if not jax_internals.backends_are_initialized():
        _started_by = os.getpid()
    client = jax.devices()[0].client
    return "rocm" if "rocm" in client.platform_version.lower() else client.platform


def platform() -> str:
    return labelled_platform() or _started_platform()


def _with_graphs_while_profiling(flags: str) -> str:
    """XLA would launch each kernel alone under the profiler, and so add gaps to a device time."""
    if flags.strip() and not flags.lstrip().startswith("--"):  # Then it names a file of flags.
        flags = Path(flags).read_text()
    return flags if GRAPHS_WHILE_PROFILING in flags else f"--{GRAPHS_WHILE_PROFILING}=true {flags}"


def configure(count: int = 1) -> None:
    """Sets JAX up for measuring, with `count` virtual devices on a CPU, but does not start it."""
    pinned = os.environ.get("KBENCH_PINNED_JAX")
    if pinned and pinned != jax.__version__:
        raise MeasurementError(f"results would say JAX {pinned}, but {jax.__version__} is running")
    jax.config.update("jax_enable_compilation_cache", False)
    memory.steady_allocator()
    if jax_internals.backends_are_initialized():
        if os.getpid() not in (_IMPORTED_BY, _started_by):
            raise MeasurementError("an import started a JAX back end, which cannot survive a fork")
        return
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if labelled := labelled_platform():
        if labelled in ("gpu", "rocm"):
            os.environ["XLA_FLAGS"] = _with_graphs_while_profiling(os.environ.get("XLA_FLAGS", ""))
        backends = dict.fromkeys([hardware.BACKENDS[labelled], "cpu"])
        jax.config.update("jax_platforms", ",".join(backends))
    jax.config.update("jax_num_cpu_devices", count if labelled in (None, "cpu") else 1)


def start(count: int = 1) -> list[jax.Device]:
    """Starts JAX and returns `count` devices. On an accelerator only real ones count."""
    global _started_by, startup_seconds
    labelled = hardware.Device("", os.environ.get("KBENCH_DEVICE_MODEL", "")).count
    cores_of_a_chip = 2 if labelled_platform() == "tpu" else 1  # At most.
    if labelled and count > labelled * cores_of_a_chip:
        raise Skip(f"needs {count} devices, and this machine has {labelled}")
    configure(count)
    _started_by, began = os.getpid(), time.monotonic()
    try:
        devices = jax.devices()
    except (RuntimeError, AssertionError) as error:  # The second, when it finds no such card.
        raise MeasurementError(
            f"JAX cannot start on the {labelled_platform() or 'device'} ({error}); "
            f"install its plugin or mend the driver, {hardware.USE_THE_CPU}"
        ) from None
    startup_seconds += time.monotonic() - began
    if _started_platform() != platform():
        raise MeasurementError(
            f"results would say {platform()}, but JAX started on {_started_platform()}; "
            f"mend the driver, {hardware.USE_THE_CPU}"
        )
    if len(devices) < count:
        raise Skip(f"needs {count} devices, and this machine has {len(devices)}")
    return devices[:count]


def require_accelerator() -> None:
    if platform() == "cpu":
        raise Skip("needs a GPU or a TPU")


def large_enabled() -> bool:
    switch = os.environ.get("KBENCH_LARGE", "")
    if switch not in ("", "0", "1"):
        raise MeasurementError(f"KBENCH_LARGE is {switch!r}; it must be 0 or 1")
    return switch == "1" if switch else platform() != "cpu"


def require_large() -> None:
    if not large_enabled():
        raise Skip("a large case; KBENCH_LARGE=1 runs it")


@functools.cache
def cache_evictor() -> Callable[[], None] | None:
    """On a GPU, a function that pushes everything else out of the L2 cache.

    It only reads: lines that it had written would be written back during the timed call.
    """
    if platform() not in ("gpu", "rocm"):
        return None
    read, scratch = jax.jit(jnp.max), jnp.zeros(EVICTION_BYTES // 4, jnp.int32)

    def evict() -> None:
        read(scratch).block_until_ready()

    evict()
    return evict
