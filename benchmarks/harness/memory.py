"""What a call needs of memory, apart from the process around it."""

import contextlib
import ctypes
import gc
from pathlib import Path

import jax

from .errors import Skip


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
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
