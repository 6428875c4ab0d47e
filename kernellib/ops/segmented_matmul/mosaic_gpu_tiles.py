"""The parts of the Hopper products: TMA feeds a ring of buffers, and wgmma drains it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from kernellib.backends import gpu
from kernellib.backends.gpu import plgpu

# wgmma reads swizzled atoms of 8 rows by 128 bytes, and TMA moves only whole atoms.
ATOM_ROWS, ATOM_COLUMNS = 8, 64
_REGISTERS_TO_FETCH = 40

# The output row at which a tile begins, and the start and the end of those that are its own.
Rows = tuple[jax.Array, jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Tiles:
    m: int
    n: int
    k: int
    stages: int
    warpgroups: int
    band: int


@dataclasses.dataclass(frozen=True)
class Side:
    """An operand, and the row and column of its tile at each step, as the product sees them."""

    ref: Any
    place: Callable[[jax.Array], tuple[Any, Any]]
    transposed: bool = False

    def spec(self, shape: tuple[int, int]) -> Any:
        order = -1 if self.transposed else 1
        return plgpu.BlockSpec(
            shape[::order],
            lambda step: self.place(step)[::order],
            transforms=_swizzled(self.ref.dtype),
            # A buffer is refilled one step late, when the product that reads it has been awaited.
            delay_release=1,
        )

    def view(self, tile: Any) -> Any:
        return tile.transpose((1, 0)) if self.transposed else tile


def _swizzled(dtype: DTypeLike) -> tuple[Any, ...]:
    atom = (ATOM_ROWS, 128 // np.dtype(dtype).itemsize)
    return plgpu.TilingTransform(atom), plgpu.SwizzleTransform(128)


def tile_product(
    lhs: Side,
    rhs: Side,
    steps: jax.Array,
    tiles: Tiles,
    amend: Callable[[jax.Array, Any, Any], None] | None = None,
) -> jax.Array:
    """The sum over `steps` of products of tiles."""
    specs = [lhs.spec((tiles.m, tiles.k)), rhs.spec((tiles.k, tiles.n))]

    def accumulate(total: Any) -> jax.Array:
        def multiply(step: tuple[jax.Array], lhs_tile: Any, rhs_tile: Any) -> None:
            if amend:
                amend(step[0], lhs_tile, rhs_tile)
            plgpu.wgmma(total, lhs.view(lhs_tile), rhs.view(rhs_tile))
            plgpu.wgmma_wait(1)

        pipeline = plgpu.emit_pipeline(
            multiply, grid=(steps,), in_specs=specs, max_concurrent_steps=tiles.stages
        )
        pipeline(lhs.ref, rhs.ref)
        return total[...]

    return pl.run_scoped(accumulate, plgpu.ACC((tiles.m, tiles.n), np.float32))


def store_tile(tile: jax.Array, target: Any) -> None:
    """TMA drops whatever part of `target` lies outside its array."""

    @functools.partial(
        pl.run_scoped, staged=plgpu.SMEM(tile.shape, tile.dtype, transforms=_swizzled(tile.dtype))
    )
    def send(staged: Any) -> None:
        staged[...] = tile
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged, target)
        plgpu.wait_smem_to_gmem(0)


def _send_rows(staged: Any, out_ref: Any, rows: Rows, columns: Any, most: int) -> None:
    """A copy's size is fixed when it is compiled, so there is one for each bit of the row count.

    The compiler gives the buffer swizzled tiles of one row, as it does in JAX's own ragged kernel.
    """
    plgpu.commit_smem()
    top, start, end = rows
    count = end - start
    for bit in range(most.bit_length()):
        size = 1 << bit
        row = start + (count & (size - 1))
        source, target = staged.at[pl.ds(row - top, size)], out_ref.at[pl.ds(row, size), columns]
        pl.when(count & size != 0)(functools.partial(plgpu.copy_smem_to_gmem, source, target))
    plgpu.wait_smem_to_gmem(0)


def store_rows(tile: jax.Array, out_ref: Any, rows: Rows, columns: Any) -> None:
    """Stores some of a tile's rows, and never all."""

    @functools.partial(pl.run_scoped, staged=plgpu.SMEM(tile.shape, tile.dtype))
    def send(staged: Any) -> None:
        staged[...] = tile
        _send_rows(staged, out_ref, rows, columns, len(tile) - 1)


def shared_tile_product(
    lhs: Side, rhs: Side, steps: jax.Array, tiles: Tiles, out_ref: Any, rows: Rows, left: jax.Array
) -> None:
    """Computes and stores a tile whose sums are too many for one warpgroup's registers.

    Each warpgroup takes a part of the columns, and one more does nothing but fetch.
    """
    width, own = tiles.n // tiles.warpgroups, lax.axis_index(gpu.WARPGROUP)

    def multiply(_: Any, lhs_tile: Any, rhs_tile: Any, total: Any) -> Any:
        part = pl.ds(own * width, width)
        rhs_part = rhs_tile.at[part] if rhs.transposed else rhs_tile.at[:, part]
        plgpu.wgmma(total, lhs.view(lhs_tile), rhs.view(rhs_part))
        plgpu.wgmma_wait(1)
        return total

    def compute(staged: Any, run_pipeline: Callable[[Any], Any]) -> None:
        def accumulate(total: Any) -> jax.Array:
            run_pipeline(total)
            return total[...]

        sums = pl.run_scoped(accumulate, plgpu.ACC((tiles.m, width), np.float32))
        sums = lax.select(lax.broadcast(steps > 0, sums.shape), sums, jnp.zeros_like(sums))
        sums = sums.astype(out_ref.dtype)
        # One atom's columns at a time, which leaves the ring room for a fourth stage.
        for first in range(0, width, ATOM_COLUMNS):
            staged[own] = sums[:, first : first + ATOM_COLUMNS]
            columns = pl.ds(left + own * width + first, ATOM_COLUMNS)
            _send_rows(staged.at[own], out_ref, rows, columns, tiles.m)

    def run(staged: Any) -> None:
        plgpu.emit_pipeline_warp_specialized(
            multiply,
            grid=(lax.max(steps, np.int32(1)),),  # Its barriers expect at least one step.
            in_specs=[lhs.spec((tiles.m, tiles.k)), rhs.spec((tiles.k, tiles.n))],
            max_concurrent_steps=tiles.stages,
            memory_registers=_REGISTERS_TO_FETCH,
            wg_axis=gpu.WARPGROUP,
            num_compute_wgs=tiles.warpgroups,
            compute_context=functools.partial(compute, staged),
        )(lhs.ref, rhs.ref)

    staging = plgpu.SMEM((tiles.warpgroups, tiles.m, ATOM_COLUMNS), out_ref.dtype)
    with jax.enable_x64(False):  # JAX's pipeline mixes Python's numbers with its int32 steps.
        pl.run_scoped(run, staging, collective_axes=gpu.WARPGROUP)
