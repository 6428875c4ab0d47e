"""The products in plain JAX: a loop over fixed-size windows, so work follows the sizes.

A window lies in one segment, and whatever else it covers is replaced by zeros. Each segment wastes
less than one window, which is about as long as the average segment.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.ops.segmented_matmul.precision import Precision

TAKES_ALGORITHMS = True
_SHORTEST_WINDOW = 16
_LONGEST_WINDOW = 512


class _Windows:
    """Covers segments of an axis of `length` with windows that stay inside the axis."""

    def __init__(self, bounds: jax.Array, length: int) -> None:
        average = length // (len(bounds) - 1)
        size = min(max(1 << max(average.bit_length() - 1, 0), _SHORTEST_WINDOW), _LONGEST_WINDOW)
        self.bounds, self.length, self.size = bounds, length, min(size, length)

    def count(self, segment: jax.Array) -> jax.Array:
        return -((self.bounds[segment] - self.bounds[segment + 1]) // self.size)

    def locate(self, segment: jax.Array, window: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The window's start, and which of its elements are its own."""
        first = self.bounds[segment] + window * self.size
        start = jnp.minimum(first, self.length - self.size)
        indices = start + jnp.arange(self.size, dtype=np.int32)
        return start, (indices >= first) & (indices < self.bounds[segment + 1])


def _dot(lhs: jax.Array, rhs: jax.Array, axes: tuple[int, int], precision: Precision) -> jax.Array:
    numbers = ((axes[0],), (axes[1],)), ((), ())
    return lax.dot_general(lhs, rhs, numbers, precision, _sum_dtype(lhs))


def _matrix(rhs: jax.Array, group: jax.Array) -> jax.Array:
    if rhs.dtype != jnp.bfloat16:
        return rhs[group]
    # JAX 0.10's CPU compiler would widen all the groups before the loop, unless it slices bits.
    rhs, group = lax.optimization_barrier((rhs, group))
    return rhs.view(np.uint16)[group].view(rhs.dtype)


def _sum_dtype(operand: jax.Array) -> type:
    return np.float64 if operand.dtype == np.float64 else np.float32


def segmented_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    *,
    transposed: bool = False,
    precision: Precision,
    out_dtype: np.dtype,
) -> jax.Array:
    windows, cut = _Windows(bounds, len(rhs)), 0 if transposed else 1

    def product(segment: jax.Array) -> jax.Array:
        def add_window(window: jax.Array, total: jax.Array) -> jax.Array:
            start, own = windows.locate(segment, window)
            left = lax.dynamic_slice_in_dim(lhs, start, windows.size, cut)
            left = jnp.where(jnp.expand_dims(own, 1 - cut), left, 0)
            right = jnp.where(own[:, None], lax.dynamic_slice_in_dim(rhs, start, windows.size), 0)
            return total + _dot(left, right, (cut, 0), precision)

        zeros = jnp.zeros((lhs.shape[1 - cut], rhs.shape[1]), _sum_dtype(lhs))
        total = lax.fori_loop(np.int32(0), windows.count(segment), add_window, zeros)
        return total.astype(out_dtype)

    return lax.map(product, jnp.arange(len(bounds) - 1, dtype=np.int32))


def grouped_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    *,
    transposed: bool = False,
    precision: Precision,
    out_dtype: np.dtype,
) -> jax.Array:
    depth = 1 if transposed else 0

    def product(rows: jax.Array, group: jax.Array) -> jax.Array:
        return _dot(rows, _matrix(rhs, group), (1, depth), precision)

    return _by_group(product, lhs, bounds, rhs.shape[2 - depth], out_dtype)


def scaled_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    scales: jax.Array,
    *,
    transposed: bool,
    backward: bool,
    precision: Precision,
    out_dtype: np.dtype,
) -> jax.Array:
    """Only one slab of one group's weights is ever dequantised."""
    (_, blocks, n), columns = scales.shape, rhs.shape[1 if transposed else 2]
    width = min(n, max(_SHORTEST_WINDOW, min(n // 8, _LONGEST_WINDOW)))

    def slab(group: jax.Array, start: jax.Array) -> jax.Array:
        def cut(array: jax.Array, axis: int) -> jax.Array:
            starts, sizes = [group, 0 * group, 0 * group], [1, *array.shape[1:]]
            starts[axis], sizes[axis] = start.astype(group.dtype), width
            return jnp.moveaxis(lax.dynamic_slice(array, starts, sizes), axis, 2)[0]

        weights = cut(rhs, 2 if transposed == backward else 1).astype(scales.dtype)
        return (weights.reshape(blocks, -1, width) * cut(scales, 2)[:, None]).reshape(-1, width)

    def product(rows: jax.Array, group: jax.Array) -> jax.Array:
        rows = rows.astype(scales.dtype)

        def add_slab(index: jax.Array, total: jax.Array) -> jax.Array:
            start = jnp.minimum(index * width, n - width)
            if not backward:
                part = _dot(rows, slab(group, start), (1, 0), precision)
                return lax.dynamic_update_slice_in_dim(total, part, start, 1)
            is_new = start + jnp.arange(width, dtype=np.int32) >= index * width
            own = jnp.where(is_new[None], lax.dynamic_slice_in_dim(rows, start, width, 1), 0)
            return total + _dot(own, slab(group, start), (1, 1), precision)

        zeros = jnp.zeros((len(rows), columns), scales.dtype)
        return lax.fori_loop(np.int32(0), np.int32(-(-n // width)), add_slab, zeros)

    return _by_group(product, lhs, bounds, columns, out_dtype)


def _by_group(
    product: Callable[[jax.Array, jax.Array], jax.Array],
    lhs: jax.Array,
    bounds: jax.Array,
    columns: int,
    out_dtype: np.dtype,
) -> jax.Array:
    """`product(rows, group)` for every window of rows."""
    windows = _Windows(bounds, len(lhs))

    def fill_group(group: jax.Array, out: jax.Array) -> jax.Array:
        def fill_window(window: jax.Array, out: jax.Array) -> jax.Array:
            start, own = windows.locate(group, window)
            rows = product(lax.dynamic_slice_in_dim(lhs, start, windows.size), group)
            kept = lax.dynamic_slice_in_dim(out, start, windows.size)
            merged = jnp.where(own[:, None], rows.astype(out_dtype), kept)
            return lax.dynamic_update_slice_in_dim(out, merged, start, 0)

        return lax.fori_loop(np.int32(0), windows.count(group), fill_window, out)

    zeros = jnp.zeros((len(lhs), columns), out_dtype)
    return lax.fori_loop(np.int32(0), np.int32(len(bounds) - 1), fill_group, zeros)
