"""The products on the CPU, with a packed micro-kernel that widens 16-bit floats as it packs."""

import jax
import numpy as np
from jax import lax

from kernellib.backends import ffi


def _product(
    handler: str, shape: tuple[int, ...], operands: list[jax.Array], out_dtype: np.dtype
) -> jax.Array:
    # The kernel stores either the operands' dtype or that of its sums.
    dtype = operands[0].dtype
    stored = dtype if dtype in (out_dtype, np.float64) else np.float32
    return ffi.call(handler, jax.ShapeDtypeStruct(shape, stored), operands).astype(out_dtype)


def segmented_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    *,
    precision: lax.Precision | None,
    out_dtype: np.dtype,
) -> jax.Array:
    shape = len(bounds) - 1, len(lhs), rhs.shape[1]
    return _product("segmented_matmul", shape, [lhs, rhs, bounds], out_dtype)


def grouped_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    *,
    precision: lax.Precision | None,
    out_dtype: np.dtype,
) -> jax.Array:
    return _product("grouped_matmul", (len(lhs), rhs.shape[2]), [lhs, rhs, bounds], out_dtype)
