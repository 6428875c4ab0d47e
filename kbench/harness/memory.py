"""What a call needs of memory, apart from the process around it."""

import contextlib
import ctypes
import gc
import os
from pathlib import Path

import jax

from .errors import Skip

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
# glibc's own limit. A larger block comes fresh from the system each time, in any program.
LARGEST_REUSED_BYTES = 32 << 20


def steady_allocator(largest_reused_bytes: int = LARGEST_REUSED_BYTES) -> None:
    """Pins glibc's malloc where its own tuning ends up at best, unless the user has tuned it.

    Left alone, some processes give a freed 16 MB result back to the system after every call and
    others keep it, so identical code reads 0.5 ms in one and 7 ms in the next.
    """
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if not tuned and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, largest_reused_bytes)
        mallopt(_M_TOP_PAD, largest_reused_bytes)
        mallopt(_M_TRIM_THRESHOLD, 2 * largest_reused_bytes)
        if largest_reused_bytes < LARGEST_REUSED_BYTES:
            _return_free_memory()  # Or what an earlier setting kept would serve larger blocks.


def _return_free_memory() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def call_bytes(compiled: jax.stages.Compiled) -> int:
    """The compiler's temporaries, and the outputs that do not reuse a donated argument."""
    analysis = compiled.memory_analysis()
    if analysis is None:
        raise Skip("this back end gives no memory analysis")
    fresh_outputs = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    return int(analysis.temp_size_in_bytes + fresh_outputs)


def device_peak_bytes(device: jax.Device) -> int:
    """The most that this process has ever held on the device. It cannot be reset."""
    statistics = device.memory_stats() or {}
    if "peak_bytes_in_use" not in statistics:
        raise Skip(f"this {device.platform} device reports no peak memory")
    return int(statistics["peak_bytes_in_use"])


def forget_host_peak() -> None:
    """On Linux, restarts the peak that `peakmem_` reads, so that set-up cannot hide the call."""
    gc.collect()  # JAX lets go of host buffers at a collection.
    # Freed memory that malloc holds on to would absorb the call's allocations unseen.
    _return_free_memory()
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
