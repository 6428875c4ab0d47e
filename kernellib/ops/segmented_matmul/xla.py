"""The products in plain JAX: a loop over fixed-size windows, so work follows the sizes.

A window lies in one segment, and whatever else it covers is replaced by zeros. Each segment wastes
less than one window, which is about as long as the average segment.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.ops.segmented_matmul.precision import Precision

TAKES_TRANSPOSES = TAKES_ALGORITHMS = True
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
    windows, depth = _Windows(bounds, len(lhs)), 1 if transposed else 0

    def fill_group(group: jax.Array, out: jax.Array) -> jax.Array:
        def fill_window(window: jax.Array, out: jax.Array) -> jax.Array:
            start, own = windows.locate(group, window)
            rows = lax.dynamic_slice_in_dim(lhs, start, windows.size)
            rows = _dot(rows, rhs[group], (1, depth), precision)
            kept = lax.dynamic_slice_in_dim(out, start, windows.size)
            merged = jnp.where(own[:, None], rows.astype(out_dtype), kept)
            return lax.dynamic_update_slice_in_dim(out, merged, start, 0)

        return lax.fori_loop(np.int32(0), windows.count(group), fill_window, out)

    zeros = jnp.zeros((len(lhs), rhs.shape[2 - depth]), out_dtype)
    return lax.fori_loop(np.int32(0), np.int32(len(rhs)), fill_group, zeros)
