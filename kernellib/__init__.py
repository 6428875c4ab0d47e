"""JAX kernels for CPU, GPU and TPU."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from kernellib import sparse
from kernellib.backends.errors import UnsupportedError
from kernellib.backends.explain import explain, store_tuning
from kernellib.backends.modes import debug_checks, interpret
from kernellib.backends.native.ffi import native_targets, scratch_bytes
from kernellib.backends.selection import Choice
from kernellib.ops.argreduce.api import argmax, argmin
from kernellib.ops.paged_attention.api import paged_attention
from kernellib.ops.paged_kv.api import paged_write, paged_write_slots, prepare_paged_write
from kernellib.ops.rope.api import rope
from kernellib.ops.segmented_matmul.api import (
    grouped_matmul,
    prepare_grouped_matmul,
    segmented_matmul,
)
from kernellib.ops.segmented_matmul.prepared import PreparedWeights
from kernellib.ops.top_k.api import top_k

if not _TYPE_CHECKING:  # A type checker takes every name for exported.
    __all__ = [
        name for name in dir() if not name.startswith("_") and name not in ("backends", "ops")
    ]
