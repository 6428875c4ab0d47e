"""Segmented and grouped products on a TPU's matrix units.

The ragged axis is cut into tiles, and the grid has one *visit* for each tile that a segment
touches. The list of visits is prefetched and drives the copies, so no other tile is read. A tile
that a segment only partly covers is multiplied strip by strip, over the strips that it touches.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from kernellib.backends import tpu
from kernellib.backends.errors import UnsupportedError
from kernellib.backends.options import KernelOptions

_DTYPES = (np.float32, jnp.bfloat16)
_MAX_VISITS = 2**16  # Up to three int32 for each, in 1 MiB of scalar memory.
_LARGE_VMEM = 48 * tpu.MIB


def segmented_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    *,
    precision: lax.Precision | None,
    out_dtype: DTypeLike,
    options: KernelOptions,
) -> jax.Array:
    (m, k), n, segments = lhs.shape, rhs.shape[1], bounds.size - 1
    side = 1024 if _has_large_vmem() else 512
    tm, tk, tn = _tiles(options, m=(m, side), k=(k, 512), n=(n, side))
    # An empty segment is visited too, to write its zeros.
    count, segment, tile = _visits(bounds, k, tk, at_least=1)
    return _call(
        _segmented_kernel,
        lhs,
        rhs,
        name="segmented_matmul",
        prefetch=(bounds, segment, tile),
        out_shape=jax.ShapeDtypeStruct((segments, m, n), out_dtype),
        out_tile=(tm, tn),
        grid=(pl.cdiv(m, tm), pl.cdiv(n, tn), count),
        dynamic_limit=tile.size,
        in_specs=[
            pl.BlockSpec((tm, tk), lambda i, j, v, _, segment, tile: (i, tile[v])),
            pl.BlockSpec((tk, tn), lambda i, j, v, _, segment, tile: (tile[v], j)),
        ],
        out_specs=pl.BlockSpec((None, tm, tn), lambda i, j, v, _, segment, __: (segment[v], i, j)),
        semantics=("parallel", "parallel", "arbitrary"),
        precision=precision,
        options=options,
    )


def grouped_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    *,
    precision: lax.Precision | None,
    out_dtype: DTypeLike,
    options: KernelOptions,
) -> jax.Array:
    m, (groups, k, n) = lhs.shape[0], rhs.shape
    # With all of k in one tile, a group's matrix is fetched once however many rows it has.
    side = 1024 if _has_large_vmem() else 512
    tm, tk, tn = _tiles(options, m=(m, 512), k=(k, side * 4 // lhs.dtype.itemsize), n=(n, side))
    depth = pl.cdiv(k, tk)
    # The rows past the last group are one more group, which is visited only to write its zeros.
    bounds = jnp.append(bounds, np.int32(m))
    count, group, tile = _visits(bounds, m, tm, at_least=0)

    def lhs_block(j: Any, v: Any, d: Any, bounds: Any, group: Any, tile: Any) -> tuple:
        # That group names the same blocks at every step, so they are not fetched again.
        last_tile = lax.div(jnp.maximum(bounds[groups] - 1, 0), tm)
        return jnp.minimum(tile[v], last_tile), jnp.where(group[v] < groups, d, depth - 1)

    def rhs_block(j: Any, v: Any, d: Any, bounds: Any, group: Any, tile: Any) -> tuple:
        return jnp.minimum(group[v], groups - 1), jnp.where(group[v] < groups, d, depth - 1), j

    return _call(
        functools.partial(_grouped_kernel, groups=groups, k=k),
        lhs,
        rhs,
        name="grouped_matmul",
        prefetch=(bounds, group, tile),
        out_shape=jax.ShapeDtypeStruct((m, n), out_dtype),
        out_tile=(tm, tn),
        grid=(pl.cdiv(n, tn), count, depth),
        dynamic_limit=tile.size,
        in_specs=[pl.BlockSpec((tm, tk), lhs_block), pl.BlockSpec((None, tk, tn), rhs_block)],
        out_specs=pl.BlockSpec((tm, tn), lambda j, v, d, _, group, tile: (tile[v], j)),
        semantics=("parallel", "arbitrary", "arbitrary"),
        precision=precision,
        options=options,
    )


def _has_large_vmem() -> bool:
    return tpu.vmem_capacity() > _LARGE_VMEM


def _tiles(options: KernelOptions, **axes: tuple[int, int]) -> list[int]:
    """A tile for each axis, given as its length and its largest default tile."""
    defaults = {
        name: pl.align_to(pl.cdiv(length, pl.cdiv(length, most)), tpu.LANES)
        for name, (length, most) in axes.items()
    }
    tiles = options.tile_sizes(**defaults)
    for name, size in tiles.items():
        if size % tpu.LANES:
            raise ValueError(f"tiles has {name}={size}, and it must be a multiple of {tpu.LANES}")
    return [min(tiles[name], pl.align_to(axes[name][0], tpu.LANES)) for name in axes]


def _visits(
    bounds: jax.Array, length: int, size: int, *, at_least: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The number of visits, and each one's segment and tile, for tiles of `size` in `length`."""
    segments, tiles = bounds.size - 1, pl.cdiv(length, size)
    if segments + tiles > _MAX_VISITS:
        raise UnsupportedError(
            f"{segments} segments over {tiles} tiles are more than the {_MAX_VISITS} that the "
            "TPU's scalar memory can list"
        )
    starts, stops = bounds[:-1], bounds[1:]
    first = jnp.minimum(starts // size, tiles - 1)
    counts = jnp.where(stops > starts, (stops - 1) // size + 1 - first, at_least)
    ends = jnp.cumsum(counts, dtype=np.int32)
    visit = lax.iota(np.int32, segments + tiles)
    # Comparing every visit with every segment is one fused pass; a TPU gathers slowly.
    is_past = visit[:, None] >= ends[None, :]
    segment = jnp.minimum(is_past.sum(1, dtype=np.int32), segments - 1)
    is_own = segment[:, None] == lax.iota(np.int32, segments)[None, :]
    offset = jnp.where(is_own, (first - ends + counts)[None, :], 0).sum(1, dtype=np.int32)
    return ends[-1], segment, jnp.minimum(visit + offset, tiles - 1)


def _call(
    kernel: Callable[..., None],
    lhs: jax.Array,
    rhs: jax.Array,
    *,
    precision: lax.Precision | None,
    out_shape: jax.ShapeDtypeStruct,
    out_tile: tuple[int, int],
    **rest: Any,
) -> jax.Array:
    tpu.require_dtype("lhs", lhs.dtype, _DTYPES)
    tpu.require_dtype("the result", out_shape.dtype, _DTYPES)
    # The matrix units multiply float32 either as bfloat16 or exactly; there is nothing between.
    is_fast = lhs.dtype != np.float32 or precision in (None, lax.Precision.DEFAULT)
    dot = functools.partial(
        lax.dot,
        precision=lax.Precision.DEFAULT if is_fast else lax.Precision.HIGHEST,
        preferred_element_type=np.float32,
    )
    sums = pltpu.VMEM(out_tile, np.dtype(np.float32))
    return tpu.call(
        functools.partial(kernel, dot=dot),
        lhs,
        rhs,
        out_shape=out_shape,
        scratch_shapes=[] if out_shape.dtype == np.float32 else [sums],
        vmem_limit=_LARGE_VMEM if _has_large_vmem() else None,
        cost=pl.CostEstimate(
            flops=2 * lhs.size * rhs.shape[-1],
            transcendentals=0,
            bytes_accessed=sum(x.size * x.dtype.itemsize for x in (lhs, rhs, out_shape)),
        ),
        **rest,
    )


def _segmented_kernel(
    bounds: tpu.Ref,
    segments: tpu.Ref,
    tiles: tpu.Ref,
    lhs: tpu.Ref,
    rhs: tpu.Ref,
    out: tpu.Ref,
    scratch: tpu.Ref | None = None,
    *,
    dot: Callable[..., jax.Array],
) -> None:
    sums = out if scratch is None else scratch
    visit, size = pl.program_id(2), rhs.shape[0]
    segment, origin = segments[visit], tiles[visit] * size
    start, stop = bounds[segment] - origin, bounds[segment + 1] - origin

    @pl.when(start >= 0)
    def _() -> None:
        sums[...] = jnp.zeros(sums.shape, np.float32)

    def add(part: Any, keep: Callable[[jax.Array, int], jax.Array]) -> None:
        sums[...] += dot(keep(lhs[:, part], 1), keep(rhs[part, :], 0))

    _cover(start, stop, size, add)
    _store_when(stop <= size, scratch, out)


def _grouped_kernel(
    bounds: tpu.Ref,
    group_of: tpu.Ref,
    tiles: tpu.Ref,
    lhs: tpu.Ref,
    rhs: tpu.Ref,
    out: tpu.Ref,
    scratch: tpu.Ref | None = None,
    *,
    dot: Callable[..., jax.Array],
    groups: int,
    k: int,
) -> None:
    sums = out if scratch is None else scratch
    visit, depth, (size, tk) = pl.program_id(1), pl.program_id(2), lhs.shape
    group, origin = group_of[visit], tiles[visit] * size
    start, stop = bounds[group] - origin, bounds[group + 1] - origin

    @pl.when((start <= 0) & (depth == 0))
    def _() -> None:
        sums[...] = jnp.zeros(sums.shape, np.float32)

    def add(part: Any, keep: Callable[[jax.Array, int], jax.Array]) -> None:
        left, right = lhs[part, :], rhs[...]
        if k % tk:
            left = _between(0, k - depth * tk, left, 1)
            right = _between(0, k - depth * tk, right, 0)
        # A row of the product depends on its own row of lhs alone, so it is enough to drop it.
        sums[part, :] += keep(dot(left, right), 0)

    _cover(start, jnp.where(group < groups, stop, start), size, add)
    ends_tile = (stop >= size) | (visit == pl.num_programs(1) - 1)
    _store_when(ends_tile & (depth == pl.num_programs(2) - 1), scratch, out)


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
