"""rope in plain JAX."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.backends import widening
from kernellib.ops.rope.rotation import Rotation, by_column, cos_sin

_PIECES, _PIECES_IF_WIDENED, _LEAST_BYTES_TO_CUT = 32, 8, 1 << 20


def rope(x: jax.Array, *streams: jax.Array, rotation: Rotation) -> jax.Array:
    if not (rotation.in_place and x.nbytes >= _LEAST_BYTES_TO_CUT):
        return _turned(x, streams, rotation)
    in_pieces = functools.partial(_piece_by_piece, streams=streams, rotation=rotation)
    if not widening.is_widened(x.dtype):
        return in_pieces(x)
    on_a_cpu = functools.partial(in_pieces, pieces=_PIECES_IF_WIDENED, update=_select)
    return lax.platform_dependent(x, cpu=on_a_cpu, default=in_pieces)


def _select(x: jax.Array, piece: jax.Array, start: jax.Array, axis: int) -> jax.Array:
    """An update as one pass over all of `x`, which needs no copy of it."""
    within = lax.iota(np.int32, x.shape[axis]) - start
    spread = jnp.take(piece, within, axis, mode="clip")
    is_own = lax.broadcast_in_dim((within >= 0) & (within < piece.shape[axis]), x.shape, (axis,))
    return lax.select(is_own, spread, x)


def _piece_by_piece(
    x: jax.Array,
    streams: Sequence[jax.Array],
    rotation: Rotation,
    pieces: int = _PIECES,
    update: Callable[..., jax.Array] = lax.dynamic_update_slice_in_dim,
) -> jax.Array:
    """XLA overwrites nothing that a neighbour still reads, so only a piece is copied at a time."""
    axis = max((i for i in range(x.ndim) if i != rotation.feature_axis), key=x.shape.__getitem__)
    shared = (*range(streams[0].ndim - 1), rotation.seq_axis)
    length = x.shape[axis]
    size = -(-length // pieces)

    def turn(index: jax.Array, x: jax.Array) -> jax.Array:
        start, own = jnp.minimum(index * size, length - size), streams
        if axis in shared:
            own = [lax.dynamic_slice_in_dim(a, start, size, shared.index(axis)) for a in streams]

        def read() -> jax.Array:
            piece = lax.dynamic_slice_in_dim(x, start, size, axis)
            turned = _turned(piece, own, rotation)
            if length % size == 0:
                return turned
            # The last piece steps back over what is already turned.
            is_new = start + lax.broadcasted_iota(np.int32, piece.shape, axis) >= index * size
            return lax.select(is_new, turned, piece)

        piece = widening.read_first(read, start) if widening.is_widened(x.dtype) else read()
        return update(x, piece, start, axis)

    return lax.fori_loop(np.int32(0), np.int32(-(-length // size)), turn, x)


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
