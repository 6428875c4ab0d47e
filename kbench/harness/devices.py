"""Starts JAX on the device that the results are labelled with, and on no other."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp

from . import jax_internals, memory
from .errors import MeasurementError, Skip

_JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}
_IMPORTED_BY = os.getpid()
_started_by: int | None = None

# JAX imports these on first use, which every fork would repeat.
for _module in ("jax.experimental.multihost_utils", "jax.extend", "jaxlib.mlir.dialects.mhlo"):
    with contextlib.suppress(ImportError):
        importlib.import_module(_module)

# Several times the largest L2 cache of a current GPU.
EVICTION_BYTES = 512 << 20


def labelled_platform() -> str | None:
    """The platform that results will be filed under, known without starting JAX. None: JAX's."""
    platform = os.environ.get("KBENCH_DEVICE") or None
    if platform is not None and platform not in _JAX_PLATFORMS:
        raise MeasurementError(f"KBENCH_DEVICE is {platform!r}; it must be cpu, gpu or tpu")
    return platform


def platform() -> str:
    return labelled_platform() or jax.default_backend()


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
        jax.config.update("jax_platforms", _JAX_PLATFORMS[labelled])
    jax.config.update("jax_num_cpu_devices", count if labelled in (None, "cpu") else 1)


def start(count: int = 1) -> list[jax.Device]:
    """Starts JAX and returns `count` devices. On an accelerator only real ones count."""
    global _started_by
    configure(count)
    _started_by = os.getpid()
    devices = jax.devices()
    if devices[0].platform != platform():
        raise MeasurementError(
            f"results would say {platform()}, but JAX started on {devices[0].platform}; "
            "mend the driver, or set KBENCH_DEVICE=cpu to measure the CPU"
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
    """On a GPU, a function that pushes everything else out of the L2 cache."""
    if platform() != "gpu":
        return None
    overwrite = jax.jit(lambda scratch: scratch + 1, donate_argnums=0)
    scratch = jnp.zeros(EVICTION_BYTES // 4, jnp.int32)

    def evict() -> None:
        nonlocal scratch
        scratch = overwrite(scratch).block_until_ready()

    evict()
    return evict
