"""Paged attention on the CPU."""

import jax
import numpy as np

from kernellib.backends import checks
from kernellib.backends.native import ffi

_FLOATS = checks.FLOATS[:3]


def paged_attention(
    queries: jax.Array,
    key_pages: jax.Array,
    value_pages: jax.Array,
    *others: jax.Array,
    layout: str,
    window: int,
    soft_cap: float,
    has_sinks: bool,
) -> jax.Array:
    ffi.require_dtype(queries.dtype, _FLOATS)
    ffi.require_dtype(key_pages.dtype, (*_FLOATS, *checks.QUANTISED))
    taken = queries.dtype if queries.dtype == jax.dtypes.bfloat16 else np.float32
    return ffi.call(
        "paged_attention",
        jax.ShapeDtypeStruct((*queries.shape[:-1], value_pages.shape[-1]), np.float32),
        [queries.astype(taken), key_pages, value_pages, *others],
        heads_first=layout == "heads_first",
        window=np.int64(window),
        soft_cap=np.float32(soft_cap),
    ).astype(queries.dtype)


ragged_attention = paged_attention  # The handler takes the query lengths as a last operand.
