"""The products in plain JAX: a loop over fixed-size windows, so work follows the sizes.

A window lies in one segment, and whatever else it covers is replaced by zeros. Each segment wastes
less than one window, which is about as long as the average segment.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.backends import loops
from kernellib.ops.segmented_matmul.precision import Precision

Carry = TypeVar("Carry")

TAKES_ALGORITHMS = True
_SHORTEST_WINDOW = 16
_LONGEST_WINDOW = 512


class _Windows:
    """Covers segments of an axis of `length` with windows that stay inside the axis."""

    def __init__(self, bounds: jax.Array, length: int) -> None:
        average = length // (len(bounds) - 1)
        size = min(max(1 << max(average.bit_length() - 1, 0), _SHORTEST_WINDOW), _LONGEST_WINDOW)
        self.bounds, self.length, self.size = bounds, length, min(size, length)

    def each(self, step: Callable[..., Carry], carry: Carry) -> Carry:
        """Folds `step(carry, segment, is_first, start, own)` over the windows, in order.

        `own` says which of a window's elements are its segment's. A spare window has none.
        """
        counts = -((self.bounds[:-1] - self.bounds[1:]) // self.size)
        ends = jnp.cumsum(counts, dtype=np.int32)

        def visit(index: jax.Array, carry: Carry) -> Carry:
            segment = jnp.sum(ends[:-1] <= index, dtype=np.int32)
            window = index - (ends[segment] - counts[segment])
            first = self.bounds[segment] + jnp.minimum(window, counts[segment]) * self.size
            start = jnp.minimum(first, self.length - self.size)
            indices = start + jnp.arange(self.size, dtype=np.int32)
            own = (indices >= first) & (indices < self.bounds[segment + 1])
            return step(carry, segment, window == 0, start, own)

        most = (self.length + min(len(counts), self.length) * (self.size - 1)) // self.size
        return loops.up_to(ends[-1], most, visit, carry)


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

    def add(carry: Any, segment: Any, is_first: Any, start: Any, own: Any) -> Any:
        out, total = carry
        left = lax.dynamic_slice_in_dim(lhs, start, windows.size, cut)
        left = jnp.where(jnp.expand_dims(own, 1 - cut), left, 0)
        right = jnp.where(own[:, None], lax.dynamic_slice_in_dim(rhs, start, windows.size), 0)
        total = jnp.where(is_first, 0, total) + _dot(left, right, (cut, 0), precision)
        return lax.dynamic_update_index_in_dim(out, total.astype(out_dtype), segment, 0), total

    shape = lhs.shape[1 - cut], rhs.shape[1]
    zeros = jnp.zeros((len(bounds) - 1, *shape), out_dtype), jnp.zeros(shape, _sum_dtype(lhs))
    return windows.each(add, zeros)[0]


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


def grouped_columns(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    *,
    transposed: bool,
    precision: Precision,
    out_dtype: np.dtype,
) -> jax.Array:
    def product(window: jax.Array, group: jax.Array) -> jax.Array:
        if transposed:
            return _dot(_matrix(rhs, group), window, (1, 1), precision)
        return _dot(window, _matrix(rhs, group), (0, 0), precision)

    cuts = (0, 1) if transposed else (1, 0)
    return _by_group(product, lhs, bounds, rhs.shape[1 if transposed else 2], out_dtype, cuts)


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
    cuts: tuple[int, int] = (0, 0),
) -> jax.Array:
    """`product(window, group)` for every window. `cuts` has the cut axis of lhs and the result."""
    cut, out_cut = cuts
    windows = _Windows(bounds, lhs.shape[cut])

    def fill(out: jax.Array, group: Any, _: Any, start: Any, own: Any) -> jax.Array:
        part = product(lax.dynamic_slice_in_dim(lhs, start, windows.size, cut), group)
        kept = lax.dynamic_slice_in_dim(out, start, windows.size, out_cut)
        merged = jnp.where(jnp.expand_dims(own, 1 - out_cut), part.astype(out_dtype), kept)
        return lax.dynamic_update_slice_in_dim(out, merged, start, out_cut)

    shape = (columns, windows.length) if out_cut else (windows.length, columns)
    return windows.each(fill, jnp.zeros(shape, out_dtype))
