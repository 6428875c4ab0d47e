"""The paged write on the CPU: rows are copied into the pools where they lie."""

import jax
import jax.numpy as jnp
import numpy as np

from kernellib.backends import checks, ffi
from kernellib.backends.errors import UnsupportedError

TAKES_STACKS = True
_QUANTISED = tuple(map(np.dtype, (np.int8, jnp.float8_e4m3fn, jnp.float8_e5m2)))


def write_unchecked(*operands: jax.Array, layout: str, consecutive: bool) -> list[jax.Array]:
    if jax.dtypes.itemsize_bits(dtype := operands[0].dtype) < 8:
        raise UnsupportedError(f"it copies whole bytes, and {dtype} is narrower")
    return _call("paged_write", operands, layout)


def can_scale(key_pages: jax.Array, value_pages: jax.Array, *tokens: jax.Array) -> bool:
    return key_pages.dtype in _QUANTISED and all(x.dtype in checks.FLOATS[:3] for x in tokens)


def write_scaled(*operands: jax.Array, layout: str) -> list[jax.Array]:
    # The indices come last, since there may be one array of them or several.
    return _call("scaled_write", (*operands[:4], *operands[-2:], *operands[4:-2]), layout)


def _call(handler: str, operands: tuple[jax.Array, ...], layout: str) -> list[jax.Array]:
    pools = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands[:2]]
    return ffi.call(handler, pools, operands, {0: 0, 1: 1}, heads_first=layout == "heads_first")
