"""rope on the CPU, in one pass that computes its own sines and cosines."""

import math

import jax
import numpy as np

from kernellib.backends.native import ffi
from kernellib.ops.rope.rotation import Rotation, fixed_point_turns


def rope(x: jax.Array, *positions: jax.Array, rotation: Rotation) -> jax.Array:
    first, second = sorted((rotation.seq_axis, rotation.feature_axis))
    whole_turns, fraction_turns = fixed_point_turns(rotation.frequencies)
    middle, inner = math.prod(x.shape[first + 1 : second]), math.prod(x.shape[second + 1 :])
    return ffi.call(
        "rope",
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        [x, *positions],
        {0: 0} if rotation.in_place else None,
        frequencies=np.asarray(rotation.frequencies, np.float64),
        whole_turns=whole_turns,
        fraction_turns=fraction_turns,
        streams=np.asarray(rotation.streams or (0,), np.int32),
        gain=np.float64(rotation.gain),
        interleaved=rotation.interleaved,
        seq_minor=rotation.seq_axis == second and positions[0].shape[-1] * middle > 1,
        middle=np.int64(middle),
        inner=np.int64(inner),
        features=np.int64(x.shape[rotation.feature_axis]),
    )
