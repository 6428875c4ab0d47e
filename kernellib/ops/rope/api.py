"""Rotary position embedding."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from kernellib.backends import checks, primitive
from kernellib.backends.op import Apply, Op, Request
from kernellib.backends.selection import Implementation
from kernellib.backends.sharding import Arrays, Dims
from kernellib.ops.rope.rotation import Rotation
from kernellib.ops.rope.scaling import Scaling, freeze, frequencies_and_gain, turning_features


def rope(
    x: ArrayLike,
    positions: ArrayLike | Sequence[Any] | None = None,
    *,
    theta: float | None = None,
    interleaved: bool = True,
    seq_axis: int = -2,
    feature_axis: int = -1,
    rotary_dim: int | None = None,
    scaling: Mapping[str, Any] | None = None,
    implementation: Implementation | None = None,
    tiles: Mapping[str, int] | None = None,
) -> jax.Array:
    """Rotates feature pair `i` by the angle `position * theta ** (-2i / rotary_dim)`.

    Args:
      x: floats, such as `[batch, heads, seq, features]`.
      positions: integers, `[seq]` or `[batch, seq]` with batch as axis 0 of `x`. By default
        `0..seq-1`.
      theta: the base of the frequencies, by default the `rope_theta` of `scaling`, or 10,000.
      interleaved: a pair is features `(2i, 2i+1)` if true, else `(i, i + rotary_dim/2)`.
      seq_axis: the axis of `x` that positions run along.
      feature_axis: the axis of `x` that holds the pairs.
      rotary_dim: how many features turn, by default the `partial_rotary_factor` of `scaling`,
        or all. The rest pass through.
      scaling: a Hugging Face `rope_parameters` mapping of type default, linear, llama3 or yarn.
      implementation: `None` takes the tuned kernel where it serves, and XLA elsewhere.
      tiles: tile sizes by name, for a Mosaic kernel.

    Returns:
      An array of the shape and dtype of `x`.

    >>> import jax.numpy as jnp, kernellib as kl
    >>> print("%.3f %.3f" % tuple(kl.rope(jnp.array([[1.0, 0.0]]), [257])[0]))
    0.819 -0.573
    """
    return _rope(
        checks.as_array("x", x),
        None if positions is None else checks.as_indices("positions", positions),
        *freeze(scaling, theta),
        checks.as_flag("interleaved", interleaved),
        checks.as_integer("seq_axis", seq_axis),
        checks.as_integer("feature_axis", feature_axis),
        None if rotary_dim is None else checks.as_integer("rotary_dim", rotary_dim),
        implementation,
        checks.as_tiles(tiles),
    )


@functools.partial(jax.jit, static_argnums=range(2, 10), inline=True)
def _rope(
    x: jax.Array,
    positions: jax.Array | None,
    scaling: Scaling,
    theta: float,
    interleaved: bool,
    seq_axis: int,
    feature_axis: int,
    rotary_dim: int | None,
    implementation: str | None,
    tiles: checks.Tiles,
) -> jax.Array:
    request = Request(implementation, tiles)
    checks.require_float("x", x.dtype)
    seq_axis = checks.as_axis("seq_axis", seq_axis, x.shape)
    feature_axis = checks.as_axis("feature_axis", feature_axis, x.shape)
    if seq_axis == feature_axis:
        raise ValueError(f"seq_axis and feature_axis must differ, but both are axis {seq_axis}")
    features = x.shape[feature_axis]
    rotary_dim = turning_features(features, rotary_dim, scaling)
    if rotary_dim % 2 or not 0 <= rotary_dim <= features:
        raise ValueError(
            f"rotary_dim must be even and at most the {features} features of x, got {rotary_dim}"
        )
    positions = _checked_positions(positions, x.shape, seq_axis, feature_axis)
    if rotary_dim == 0:
        return x
    frequencies, gain = frequencies_and_gain(theta, rotary_dim, scaling)
    rotation = Rotation(frequencies, gain, interleaved, seq_axis, feature_axis)
    return primitive.apply(Rope(rotation), request, x, positions)[0]


def _checked_positions(
    positions: jax.Array | None, shape: tuple[int, ...], seq_axis: int, feature_axis: int
) -> jax.Array:
    seq = shape[seq_axis]
    if positions is None:
        if seq > checks.INT32_MAX:
            raise ValueError(f"x must be shorter than 2**31 along seq_axis, got {shape}")
        return jnp.arange(seq, dtype=np.int32)
    allowed = [(seq,), (shape[0], seq)] if seq_axis and feature_axis else [(seq,)]
    if positions.shape == (1, seq):
        positions = positions[0]
    if positions.shape not in allowed:
        raise ValueError(
            f"positions must have shape {' or '.join(map(str, allowed))} for x of shape {shape} "
            f"with seq_axis={seq_axis}, got {positions.shape}"
        )
    return checks.saturate_int32(positions)


@dataclasses.dataclass(frozen=True)
class Rope(Op):
    """Operands: `x`, and int32 positions whose shape is some leading axes of `x`, then `seq`."""

    package = "kernellib.ops.rope"
    kernel = "rope"
    linear_in = ((0,),)
    pulled_back_by_apply = (0,)

    rotation: Rotation

    def results(self, *operands: Any) -> Sequence[jax.ShapeDtypeStruct]:
        return operands[:1]

    def dims(self, *operands: Any) -> Dims:
        x, positions = operands
        labels = tuple(None if i == self.rotation.feature_axis else f"x{i}" for i in range(x.ndim))
        shared = (*labels[: positions.ndim - 1], labels[self.rotation.seq_axis])
        return Dims((labels, shared), (labels,))

    def transpose(self, apply: Apply, cotangents: Arrays, operands: Sequence[Any]) -> Sequence[Any]:
        return *apply(Rope(self.rotation.transposed()), cotangents[0], operands[1]), None

    def vmap(
        self, apply: Apply, operands: Arrays, axes: Sequence[int | None]
    ) -> tuple[Arrays, Sequence[int]] | None:
        (x, positions), (x_axis, positions_axis) = operands, axes
        if x_axis is None:
            return None
        if positions_axis is None:
            axis = positions.ndim - 1
            x = jnp.moveaxis(x, x_axis, axis)
        else:
            axis = 0
            x, positions = jnp.moveaxis(x, x_axis, 0), jnp.moveaxis(positions, positions_axis, 0)
        old = self.rotation
        new = dataclasses.replace(old, seq_axis=old.seq_axis + 1, feature_axis=old.feature_axis + 1)
        return apply(Rope(new), x, positions), [axis]
