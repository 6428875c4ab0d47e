"""rope on a GPU, in one pass from global memory through registers and back.

A block works out the sines and cosines of a tile of positions and frequencies, and turns that tile
in several heads, so no table of them is ever stored.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from kernellib.backends import gpu
from kernellib.backends.options import KernelOptions
from kernellib.ops.rope.mosaic_gpu_plan import Plan, make_plan
from kernellib.ops.rope.rotation import Rotation, fixed_point_turns

_DTYPES = ("float32", "bfloat16", "float16")


def rope(
    x: jax.Array, *positions: jax.Array, rotation: Rotation, options: KernelOptions
) -> jax.Array:
    gpu.require(options, x)
    gpu.require_dtype("x", x.dtype, _DTYPES)
    seq_axis, feature_axis = rotation.seq_axis, rotation.feature_axis
    features = x.shape[feature_axis]
    if math.prod(x.shape[max(seq_axis, feature_axis) + 1 :]) != 1:
        gpu.require_small(x, "the last axis is neither the sequence nor the features")
        axes, last = (seq_axis, feature_axis), (x.ndim - 2, x.ndim - 1)
        moved = dataclasses.replace(rotation, seq_axis=last[0], feature_axis=last[1])
        out = rope(jnp.moveaxis(x, axes, last), *positions, rotation=moved, options=options)
        return jnp.moveaxis(out, last, axes)
    if rotation.interleaved and features % 2:
        gpu.require_small(x, f"interleaved pairs need an even number of features, not {features}")
        padded = jnp.pad(x, [(0, int(axis == feature_axis)) for axis in range(x.ndim)])
        out = rope(padded, *positions, rotation=rotation, options=options)
        return lax.slice_in_dim(out, 0, features, axis=feature_axis)
    return _rotate(x, positions, rotation, options)


def _rotate(
    x: jax.Array, positions: Sequence[jax.Array], rotation: Rotation, options: KernelOptions
) -> jax.Array:
    plan, positions = make_plan(x, positions, rotation, options)
    frequencies, streams = rotation.frequencies, np.array(rotation.streams, np.int32)
    if plan.partner == "neighbour":
        # Every feature has its own angle, and the first of a pair takes the sine's minus sign.
        frequencies = tuple(signed for f in frequencies for signed in (-f, f))
        streams = streams.repeat(2)

    def lined(array: Any, axes: tuple[int, ...], *leading: int) -> Any:
        return array.reshape(*leading, -1, *plan.tile[2 : 1 + len(axes)])

    run = gpu.launch(
        functools.partial(_kernel, plan, rotation),
        name="rope",
        grid=(plan.batch, plan.outer, plan.seq, plan.inner),
        out_type=() if rotation.in_place else jax.ShapeDtypeStruct(plan.shape, x.dtype),
        options=options,
        approx_math=True,  # Angles are within a turn, where the hardware's sine is accurate.
        # In place, a spare thread could otherwise read what the one that it repeats has written.
        unsafe_no_auto_barriers=not rotation.in_place or math.prod(plan.tile[:2]) == gpu.THREADS,
    )
    by_feature = [*fixed_point_turns(frequencies), *([streams] if rotation.streams else [])]
    lines = [lined(own, plan.seq_axes, plan.batch) for own in positions]
    lines += [lined(part, plan.feature_axes) for part in by_feature]
    if not rotation.in_place:
        return run(*lines, x.reshape(plan.shape)).reshape(x.shape)

    @pl.run_state
    def update(x_ref: Any) -> None:
        run(*lines, x_ref)

    return update(x.reshape(plan.shape)).reshape(x.shape)


def _kernel(plan: Plan, rotation: Rotation, block: list[jax.Array], *refs: Any) -> None:
    count = 3 if rotation.streams else 1
    positions_refs, (whole_ref, fraction_ref) = refs[:count], refs[count : count + 2]
    x_ref, out_ref = refs[-1 if rotation.in_place else -2], refs[-1]
    row, outer, first_position, inner = block
    own_seq, layout = pl.ds(first_position, plan.seq.size), plan.threads.split_layout
    turning, still = plan.turning, plan.still

    def places(start: jax.Array, plane: int = 0) -> list[tuple[Any, ...]]:
        """The tile that begins at this feature, in each of the block's heads."""
        own = pl.ds(start, turning.size)
        down, across = (own_seq, own) if plan.feature_minor else (own, own_seq)
        first_outer, first_inner = (
            row * plan.outer.extent + outer,
            plane * plan.inner.extent + inner,
        )
        heads = np.ndindex(plan.outer.size, plan.inner.size)
        return [(first_outer + i, down, first_inner + j, across) for i, j in heads]

    def line(ref: Any, axes: tuple[int, ...]) -> jax.Array:
        others = tuple(axis for axis in range(3) if axis not in axes)
        return gpu.spread(gpu.load(ref, layout.reduce(others)), plan.tile, axes, layout)

    def rotate(index: jax.Array) -> None:
        start = gpu.window(index, turning.size, turning.extent)
        sides = [places(start)]
        if plan.partner == "second_half":
            sides.append(places(start + turning.extent))
        elif plan.partner == "second_plane":
            sides.append(places(start, plane=1))
        # Every load is issued before the first store, which the compiler cannot move them past.
        loaded = [[gpu.load(x_ref.at[place], layout) for place in side] for side in sides]
        own = pl.ds(start, turning.size)
        positions, *others = (line(ref.at[row, own_seq], plan.seq_axes) for ref in positions_refs)
        for stream, other in enumerate(others, 1):
            is_own = line(refs[count + 2].at[own], plan.feature_axes) == np.int32(stream)
            positions = lax.select(is_own, other, positions)
        cos, sin = _cos_sin(
            positions,
            line(whole_ref.at[own], plan.feature_axes),
            line(fraction_ref.at[own], plan.feature_axes),
            rotation.gain,
        )
        for head in range(len(sides[0])):
            a, *partner = (side[head].astype(np.float32) for side in loaded)
            if partner:
                turned = [a * cos - partner[0] * sin, partner[0] * cos + a * sin]
            else:
                turned = [a * cos + _swap_neighbours(a, layout) * sin]
            for side, tile in zip(sides, turned, strict=True):
                gpu.store(out_ref.at[side[head]], tile.astype(out_ref.dtype))

    def copy(index: jax.Array) -> None:
        start = plan.features - still + gpu.window(index, turning.size, still)
        own = [place for plane in range(plan.planes) for place in places(start, plane)]
        for place, tile in [(place, gpu.load(x_ref.at[place], layout)) for place in own]:
            gpu.store(out_ref.at[place], tile)

    gpu.repeat(pl.cdiv(*turning), rotate)
    if still and not rotation.in_place:
        gpu.repeat(pl.cdiv(still, turning.size), copy)


def _cos_sin(
    positions: jax.Array, whole: jax.Array, fraction: jax.Array, gain: float
) -> tuple[jax.Array, jax.Array]:
    """The integer product wraps, which drops the whole turns; see `fixed_point_turns`."""
    phase = (positions * whole).astype(np.float32) + positions.astype(np.float32) * fraction
    angles = phase * np.float32(math.tau / 2**32)
    return lax.cos(angles) * np.float32(gain), lax.sin(angles) * np.float32(gain)


def _swap_neighbours(tile: jax.Array, layout: Any) -> jax.Array:
    """Exchanges elements 2i and 2i+1 of the last axis, bit for bit.

    Mosaic GPU has no strided slice. An element's partner is their integer sum less itself, and the
    masks that pick each pair are constants, which the compiler folds away.
    """
    bits = lax.bitcast_convert_type(tile, np.int32)
    pair = lax.shift_right_logical(gpu.iota(tile.shape, 2, layout), np.int32(1))
    sums = bits
    for index in range(tile.shape[2] // 2):
        total = lax.reduce_sum(jnp.where(pair == index, bits, np.int32(0)), (2,))
        sums = lax.select(pair == index, gpu.spread(total, tile.shape, (0, 1), layout), sums)
    return lax.bitcast_convert_type(sums - bits, np.float32)
