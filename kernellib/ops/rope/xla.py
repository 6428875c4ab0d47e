"""rope in plain JAX."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.ops.rope.rotation import Rotation, by_column, cos_sin

_PIECES, _LEAST_BYTES_TO_CUT = 32, 1 << 20


def rope(x: jax.Array, *streams: jax.Array, rotation: Rotation) -> jax.Array:
    # JAX 0.10's CPU compiler passes over all of a bfloat16 array to update a piece.
    is_widened = x.dtype == jnp.bfloat16 and jax.__version_info__ < (0, 11)
    if rotation.in_place and x.nbytes >= _LEAST_BYTES_TO_CUT and not is_widened:
        return _piece_by_piece(x, streams, rotation)
    return _turned(x, streams, rotation)


def _piece_by_piece(x: jax.Array, streams: Sequence[jax.Array], rotation: Rotation) -> jax.Array:
    """XLA overwrites nothing that a neighbour still reads, so only a piece is copied at a time."""
    axis = max((i for i in range(x.ndim) if i != rotation.feature_axis), key=x.shape.__getitem__)
    shared = (*range(streams[0].ndim - 1), rotation.seq_axis)

    def turn(x: jax.Array, start: jax.Array | int, size: int) -> jax.Array:
        own = streams
        if axis in shared:
            own = [lax.dynamic_slice_in_dim(a, start, size, shared.index(axis)) for a in streams]
        turned = _turned(lax.dynamic_slice_in_dim(x, start, size, axis), own, rotation)
        return lax.dynamic_update_slice_in_dim(x, turned, start, axis)

    size = -(-x.shape[axis] // _PIECES)
    whole, rest = divmod(x.shape[axis], size)
    x = lax.fori_loop(0, whole, lambda i, x: turn(x, i * size, size), x)
    return turn(x, whole * size, rest) if rest else x


def _turned(x: jax.Array, streams: Sequence[jax.Array], rotation: Rotation) -> jax.Array:
    wide = np.float64 if x.dtype == np.float64 else np.float32
    axis, rotary_dim = rotation.feature_axis, rotation.rotary_dim
    positions = by_column(streams, rotation.streams)
    # Without the barrier XLA fuses the sines into the product, and computes them for every head.
    tables = lax.optimization_barrier(cos_sin(positions, rotation.frequencies, rotation.gain, wide))

    turning = lax.slice_in_dim(x, 0, rotary_dim, axis=axis).astype(wide)
    pairs = (rotary_dim // 2, 2) if rotation.interleaved else (2, rotary_dim // 2)
    member = axis + 1 if rotation.interleaved else axis
    a, b = jnp.unstack(turning.reshape(*x.shape[:axis], *pairs, *x.shape[axis + 1 :]), axis=member)
    table_axes = (*range(positions.ndim - 2), rotation.seq_axis, axis)
    if rotation.seq_axis > axis:
        tables, table_axes = (tables[0].mT, tables[1].mT), tuple(sorted(table_axes))
    cos, sin = (lax.broadcast_in_dim(table, a.shape, table_axes) for table in tables)
    turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], member)
    still = lax.slice_in_dim(x, rotary_dim, None, axis=axis)
    return jnp.concatenate([turned.reshape(turning.shape).astype(x.dtype), still], axis)
