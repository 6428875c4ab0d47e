"""JAX kernels for CPU, GPU and TPU."""

from kernellib import sparse
from kernellib.backends.errors import UnsupportedError
from kernellib.backends.explain import explain, store_tuning
from kernellib.backends.ffi import native_targets, scratch_bytes
from kernellib.backends.modes import debug_checks, interpret
from kernellib.backends.selection import Choice
from kernellib.ops.argreduce.api import argmax, argmin
from kernellib.ops.paged_kv.api import paged_write, paged_write_slots, prepare_paged_write
from kernellib.ops.rope.api import rope
from kernellib.ops.segmented_matmul.api import grouped_matmul, segmented_matmul

__all__ = [
    "Choice",
    "UnsupportedError",
    "argmax",
    "argmin",
    "debug_checks",
    "explain",
    "grouped_matmul",
    "interpret",
    "native_targets",
    "paged_write",
    "paged_write_slots",
    "prepare_paged_write",
    "rope",
    "scratch_bytes",
    "segmented_matmul",
    "sparse",
    "store_tuning",
]
