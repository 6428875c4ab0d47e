"""The static description of a rotation, and its sines and cosines."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

_TURN = 2.0**32


@dataclasses.dataclass(frozen=True)
class Rotation:
    """Which features turn, and how fast. The axes are not negative.

    `frequencies` has the radians per position of each pair; its negation undoes the rotation.
    `gain` multiplies the rotated features, and is 1 except under YaRN scaling.
    """

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    gain: float
    interleaved: bool
    seq_axis: int
    feature_axis: int

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.frequencies)

    def transposed(self) -> "Rotation":
        return dataclasses.replace(self, frequencies=tuple(-f for f in self.frequencies))


def fixed_point_turns(frequencies: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Each frequency in 2^-32 turns: a whole part that may wrap, and the fraction left over."""
    exact = np.asarray(frequencies, np.float64) * (_TURN / math.tau)
    whole = np.rint(exact)
    return np.mod(whole, _TURN).astype(np.uint32).view(np.int32), (exact - whole).astype(np.float32)


def cos_sin(
    positions: jax.Array, frequencies: tuple[float, ...], gain: float, dtype: DTypeLike = np.float32
) -> tuple[jax.Array, jax.Array]:
    """Two tables of shape `[*positions.shape, len(frequencies)]`, in float32 or float64."""
    positions = positions[..., None]
    leading = range(positions.ndim - 1)
    if np.dtype(dtype) == np.float64:
        angles = positions.astype(np.float64) * lax.expand_dims(np.asarray(frequencies), leading)
    else:
        # A float32 product is off by 0.06 rad at position 2^20. The integer product is exact, and
        # its overflow drops just the whole turns.
        whole, fraction = (lax.expand_dims(p, leading) for p in fixed_point_turns(frequencies))
        phase = (positions * whole).astype(np.float32) + positions.astype(np.float32) * fraction
        angles = phase * (math.tau / _TURN)
    return jnp.cos(angles) * gain, jnp.sin(angles) * gain
