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

from kernellib.backends import checks, tpu
from kernellib.backends.errors import UnsupportedError
from kernellib.backends.options import KernelOptions
from kernellib.ops.segmented_matmul import mosaic_tpu_kernels as kernels

_DTYPES = (np.float32, jnp.bfloat16)
_MOST_BLOCKS_IN_A_REGISTER = 8  # Each costs a product of its own.
_MAX_VISITS = 2**16  # Up to three int32 for each, in 1 MiB of scalar memory.
_LARGE_VMEM = 48 * tpu.MIB


def segmented_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    *,
    transposed: bool = False,
    precision: lax.Precision | None,
    out_dtype: DTypeLike,
    options: KernelOptions,
) -> jax.Array:
    order = -1 if transposed else 1
    (m, k), n, segments = lhs.shape[::order], rhs.shape[1], bounds.size - 1
    side = 1024 if _has_large_vmem() else 512
    tm, tk, tn = _tiles(options, m=(m, side), k=(k, 512), n=(n, side))
    # An empty segment is visited too, to write its zeros.
    count, segment, tile = _visits(bounds, k, tk, at_least=1)
    return _call(
        functools.partial(kernels.segmented, transposed=transposed),
        lhs,
        rhs,
        name="segmented_matmul",
        prefetch=(bounds, segment, tile),
        out_shape=jax.ShapeDtypeStruct((segments, m, n), out_dtype),
        out_tile=(tm, tn),
        columns=n,
        grid=(pl.cdiv(m, tm), pl.cdiv(n, tn), count),
        dynamic_limit=tile.size,
        in_specs=[
            pl.BlockSpec((tm, tk)[::order], lambda i, j, v, _, __, tile: (i, tile[v])[::order]),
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
    *scales: jax.Array,
    transposed: bool = False,
    blocks: kernels.Blocks | None = None,
    cuts: tuple[int, int] = (0, 0),
    precision: lax.Precision | None,
    out_dtype: DTypeLike,
    options: KernelOptions,
) -> jax.Array:
    """`cuts` has the axis of lhs and the axis of the result along which the groups lie."""
    order, lhs_order, out_order = (-1 if swapped else 1 for swapped in (transposed, *cuts))
    m, groups, (k, n) = lhs.shape[cuts[0]], len(rhs), rhs.shape[1:][::order]
    # With all of k in one tile, a group's matrix is fetched once however many rows it has.
    side = 1024 if _has_large_vmem() else 512
    tm, tk, tn = _tiles(options, m=(m, 512), k=(k, side * 4 // lhs.dtype.itemsize), n=(n, side))
    depth = pl.cdiv(k, tk)
    # The rows before the first group and past the last are two more, visited only to write zeros.
    bounds = jnp.pad(bounds, 1, constant_values=(0, m))
    count, group, tile = _visits(bounds, m, tm, at_least=0)

    def matrix_and_step(group: Any, d: Any) -> tuple:
        # Those two name their neighbours' blocks at every step, so nothing is fetched for them.
        step = jnp.where(group == 0, 0, jnp.where(group > groups, depth - 1, d))
        return jnp.clip(group - 1, 0, groups - 1), step

    def lhs_block(j: Any, v: Any, d: Any, bounds: Any, group: Any, tile: Any) -> tuple:
        first, last = lax.div(bounds[1], tm), lax.div(jnp.maximum(bounds[groups + 1] - 1, 0), tm)
        own = jnp.minimum(jnp.maximum(tile[v], first), last)
        return (own, matrix_and_step(group[v], d)[1])[::lhs_order]

    def rhs_block(j: Any, v: Any, d: Any, bounds: Any, group: Any, tile: Any) -> tuple:
        matrix, step = matrix_and_step(group[v], d)
        return matrix, *(step, j)[::order]

    def scales_block(j: Any, v: Any, d: Any, bounds: Any, group: Any, tile: Any) -> tuple:
        matrix, step = matrix_and_step(group[v], d)
        return matrix, 0, step if blocks and blocks.backward else j

    out_tile = (tm, tn)[::out_order]
    specs = [
        pl.BlockSpec((tm, tk)[::lhs_order], lhs_block),
        pl.BlockSpec((None, *(tk, tn)[::order]), rhs_block),
    ]
    if blocks:
        specs.append(
            pl.BlockSpec((None, blocks.count, tk if blocks.backward else tn), scales_block)
        )
    return _call(
        functools.partial(
            kernels.grouped, transposed=transposed, blocks=blocks, cuts=cuts, groups=groups, k=k
        ),
        lhs,
        rhs,
        *scales,
        name="grouped_matmul",
        prefetch=(bounds, group, tile),
        out_shape=jax.ShapeDtypeStruct((m, n)[::out_order], out_dtype),
        out_tile=out_tile,
        columns=n,
        grid=(pl.cdiv(n, tn), count, depth),
        dynamic_limit=tile.size,
        in_specs=specs,
        out_specs=pl.BlockSpec(out_tile, lambda j, v, d, _, group, tile: (tile[v], j)[::out_order]),
        semantics=("parallel", "arbitrary", "arbitrary"),
        precision=precision,
        options=options,
    )


def grouped_columns(*operands: jax.Array, transposed: bool, **keywords: Any) -> jax.Array:
    cuts = (0, 1) if transposed else (1, 0)
    return grouped_matmul(*operands, transposed=transposed, cuts=cuts, **keywords)


def scaled_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    scales: jax.Array,
    offsets: jax.Array | None = None,
    *,
    block_size: int,
    backward: bool,
    **keywords: Any,
) -> jax.Array:
    tpu.require_dtype("rhs", rhs.dtype, checks.QUANTISED)
    if offsets is not None:
        raise UnsupportedError("it takes no rhs_offsets")
    blocks = kernels.Blocks(scales.shape[1], block_size, backward)
    if blocks.in_a_register > _MOST_BLOCKS_IN_A_REGISTER:
        raise UnsupportedError(
            f"scales over blocks of {blocks.size} would each cost a product {tpu.LANES} deep"
        )
    return grouped_matmul(lhs, rhs, bounds, scales, blocks=blocks, **keywords)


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
    *operands: jax.Array,
    precision: lax.Precision | None,
    out_shape: jax.ShapeDtypeStruct,
    out_tile: tuple[int, ...],
    columns: int,
    **rest: Any,
) -> jax.Array:
    tpu.require_dtype("lhs", lhs.dtype, _DTYPES)
    tpu.require_dtype("the result", out_shape.dtype, _DTYPES)
    # The matrix units multiply float32 either as bfloat16 or exactly; there is nothing between.
    is_fast = lhs.dtype != np.float32 or precision in (None, lax.Precision.DEFAULT)
    precision = lax.Precision.DEFAULT if is_fast else lax.Precision.HIGHEST

    def dot(left: jax.Array, right: jax.Array, axes: tuple[int, int]) -> jax.Array:
        numbers = ((axes[0],), (axes[1],)), ((), ())
        return lax.dot_general(left, right, numbers, precision, np.float32)

    moved: list[Any] = [lhs, *operands, out_shape]
    sums = pltpu.VMEM(out_tile, np.dtype(np.float32))
    return tpu.call(
        functools.partial(kernel, dot=dot),
        lhs,
        *operands,
        out_shape=out_shape,
        scratch_shapes=[] if out_shape.dtype == np.float32 else [sums],
        vmem_limit=_LARGE_VMEM if _has_large_vmem() else None,
        cost=pl.CostEstimate(
            flops=2 * lhs.size * columns,
            transcendentals=0,
            bytes_accessed=sum(x.size * x.dtype.itemsize for x in moved),
        ),
        **rest,
    )
