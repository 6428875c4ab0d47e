"""The products on the CPU, which read either layout where it lies."""

from typing import Any

import jax
import numpy as np
from jax import lax

from kernellib.backends import checks, widening
from kernellib.backends.errors import UnsupportedError
from kernellib.backends.native import ffi
from kernellib.ops.segmented_matmul import quantised

TAKES_NARROW_WEIGHTS = TAKES_NARROW_SCALES = True
_SHORTEST_RUN = 16  # The least depth that the integer kernels scale at a time.
_IN_PANELS = 2  # After the layouts [k, n] and [n, k].


def _product(
    handler: str,
    shape: tuple[int, ...],
    operands: list[jax.Array],
    out_dtype: np.dtype,
    **attributes: Any,
) -> jax.Array:
    # The kernel stores either the operands' dtype or that of its sums.
    dtype = operands[0].dtype
    stored = dtype if dtype in (out_dtype, np.float64) else np.float32
    result = jax.ShapeDtypeStruct(shape, stored)
    return ffi.call(handler, result, operands, None, **attributes).astype(out_dtype)


def segmented_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    *,
    transposed: bool = False,
    precision: lax.Precision | None,
    out_dtype: np.dtype,
) -> jax.Array:
    shape = len(bounds) - 1, lhs.shape[transposed], rhs.shape[1]
    return _product("segmented_matmul", shape, [lhs, rhs, bounds], out_dtype, transposed=transposed)


def grouped_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    *,
    transposed: bool = False,
    precision: lax.Precision | None,
    out_dtype: np.dtype,
) -> jax.Array:
    shape = len(lhs), rhs.shape[1 if transposed else 2]
    return _product("grouped_matmul", shape, [lhs, rhs, bounds], out_dtype, transposed=transposed)


def grouped_columns(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    *,
    transposed: bool,
    precision: lax.Precision | None,
    out_dtype: np.dtype,
) -> jax.Array:
    shape = (rhs.shape[1], len(lhs)) if transposed else (lhs.shape[1], rhs.shape[2])
    return _product("grouped_columns", shape, [lhs, rhs, bounds], out_dtype, transposed=transposed)


def has_integer_kernel(block_size: int, k: int) -> bool:
    return block_size % _SHORTEST_RUN == 0 or block_size >= k


def panel_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    *factors: jax.Array,
    transposed: bool,
    block_size: int,
    out_dtype: np.dtype,
    backward: bool = False,
    is_rounded: bool = False,
    precision: lax.Precision | None = None,
) -> jax.Array:
    """For quantised or prepared weights. `factors` are the scales, and perhaps the offsets."""
    ffi.require_dtype(lhs.dtype, checks.FLOATS[:3])
    if factors:
        ffi.require_dtype(rhs.dtype, (*checks.QUANTISED, *quantised.ROUNDABLE))
    if rhs.dtype in widening.FOUR_BITS and rhs.shape[-1] % 2:
        raise UnsupportedError(f"it needs each row of {rhs.dtype} to start at a whole byte")
    if rhs.ndim == 3:
        layout, columns = int(transposed), rhs.shape[1:2] if transposed else rhs.shape[2:]
    else:
        layout, columns = _IN_PANELS, rhs.shape[1::2]
    return _product(
        "panel_matmul",
        (len(lhs), *columns),
        [lhs, rhs, bounds, *factors],
        out_dtype,
        layout=np.int64(layout),
        block_size=np.int64(block_size),
        is_rounded=is_rounded,
        is_backward=backward,
    )


scaled_matmul = panel_matmul
