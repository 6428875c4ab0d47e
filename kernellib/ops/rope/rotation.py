"""The static description of a rotation, and its sines and cosines."""

import dataclasses
import math
from collections.abc import Sequence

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
    `gain` multiplies the rotated features, and is 1 except under YaRN and LongRoPE. Under M-RoPE,
    `streams` says which of several arrays of positions turns each pair.
    """

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    gain: float
    interleaved: bool
    seq_axis: int
    feature_axis: int
    streams: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    in_place: bool = False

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


def by_column(positions: Sequence[jax.Array], streams: Sequence[int]) -> jax.Array:
    """The positions with one more axis, which runs along `streams` or else has one entry."""
    chosen = positions[0][..., None]
    for stream, own in enumerate(positions[1:], 1):
        is_own = lax.expand_dims(np.equal(streams, stream), range(own.ndim))
        chosen = jnp.where(is_own, own[..., None], chosen)
    return chosen


def cos_sin(
    positions: jax.Array, frequencies: tuple[float, ...], gain: float, dtype: DTypeLike = np.float32
) -> tuple[jax.Array, jax.Array]:
    """Two tables in float32 or float64, from the positions that `by_column` gives."""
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
