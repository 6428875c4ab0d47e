"""The paged write on the CPU: rows are copied into the pools where they lie."""

import jax

from kernellib.backends import ffi
from kernellib.backends.errors import UnsupportedError


def write(
    key_pages: jax.Array,
    value_pages: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    slots: jax.Array,
    *,
    layout: str,
    consecutive: bool,
) -> tuple[jax.Array, jax.Array]:
    if jax.dtypes.itemsize_bits(keys.dtype) < 8:
        raise UnsupportedError(f"it copies whole bytes, and {keys.dtype} is narrower")
    pool = jax.ShapeDtypeStruct(key_pages.shape, key_pages.dtype)
    operands = key_pages, value_pages, keys, values, slots
    heads_first = layout == "heads_first"
    return ffi.call("paged_write", (pool, pool), operands, {0: 0, 1: 1}, heads_first=heads_first)
