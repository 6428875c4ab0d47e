"""rope on the CPU, in one pass that computes its own sines and cosines."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from kernellib.backends import ffi
from kernellib.ops.rope.rotation import Rotation, fixed_point_turns


def rope(x: jax.Array, positions: jax.Array, *, rotation: Rotation) -> jax.Array:
    first, second = sorted((rotation.seq_axis, rotation.feature_axis))
    if math.prod(x.shape[second + 1 :]) > 1:
        # The kernel needs one of the two axes to be contiguous.
        seq_axis = rotation.seq_axis - (rotation.seq_axis > rotation.feature_axis)
        moved = dataclasses.replace(rotation, seq_axis=seq_axis, feature_axis=x.ndim - 1)
        turned = rope(jnp.moveaxis(x, rotation.feature_axis, -1), positions, rotation=moved)
        return jnp.moveaxis(turned, -1, rotation.feature_axis)
    whole_turns, fraction_turns = fixed_point_turns(rotation.frequencies)
    middle = math.prod(x.shape[first + 1 : second])
    return ffi.call(
        "rope",
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        [x, positions],
        frequencies=np.asarray(rotation.frequencies, np.float64),
        whole_turns=whole_turns,
        fraction_turns=fraction_turns,
        gain=np.float64(rotation.gain),
        interleaved=rotation.interleaved,
        seq_minor=rotation.seq_axis == second and positions.shape[-1] * middle > 1,
        middle=np.int64(middle),
        features=np.int64(x.shape[rotation.feature_axis]),
    )
