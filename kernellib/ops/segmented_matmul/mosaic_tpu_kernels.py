"""The bodies of the TPU's products: what one visit to a tile does."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from kernellib.backends import tpu

Dot: TypeAlias = Callable[[jax.Array, jax.Array, tuple[int, int]], jax.Array]
"""`dot(left, right, axes)` contracts one axis of each."""


@dataclasses.dataclass(frozen=True)
class Blocks:
    """How scales cut the weights: along the depth, or along the result's columns if `backward`."""

    count: int
    size: int
    backward: bool

    @property
    def in_a_register(self) -> int:
        """The most blocks that one register's lanes can touch."""
        if self.size % tpu.LANES == 0:
            return 1
        return min(self.count, tpu.LANES // self.size + (2 if tpu.LANES % self.size else 0))


def segmented(
    bounds: tpu.Ref,
    segments: tpu.Ref,
    tiles: tpu.Ref,
    lhs: tpu.Ref,
    rhs: tpu.Ref,
    out: tpu.Ref,
    scratch: tpu.Ref | None = None,
    *,
    dot: Dot,
    transposed: bool,
) -> None:
    sums = out if scratch is None else scratch
    visit, size = pl.program_id(2), rhs.shape[0]
    segment, origin = segments[visit], tiles[visit] * size
    start, stop = bounds[segment] - origin, bounds[segment + 1] - origin

    @pl.when(start >= 0)
    def _() -> None:
        sums[...] = jnp.zeros(sums.shape, np.float32)

    def add(part: Any, keep: Callable[[jax.Array, int], jax.Array]) -> None:
        left, axis = (lhs[part, :], 0) if transposed else (lhs[:, part], 1)
        sums[...] += dot(keep(left, axis), keep(rhs[part, :], 0), (axis, 0))

    _cover(start, stop, size, add)
    _store_when(stop <= size, scratch, out)


def grouped(
    bounds: tpu.Ref,
    group_of: tpu.Ref,
    tiles: tpu.Ref,
    lhs: tpu.Ref,
    rhs: tpu.Ref,
    *refs: tpu.Ref,
    dot: Dot,
    transposed: bool,
    blocks: Blocks | None,
    cuts: tuple[int, int],
    groups: int,
    k: int,
) -> None:
    """`refs` are any scales, the output, and any scratch for its sums."""
    out, *rest = refs[1:] if blocks else refs
    sums, scratch = refs[-1], rest[0] if rest else None
    column, visit, depth = map(pl.program_id, range(3))
    cut, out_cut = cuts
    size, tk, axes = lhs.shape[cut], lhs.shape[1 - cut], (1 - cut, int(transposed))
    group, origin = group_of[visit], tiles[visit] * size
    start, stop = bounds[group] - origin, bounds[group + 1] - origin

    @pl.when((start <= 0) & (depth == 0))
    def _() -> None:
        sums[...] = jnp.zeros(sums.shape, np.float32)

    def add(part: Any, keep: Callable[[jax.Array, int], jax.Array]) -> None:
        left, right = lhs[:, part] if cut else lhs[part, :], rhs[...]
        if k % tk:
            right = _as(left.dtype, right) if blocks else right
            left = _between(0, k - depth * tk, left, axes[0])
            right = _between(0, k - depth * tk, right, axes[1])
        if blocks is None:
            product = dot(right, left, axes[::-1]) if out_cut else dot(left, right, axes)
        elif blocks.backward:
            first, live = column * out.shape[1], k - depth * tk
            product = _scaled_backward(dot, left, right, axes, refs[0], blocks, first, live)
        else:
            product = _scaled_forward(dot, left, right, axes, refs[0], blocks, depth * tk)
        # A row of the product depends on its own row of lhs alone, so it is enough to drop it.
        sums[(slice(None), part) if out_cut else (part, slice(None))] += keep(product, out_cut)

    _cover(start, jnp.where((group > 0) & (group <= groups), stop, start), size, add)
    ends_tile = (stop >= size) | (visit == pl.num_programs(1) - 1)
    _store_when(ends_tile & (depth == pl.num_programs(2) - 1), scratch, out)


def _pieces(
    blocks: Blocks, scales: tpu.Ref, first: jax.Array, length: int
) -> list[tuple[int, int, list[tuple[jax.Array, Callable[[jax.Array], jax.Array]]]]]:
    """Cuts `length` from `first` on into ranges of whole registers.

    Each comes with the scales of the blocks that it touches, and with a function for each that
    zeroes the columns of the other blocks.
    """
    step = length if blocks.count == 1 else math.gcd(length, blocks.size)
    step = tpu.LANES if step % tpu.LANES else step

    def piece(start: jax.Array, number: int) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
        block = lax.div(start, blocks.size) + number
        scale = scales[pl.ds(jnp.minimum(block, blocks.count - 1), 1), :]
        if blocks.in_a_register == 1:
            return scale, lambda x: x
        own = block * blocks.size - start
        return scale, functools.partial(_between, own, own + blocks.size, axis=1)

    return [
        (at, at + step, [piece(first + at, number) for number in range(blocks.in_a_register)])
        for at in range(0, length, step)
    ]


def _scaled_forward(
    dot: Dot,
    left: jax.Array,
    right: jax.Array,
    axes: tuple[int, int],
    scales: tpu.Ref,
    blocks: Blocks,
    first: jax.Array,
) -> jax.Array:
    """The quantised values are exact in the dtype of lhs, and the scales apply to the sums."""
    terms = []
    for start, stop, pieces in _pieces(blocks, scales, first, left.shape[1]):
        values = _as(left.dtype, lax.slice_in_dim(right, start, stop, axis=axes[1]))
        terms += [dot(own(left[:, start:stop]), values, axes) * scale for scale, own in pieces]
    return functools.reduce(jnp.add, terms)


def _scaled_backward(
    dot: Dot,
    left: jax.Array,
    right: jax.Array,
    axes: tuple[int, int],
    scales: tpu.Ref,
    blocks: Blocks,
    first: jax.Array,
    live: jax.Array,
) -> jax.Array:
    """The scales vary along the depth, of which `live` is inside the arrays, so they go on lhs."""
    columns, axis = [], 1 - axes[1]
    for start, stop, pieces in _pieces(blocks, scales, first, right.shape[axis]):
        values, terms = _as(left.dtype, lax.slice_in_dim(right, start, stop, axis=axis)), []
        for scale, own in pieces:
            scaled = left.astype(np.float32) * _between(0, live, scale, 1)
            terms.append(own(dot(scaled.astype(left.dtype), values, axes)))
        columns.append(functools.reduce(jnp.add, terms))
    return jnp.concatenate(columns, 1)


def _as(dtype: np.dtype, x: jax.Array) -> jax.Array:
    return x.astype(np.float32).astype(dtype)


def _cover(start: jax.Array, stop: jax.Array, size: int, add: Callable[..., None]) -> None:
    """Calls `add(part, keep)` on parts of a tile of `size` that cover its share of `start:stop`.

    `keep(x, axis)` zeroes whatever in that part lies outside the range.
    """
    is_whole = (start <= 0) & (stop >= size)
    pl.when(is_whole)(lambda: add(slice(None), lambda x, axis: x))

    @pl.when(~is_whole & (stop > start))
    def _() -> None:
        strip = 2 * tpu.LANES if size % (2 * tpu.LANES) == 0 else tpu.LANES

        @pl.loop(lax.div(jnp.maximum(start, 0), strip), pl.cdiv(jnp.minimum(stop, size), strip))
        def _(index: jax.Array) -> None:
            origin = pl.multiple_of(index * strip, strip)
            add(pl.ds(origin, strip), functools.partial(_between, start - origin, stop - origin))


def _between(start: Any, stop: Any, x: jax.Array, axis: int) -> jax.Array:
    place = tpu.iota(x.shape, axis)
    return jnp.where((place >= start) & (place < stop), x.astype(np.float32), 0).astype(x.dtype)


def _store_when(condition: jax.Array, scratch: tpu.Ref | None, out: tpu.Ref) -> None:
    """Rounds the finished sums, unless they were made in `out` itself."""
    if scratch is not None:

        @pl.when(condition)
        def _() -> None:
            out[...] = scratch[...].astype(out.dtype)
