"""The products in plain JAX: a loop over fixed-size windows, so work follows the sizes.

A window lies in one segment, and whatever else it covers is replaced by zeros. Each segment wastes
less than one window, which is about as long as the average segment.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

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


def _dot(lhs: jax.Array, rhs: jax.Array, precision: lax.Precision | None) -> jax.Array:
    return lax.dot(lhs, rhs, precision=precision, preferred_element_type=_sum_dtype(lhs))


def _sum_dtype(operand: jax.Array) -> type:
    return np.float64 if operand.dtype == np.float64 else np.float32


def segmented_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    *,
    precision: lax.Precision | None,
    out_dtype: np.dtype,
) -> jax.Array:
    windows = _Windows(bounds, len(rhs))

    def product(segment: jax.Array) -> jax.Array:
        def add_window(window: jax.Array, total: jax.Array) -> jax.Array:
            start, own = windows.locate(segment, window)
            left = jnp.where(own[None], lax.dynamic_slice_in_dim(lhs, start, windows.size, 1), 0)
            right = jnp.where(own[:, None], lax.dynamic_slice_in_dim(rhs, start, windows.size), 0)
            return total + _dot(left, right, precision)

        zeros = jnp.zeros((len(lhs), rhs.shape[1]), _sum_dtype(lhs))
        total = lax.fori_loop(np.int32(0), windows.count(segment), add_window, zeros)
        return total.astype(out_dtype)

    return lax.map(product, jnp.arange(len(bounds) - 1, dtype=np.int32))


def grouped_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    *,
    precision: lax.Precision | None,
    out_dtype: np.dtype,
) -> jax.Array:
    windows = _Windows(bounds, len(lhs))

    def fill_group(group: jax.Array, out: jax.Array) -> jax.Array:
        def fill_window(window: jax.Array, out: jax.Array) -> jax.Array:
            start, own = windows.locate(group, window)
            rows = _dot(lax.dynamic_slice_in_dim(lhs, start, windows.size), rhs[group], precision)
            kept = lax.dynamic_slice_in_dim(out, start, windows.size)
            merged = jnp.where(own[:, None], rows.astype(out_dtype), kept)
            return lax.dynamic_update_slice_in_dim(out, merged, start, 0)

        return lax.fori_loop(np.int32(0), windows.count(group), fill_window, out)

    zeros = jnp.zeros((len(lhs), rhs.shape[2]), out_dtype)
    return lax.fori_loop(np.int32(0), np.int32(len(rhs)), fill_group, zeros)
