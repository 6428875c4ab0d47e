"""Segmented and grouped matmul on Hopper.

By default a block computes one output tile with one warpgroup. Its ring of buffers is small enough
for two blocks to share a core, so that one's stores overlap the other's products.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from kernellib.backends import gpu
from kernellib.backends.errors import UnsupportedError
from kernellib.backends.gpu import plgpu
from kernellib.backends.options import KernelOptions
from kernellib.ops.segmented_matmul.mosaic_gpu_tiles import (
    ATOM_COLUMNS,
    ATOM_ROWS,
    Side,
    Tiles,
    shared_tile_product,
    store_rows,
    store_tile,
    tile_product,
)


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
    del precision  # Products of 16-bit floats are exact, and their sums are float32.
    m, n, segments = lhs.shape[transposed], rhs.shape[1], bounds.size - 1
    lhs, rhs = _pad(lhs, ATOM_ROWS), _pad(rhs, ATOM_ROWS if transposed else ATOM_COLUMNS)
    out = jax.ShapeDtypeStruct((segments, lhs.shape[transposed], rhs.shape[1]), out_dtype)
    tiles = _tiles(lhs, out, options)

    def kernel(block: list[jax.Array], *refs: Any) -> None:
        bounds_ref, lhs_ref, rhs_ref, out_ref = refs
        segment, i, j = block
        start, end = bounds_ref[segment], bounds_ref[segment + 1]
        first = lax.div(start, np.int32(tiles.k))
        steps = lax.select(
            end > start, lax.div(end - 1, np.int32(tiles.k)) + 1 - first, end - start
        )

        def clear_outside(step: jax.Array, lhs_tile: Any, rhs_tile: Any) -> None:
            offset = (first + step) * tiles.k

            @pl.when((offset < start) | (end - offset < tiles.k))
            def clear() -> None:
                # Both sides, since zero times a neighbour's NaN is still NaN.
                for tile, axis in ((lhs_tile, 0 if transposed else 1), (rhs_tile, 0)):
                    k = gpu.iota(tile.shape, axis, plgpu.Layout.WGMMA)
                    inside = (k >= start - offset) & (k < end - offset)
                    tile[...] = lax.select(inside, tile[...], jnp.zeros(tile.shape, tile.dtype))
                plgpu.commit_smem()

        product = tile_product(
            Side(lhs_ref, lambda step: (i, first + step), transposed),
            Side(rhs_ref, lambda step: (first + step, j)),
            steps,
            tiles,
            clear_outside,
        )
        rows, columns = pl.ds(i * tiles.m, tiles.m), pl.ds(j * tiles.n, tiles.n)
        store_tile(product.astype(out.dtype), out_ref.at[segment, rows, columns])

    grid = (segments, pl.cdiv(m, tiles.m), pl.cdiv(n, tiles.n))
    run = gpu.launch(kernel, name="segmented_matmul", grid=grid, out_type=out, options=options)
    return run(bounds, lhs, rhs)[:, :m, :n].astype(out_dtype)


def grouped_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    *,
    transposed: bool = False,
    precision: lax.Precision | None,
    out_dtype: DTypeLike,
    options: KernelOptions,
) -> jax.Array:
    del precision
    m, groups, n = len(lhs), len(rhs), rhs.shape[2 - transposed]
    lhs, rhs = _pad(lhs, ATOM_ROWS), _pad(rhs, ATOM_COLUMNS)
    out = jax.ShapeDtypeStruct((len(lhs), rhs.shape[2 - transposed]), out_dtype)
    tiles = _tiles(lhs, out, options, may_share=True)
    # The rows before the first group count as one more.
    bounds = jnp.pad(bounds, (1, 0))

    def kernel(block: list[jax.Array], *refs: Any) -> None:
        bounds_ref, lhs_ref, rhs_ref, out_ref = refs
        band, j, within = block
        group, start, end = locate(band * tiles.band + within, bounds_ref, m, tiles.m)

        @pl.when(start < end)
        def multiply() -> None:
            # A row of the product depends on one row of lhs, so a neighbour's rows are harmless
            # until the store. The rows of no group take no steps, and so are zeros.
            top = _atom_of(start)
            matrix = lax.min(lax.max(group, np.int32(1)), np.int32(groups)) - 1
            steps = lax.select(
                group == matrix + 1, np.int32(pl.cdiv(lhs.shape[1], tiles.k)), np.int32(0)
            )
            sides = (
                Side(lhs_ref.at[pl.ds(top, tiles.m)], lambda step: (0, step)),
                Side(rhs_ref.at[matrix], lambda step: (step, j), transposed),
            )
            rows, left = (top, start, end), j * tiles.n
            if tiles.warpgroups > 1:
                return shared_tile_product(*sides, steps, tiles, out_ref, rows, left)
            product, columns = tile_product(*sides, steps, tiles), pl.ds(left, tiles.n)
            product = product.astype(out.dtype)
            lax.cond(
                end - start == tiles.m,
                lambda: store_tile(product, out_ref.at[pl.ds(top, tiles.m), columns]),
                lambda: store_rows(product, out_ref, rows, columns),
            )

    # The visits of a band run side by side, and so read their weights from the L2 cache.
    grid = (pl.cdiv(m // tiles.m + groups + 2, tiles.band), pl.cdiv(n, tiles.n), tiles.band)
    threads = 1 if tiles.warpgroups == 1 else tiles.warpgroups + 1
    run = gpu.launch(
        kernel, name="grouped_matmul", grid=grid, out_type=out, options=options, warpgroups=threads
    )
    return run(bounds, lhs, rhs)[:m, :n].astype(out_dtype)


def grouped_columns(
    lhs: jax.Array,
    rhs: jax.Array,
    bounds: jax.Array,
    *,
    transposed: bool,
    precision: lax.Precision | None,
    out_dtype: DTypeLike,
    options: KernelOptions,
) -> jax.Array:
    """TMA cuts columns only at whole atoms, so a tile gathers its part of each group's product."""
    del precision
    cut, order = int(transposed), -1 if transposed else 1
    (k, length), n = lhs.shape[::order], rhs.shape[2 - cut]
    lhs, rhs = _pad(lhs, ATOM_COLUMNS if transposed else ATOM_ROWS), _pad(rhs, ATOM_COLUMNS)
    out = jax.ShapeDtypeStruct((lhs.shape[1 - cut], rhs.shape[2 - cut])[::order], out_dtype)
    # What is gathered stays in registers, beside the sums.
    tiles = _tiles(lhs, out, options, most_rows=256 // out.dtype.itemsize)
    shape = tiles.m, tiles.n

    def kernel(block: list[jax.Array], *refs: Any) -> None:
        bounds_ref, lhs_ref, rhs_ref, out_ref = refs
        (i, j), origin = block, block[cut] * shape[cut]

        def gather(group: jax.Array, tile: jax.Array) -> jax.Array:
            start, end = bounds_ref[group] - origin, bounds_ref[group + 1] - origin
            left, right = (lhs_ref, rhs_ref.at[group])[::order]
            product = tile_product(
                Side(left, lambda step: (i, step), not transposed),
                Side(right, lambda step: (step, j), transposed),
                lax.select(end > start, np.int32(pl.cdiv(k, tiles.k)), np.int32(0)),
                tiles,
            )
            place = gpu.iota(shape, cut, plgpu.Layout.WGMMA)
            return lax.select((place >= start) & (place < end), product.astype(out.dtype), tile)

        first, last = (
            _last_that(lambda group, at=at: bounds_ref[group] <= at, len(rhs) - 1)
            for at in (origin, origin + (shape[cut] - 1))
        )
        zeros = plgpu.layout_cast(jnp.zeros(shape, out.dtype), plgpu.Layout.WGMMA)
        rows, columns = pl.ds(i * tiles.m, tiles.m), pl.ds(j * tiles.n, tiles.n)
        store_tile(lax.fori_loop(first, last + 1, gather, zeros), out_ref.at[rows, columns])

    rows, columns = (length, n)[::order]
    grid = (pl.cdiv(rows, tiles.m), pl.cdiv(columns, tiles.n))
    run = gpu.launch(kernel, name="grouped_columns", grid=grid, out_type=out, options=options)
    return run(bounds, lhs, rhs)[:rows, :columns].astype(out_dtype)


def scaled_matmul(*operands: jax.Array, **keywords: Any) -> jax.Array:
    raise UnsupportedError("it takes no quantised weights")


def _tiles(
    lhs: jax.Array,
    out: jax.ShapeDtypeStruct,
    options: KernelOptions,
    most_rows: int = 128,
    may_share: bool = False,
) -> Tiles:
    """Unless warpgroups `may_share` a block, each one's columns make a block of their own."""
    gpu.require(options, lhs, generations=(gpu.HOPPER,))
    gpu.require_dtype("lhs", lhs.dtype, ("bfloat16", "float16"))
    gpu.require_dtype("the result", out.dtype, ("float32", "bfloat16", "float16"))
    m, n = out.shape[-2:]
    usual = {"m": most_rows if m > 64 else 64, "n": min(n, 128), "k": 64, "stages": 3}
    sizes = gpu.tile_sizes(options, **usual, warpgroups=1, band=1)
    for name in "mnk":
        if sizes[name] % 64:
            raise ValueError(f"tiles[{name!r}] is {sizes[name]}, but it must be a multiple of 64")
    if sizes["stages"] < 2:
        raise ValueError(f"tiles['stages'] is {sizes['stages']}, but it must be at least 2")
    if sizes["warpgroups"] > 2 or sizes["n"] % (64 * sizes["warpgroups"]):
        raise ValueError("tiles['warpgroups'] must be 1, or 2 with an n that is a multiple of 128")
    if not may_share:
        sizes |= {"n": sizes["n"] // sizes["warpgroups"], "warpgroups": 1}
    return Tiles(**sizes)


def _pad(array: jax.Array, rows: int) -> jax.Array:
    """To whole atoms, and to a multiple of `rows`."""
    extra = [(0, -array.shape[-2] % rows), (0, -array.shape[-1] % ATOM_COLUMNS)]
    return jnp.pad(array, [(0, 0)] * (array.ndim - 2) + extra) if np.any(extra) else array


def locate(visit: jax.Array, bounds: Any, rows: int, tile_rows: int) -> tuple[jax.Array, ...]:
    """The group of a visit, and the start and end of its rows. A spare visit has no rows.

    Group g's visits begin at `bounds[g] // tile_rows + g`, which always leaves it enough and needs
    no running sum, so no launch precedes the kernel. The rows past the last bound count as one more
    group.
    """
    last = np.int32(bounds.shape[0] - 1)

    def first_visit(group: jax.Array) -> jax.Array:
        return lax.div(bounds[group], np.int32(tile_rows)) + group

    group = _last_that(lambda group: first_visit(group) <= visit, int(last))
    start = bounds[group]
    end = lax.select(group < last, bounds[lax.min(group + 1, last)], np.int32(rows))
    top = _atom_of(start) + (visit - first_visit(group)) * tile_rows
    return group, lax.max(top, start), lax.min(top + tile_rows, end)


def _last_that(holds: Callable[..., jax.Array], most: int) -> jax.Array:
    """A binary search from 0 to `most`. It gives 0 if nothing holds."""
    found = jnp.int32(0)
    for bit in reversed(range(most.bit_length())):
        guess = lax.min(found + (1 << bit), np.int32(most))
        found = lax.select(holds(guess), guess, found)
    return found


def _atom_of(row: jax.Array) -> jax.Array:
    # Written as a product, so that the compiler can see that it is aligned.
    return lax.div(row, np.int32(ATOM_ROWS)) * ATOM_ROWS
