"""Rotary embedding on a TPU: one streaming pass, in whatever order XLA stores the array.

XLA computes the sines and cosines, once for each position; in the kernel they would be computed
again for each head.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kernellib.backends import tpu
from kernellib.backends.errors import UnsupportedError
from kernellib.backends.options import KernelOptions
from kernellib.ops.rope.rotation import Rotation, by_column, fixed_point_turns

_ELEMENTS = 2**18


def rope(
    x: jax.Array, *positions: jax.Array, rotation: Rotation, options: KernelOptions
) -> jax.Array:
    tpu.require_dtype("x", x.dtype, (np.float32, jnp.bfloat16))
    features = x.shape[rotation.feature_axis]
    elements = options.tile_sizes(elements=_ELEMENTS)["elements"]

    order = tpu.storage_order(x.shape, x.dtype)
    cos, sin = (table.transpose(order) for table in _tables(x.shape, positions, rotation))
    x = x.transpose(order)
    axis, last = order.index(rotation.feature_axis), x.ndim - 1

    # A roll needs whole registers, so the block may overhang the features.
    steps = {last - 1: tpu.SUBLANES, last: tpu.LANES}
    width = pl.align_to(features, steps.get(axis, 1))
    most = _ELEMENTS // math.prod(step for a, step in steps.items() if a != axis)
    if width > most:
        raise UnsupportedError(f"x has {features} features, and a block of its shape holds {most}")
    shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
    block = tpu.block_shape(shape, elements, steps=steps | {axis: width}, grow=range(last, -1, -1))

    # The axes that share a table run innermost, so each block of a table is fetched once.
    shared = [cos.shape[a] < x.shape[a] for a in range(x.ndim)]
    loops = sorted(range(x.ndim), key=shared.__getitem__)

    def spec(broadcast: list[bool]) -> pl.BlockSpec:
        return pl.BlockSpec(
            [1 if flag else size for size, flag in zip(block, broadcast, strict=True)],
            lambda *ids: [0 if flag else ids[loops.index(a)] for a, flag in enumerate(broadcast)],
        )

    # The interpreter pads an array to whole blocks, and fails to trim one that is aliased.
    can_alias = not (options.interpret and np.mod(x.shape, block).any())
    whole = spec([False] * x.ndim)
    rotated = tpu.call(
        functools.partial(_kernel, rotation=rotation, axis=axis, features=features),
        x,
        cos,
        sin,
        name="rope",
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=[pl.cdiv(x.shape[a], block[a]) for a in loops],
        in_specs=[whole, spec(shared), spec(shared)],
        out_specs=whole,
        aliases={0: 0} if rotation.in_place and can_alias else None,
        semantics=["parallel"] * x.ndim,
        options=options,
    )
    return rotated.transpose(np.argsort(order))


def _tables(
    shape: tuple[int, ...], streams: Sequence[jax.Array], rotation: Rotation
) -> tuple[jax.Array, ...]:
    """Each feature's cosine and signed sine, in arrays that broadcast against `shape`."""

    def by_feature(first: Any, second: Any) -> np.ndarray:
        both = np.stack([first, second], axis=1 if rotation.interleaved else 0).ravel()
        return np.pad(both, (0, shape[rotation.feature_axis] - both.size))

    # The first of a pair takes minus the sine, which is the sine of minus the angle.
    signed = by_feature(np.negative(rotation.frequencies), rotation.frequencies)
    positions = by_column(streams, by_feature(rotation.streams, rotation.streams).tolist())
    tables = (table * rotation.gain for table in _cos_sin(positions, tuple(signed)))
    axes = (*range(positions.ndim - 2), rotation.seq_axis, rotation.feature_axis)
    others = [axis for axis in range(len(shape)) if axis not in axes]
    return tuple(lax.expand_dims(table.transpose(np.argsort(axes)), others) for table in tables)


def _cos_sin(positions: jax.Array, frequencies: tuple[float, ...]) -> tuple[jax.Array, jax.Array]:
    """As `rotation.cos_sin`, by short series.

    XLA's sine spends most of its code on huge angles, and was longer than the kernel it feeds.
    """
    leading = range(positions.ndim - 1)
    whole, fraction = (lax.expand_dims(part, leading) for part in fixed_point_turns(frequencies))
    phase = positions * whole + (positions.astype(np.float32) * fraction).astype(np.int32)
    # Doubling drops a half turn, which leaves an angle within 90 degrees and changes both signs.
    doubled = phase << 1
    sign = (1 | (phase ^ doubled) >> 31).astype(np.float32)
    angle = doubled.astype(np.float32) * (math.pi / 2**32)

    def series(first: int) -> jax.Array:
        total = jnp.zeros_like(angle)
        for power in reversed(range(first, 14, 2)):
            total = 1 / math.factorial(power) - total * (angle * angle)
        return total * sign

    return series(0), series(1) * angle


def _kernel(
    x_ref: tpu.Ref,
    cos_ref: tpu.Ref,
    sin_ref: tpu.Ref,
    out_ref: tpu.Ref,
    *,
    rotation: Rotation,
    axis: int,
    features: int,
) -> None:
    x = x_ref[...].astype(np.float32)
    width, feature = x.shape[axis], tpu.iota(x.shape, axis)
    distance = 1 if rotation.interleaved else rotation.rotary_dim // 2
    partner = pltpu.roll(x, distance, axis)
    if 2 * distance != width:
        is_first = feature & 1 == 0 if rotation.interleaved else feature < distance
        partner = jnp.where(is_first, pltpu.roll(x, width - distance, axis), partner)
    rotated = x * cos_ref[...] + partner * sin_ref[...]
    if rotation.rotary_dim < features:
        rotated = jnp.where(feature < rotation.rotary_dim, rotated, x)
    out_ref[...] = rotated.astype(out_ref.dtype)
