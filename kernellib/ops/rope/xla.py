"""rope in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.ops.rope.rotation import Rotation, by_column, cos_sin


def rope(x: jax.Array, *streams: jax.Array, rotation: Rotation) -> jax.Array:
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
