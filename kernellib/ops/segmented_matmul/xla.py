"""The products in plain JAX: a loop over fixed-size windows, so work follows the sizes.

A window lies in one segment, and whatever else it covers is replaced by zeros. Each segment wastes
less than one window, which is about as long as the average segment. A large matrix is taken a
slab at a time.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.backends import loops, widening
from kernellib.ops.segmented_matmul.precision import Precision

Carry = TypeVar("Carry")

TAKES_ALGORITHMS = TAKES_NARROW_WEIGHTS = TAKES_NARROW_SCALES = True
_SHORTEST_WINDOW = 16
_LONGEST_WINDOW = 512
_MOST_ELEMENTS_OF_A_SLAB = 1 << 22
_MOST_PASSES = 32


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


def _cut(x: jax.Array, *cuts: tuple[int, Any, int]) -> jax.Array:
    """Each cut is an axis, a start and a size."""
    starts, sizes = [np.int32(0)] * x.ndim, list(x.shape)
    for axis, start, size in cuts:
        starts[axis], sizes[axis] = start, size
    if not widening.is_widened(x.dtype) and x.dtype not in widening.FOUR_BITS:
        return lax.dynamic_slice(x, starts, sizes)
    # Or the CPU's compiler would widen all of it before the loop.
    x, starts = lax.optimization_barrier((x, starts))
    if x.dtype in widening.FOUR_BITS:
        nibbles = lax.dynamic_slice(lax.bitcast_convert_type(x, jnp.int4), starts, sizes)
        return lax.bitcast_convert_type(nibbles, x.dtype)
    return lax.dynamic_slice(widening.bits(x), starts, sizes).view(x.dtype)


def _slab_width(length: int, depth: int) -> int:
    """Along an axis of `length`, for a matrix whose other axis has `depth`."""
    return -(-length // -(-length * depth // _MOST_ELEMENTS_OF_A_SLAB))


def _each_slab(length: int, width: int, step: Callable[..., Carry], carry: Carry) -> Carry:
    """Folds `step(carry, start, done)`. The last slab steps back over what is `done`."""

    def visit(index: Any, carry: Carry) -> Carry:
        done = jnp.asarray(index, np.int32) * width  # In 64-bit mode the loop may count in int64.
        return step(carry, jnp.minimum(done, length - width), done)

    if width == length:
        return step(carry, np.int32(0), np.int32(0))
    return lax.fori_loop(np.int32(0), np.int32(-(-length // width)), visit, carry)


def _in_slabs(slab: Callable[[Any], jax.Array], length: int, width: int, axis: int) -> jax.Array:
    """`slab(start)`, side by side along `axis`."""
    if width == length:
        return slab(np.int32(0))

    def place(whole: jax.Array, start: jax.Array, _: Any) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(whole, slab(start), start, axis)

    one = jax.eval_shape(slab, np.int32(0))
    shape = (*one.shape[:axis], length, *one.shape[axis + 1 :])
    return _each_slab(length, width, place, jnp.zeros(shape, one.dtype))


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
    segments, m, n = len(bounds) - 1, lhs.shape[1 - cut], rhs.shape[1]
    rows = _slab_width(m, n)
    if is_widened := widening.is_widened(out_dtype):
        rows = max(_slab_width(m, segments * n), -(-m // _MOST_PASSES))

    def fill(out: jax.Array, top: Any, top_of_out: Any) -> jax.Array:
        def add(carry: Any, segment: Any, is_first: Any, start: Any, own: Any) -> Any:
            out, total = carry
            left = _cut(lhs, (cut, start, windows.size), (1 - cut, top, rows))
            left = jnp.where(jnp.expand_dims(own, 1 - cut), left, 0)
            right = jnp.where(own[:, None], _cut(rhs, (0, start, windows.size)), 0)
            total = jnp.where(is_first, 0, total) + _dot(left, right, (cut, 0), precision)
            stored = total[None].astype(out_dtype).view(out.dtype)
            return lax.dynamic_update_slice(out, stored, (segment, top_of_out, np.int32(0))), total

        return windows.each(add, (out, jnp.zeros((rows, n), _sum_dtype(lhs))))[0]

    if is_widened:  # Each update would pass over all of the result, so a slab is made as bits.
        zeros = widening.bits(jnp.zeros((segments, rows, n), out_dtype))
        return _in_slabs(lambda top: fill(zeros, top, np.int32(0)).view(out_dtype), m, rows, 1)
    zeros = jnp.zeros((segments, m, n), out_dtype)
    return _each_slab(m, rows, lambda out, top, _: fill(out, top, top), zeros)


def grouped_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    *,
    transposed: bool = False,
    precision: Precision,
    out_dtype: np.dtype,
) -> jax.Array:
    return _grouped(lhs, rhs, bounds, transposed, (0, 0), precision, out_dtype)


def grouped_columns(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    *,
    transposed: bool,
    precision: Precision,
    out_dtype: np.dtype,
) -> jax.Array:
    cuts = (0, 1) if transposed else (1, 0)
    return _grouped(lhs, rhs, bounds, transposed, cuts, precision, out_dtype)


def _grouped(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    transposed: bool,
    cuts: tuple[int, int],
    precision: Precision,
    out_dtype: np.dtype,
) -> jax.Array:
    (cut, out_cut), depth = cuts, int(transposed)
    n = rhs.shape[2 - depth]
    width = _slab_width(n, rhs.shape[1 + depth])

    def product(window: jax.Array, group: jax.Array) -> jax.Array:
        def slab(start: jax.Array) -> jax.Array:
            weights = _cut(rhs, (0, group, 1), (2 - depth, start, width))[0].astype(lhs.dtype)
            if out_cut:
                return _dot(weights, window, (depth, 1 - cut), precision)
            return _dot(window, weights, (1 - cut, depth), precision)

        return _in_slabs(slab, n, width, 1 - out_cut)

    return _by_group(product, lhs, bounds, n, out_dtype, cuts)


def scaled_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    scales: jax.Array,
    offsets: jax.Array | None = None,
    *,
    transposed: bool,
    block_size: int,
    backward: bool,
    precision: Precision,
    out_dtype: np.dtype,
) -> jax.Array:
    """Only one slab of one group's weights is ever dequantised."""
    (_, blocks, n), columns = scales.shape, rhs.shape[1 if transposed else 2]
    width = min(n, max(_SHORTEST_WINDOW, min(n // 8, _LONGEST_WINDOW)))
    wide = _sum_dtype(scales)

    def slab(group: jax.Array, start: jax.Array) -> jax.Array:
        def cut(array: jax.Array, axis: int) -> jax.Array:
            part = _cut(array, (0, group, 1), (axis, start, width)).astype(wide)
            return jnp.moveaxis(part, axis, 2)[0]

        weights = cut(rhs, 2 if transposed == backward else 1)
        whole = jnp.pad(weights, ((0, blocks * block_size - len(weights)), (0, 0)))
        scaled = whole.reshape(blocks, block_size, width) * cut(scales, 2)[:, None]
        if offsets is not None:
            scaled += cut(offsets, 2)[:, None]
        return scaled.reshape(-1, width)[: len(weights)]

    def product(rows: jax.Array, group: jax.Array) -> jax.Array:
        rows = rows.astype(wide)

        def forward(start: jax.Array) -> jax.Array:
            return _dot(rows, slab(group, start), (1, 0), precision)

        def add_slab(total: jax.Array, start: jax.Array, done: jax.Array) -> jax.Array:
            is_new = start + jnp.arange(width, dtype=np.int32) >= done
            own = jnp.where(is_new[None], _cut(rows, (1, start, width)), 0)
            return total + _dot(own, slab(group, start), (1, 1), precision)

        if not backward:
            return _in_slabs(forward, n, width, 1)
        return _each_slab(n, width, add_slab, jnp.zeros((len(rows), columns), wide))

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
        part = product(_cut(lhs, (cut, start, windows.size)), group)
        read = functools.partial(_cut, out, (out_cut, start, windows.size))
        kept = widening.read_first(read, start) if widening.is_widened(out_dtype) else read()
        merged = jnp.where(jnp.expand_dims(own, 1 - out_cut), part.astype(out_dtype), kept)
        return lax.dynamic_update_slice_in_dim(out, merged, start, out_cut)

    shape = (columns, windows.length) if out_cut else (windows.length, columns)
    return windows.each(fill, jnp.zeros(shape, out_dtype))
