"""argmax and argmin on the CPU, by comparing bit patterns as integers."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from kernellib.backends import checks
from kernellib.backends.native import ffi

_FLOATS = (*checks.FLOATS, np.dtype(jnp.float8_e5m2), np.dtype(jnp.float8_e4m3fn))


def argreduce(x: jax.Array, *, axis: int, largest: bool) -> jax.Array:
    ffi.require_dtype(x.dtype, (*_FLOATS, *checks.INTEGERS, np.dtype(bool)))
    bits = np.dtype(f"i{x.dtype.itemsize}")
    sign_bit = np.iinfo(bits).min
    # `flip` is XORed into each element so that the wanted one is the largest.
    if x.dtype in _FLOATS:
        flip = 0 if largest else sign_bit
        infinity = np.array(np.inf, x.dtype)
        top = np.array(jnp.finfo(x.dtype).max) if np.isnan(infinity) else infinity
        nan_above = top.view(bits).item()
    else:
        flip = (0 if x.dtype.kind == "i" else sign_bit) ^ (0 if largest else -1)
        nan_above = 0
    result = jax.ShapeDtypeStruct(x.shape[:axis] + x.shape[axis + 1 :], np.int32)
    if x.shape[axis] == 1:
        return jnp.zeros(result.shape, result.dtype)
    return ffi.call(
        "argreduce",
        result,
        [x],
        length=np.int64(x.shape[axis]),
        inner=np.int64(math.prod(x.shape[axis + 1 :])),
        flip=np.int64(flip),
        nan_above=np.int64(nan_above),
    )
