"""The paged write on the CPU: rows are copied into the pools where they lie."""

import jax

from kernellib.backends import ffi
from kernellib.backends.errors import UnsupportedError

TAKES_STACKS = True


def write_unchecked(
    key_pages: jax.Array, *operands: jax.Array, layout: str, consecutive: bool
) -> tuple[jax.Array, jax.Array]:
    if jax.dtypes.itemsize_bits(key_pages.dtype) < 8:
        raise UnsupportedError(f"it copies whole bytes, and {key_pages.dtype} is narrower")
    pools = [jax.ShapeDtypeStruct(key_pages.shape, key_pages.dtype)] * 2
    heads_first = layout == "heads_first"
    operands = key_pages, *operands
    return ffi.call("paged_write", pools, operands, {0: 0, 1: 1}, heads_first=heads_first)
