"""Rotary position embedding."""

import dataclasses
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
from kernellib.ops.rope.parameters import BY_LENGTH, Scaling, freeze
from kernellib.ops.rope.rotation import Rotation
from kernellib.ops.rope.scaling import (
    frequencies_and_gain,
    mrope_streams,
    require_stream_layout,
    turning_features,
)


def rope(
    x: ArrayLike,
    positions: ArrayLike | Sequence[Any] | None = None,
    *,
    theta: float | None = None,
    interleaved: bool | None = None,
    seq_axis: int = -2,
    feature_axis: int = -1,
    rotary_dim: int | None = None,
    scaling: Mapping[str, Any] | None = None,
    seq_len: int | None = None,
    in_place: bool = False,
    implementation: Implementation | None = None,
    tiles: Mapping[str, int] | None = None,
) -> jax.Array:
    """Rotates feature pair `i` by the angle `position * theta ** (-2i / rotary_dim)`.

    Args:
      x: floats, such as `[batch, heads, seq, features]`.
      positions: integers, `[seq]` or `[batch, seq]` with batch as axis 0 of `x`. By default
        `0..seq-1`. With an `mrope_section` in `scaling`, also `[3, batch, seq]`.
      theta: the base of the frequencies, by default the `rope_theta` of `scaling`, or 10,000.
      interleaved: a pair is features `(2i, 2i+1)` if true, else `(i, i + rotary_dim/2)`.
        It must be given with `scaling`. Otherwise it is true by default.
      seq_axis: the axis of `x` that positions run along.
      feature_axis: the axis of `x` that holds the pairs.
      rotary_dim: how many features turn, by default the `partial_rotary_factor` of `scaling`,
        or all. The rest pass through.
      scaling: a transformers `rope_parameters` mapping of type default, linear, dynamic, llama3,
        yarn, longrope, proportional or mrope. Add the model's `max_position_embeddings` to it
        where the type needs that. A key that rope cannot honour, or does not know, is an error.
      seq_len: the last position plus one, known when tracing. dynamic and longrope need it,
        and refuse a position past it.
      in_place: the result takes the buffer of `x`, which outside `jit` is donated.
      implementation: `None` takes a tuning table's choice, or else native on a CPU, or else XLA.
      tiles: tile sizes by name, for a Mosaic kernel that `implementation` names.

    Returns:
      An array of the shape and dtype of `x`.

    >>> import jax.numpy as jnp, kernellib as kl
    >>> print("%.3f %.3f" % tuple(kl.rope(jnp.array([[1.0, 0.0]]), [257])[0]))
    0.819 -0.573
    """
    in_place = checks.as_flag("in_place", in_place)
    x = checks.as_array("x", x)
    indices = None if positions is None else checks.as_indices("positions", positions)
    frozen, theta = freeze(scaling, theta, seq_len)
    if frozen and dict(frozen)["type"] in BY_LENGTH:
        if indices is not None:
            checks.check_once(_check_length, checks.as_integer("seq_len", seq_len), indices)
        elif isinstance(seq := x.shape[checks.as_axis("seq_axis", seq_axis, x.shape)], int):
            _check_length(checks.as_integer("seq_len", seq_len), np.array(seq - 1))
    return _JITTED[in_place](
        x,
        indices,
        frozen,
        theta,
        _is_interleaved(interleaved, scaling),
        checks.as_integer("seq_axis", seq_axis),
        checks.as_integer("feature_axis", feature_axis),
        None if rotary_dim is None else checks.as_integer("rotary_dim", rotary_dim),
        in_place,
        implementation,
        checks.as_tiles(tiles),
    )


def _is_interleaved(interleaved: bool | None, scaling: Mapping[str, Any] | None) -> bool:
    if interleaved is not None:
        return checks.as_flag("interleaved", interleaved)
    if scaling is not None:
        raise ValueError(
            "with scaling, rope needs interleaved, since a configuration does not say how features "
            "are paired: interleaved=False pairs (i, i + rotary_dim/2), as transformers' Llama, "
            "Qwen and most others need; interleaved=True pairs (2i, 2i+1), as Cohere and GLM need"
        )
    return True


def _check_length(seq_len: int, positions: np.ndarray) -> None:
    if (last := checks.extremes(positions)[1]) >= seq_len:
        raise ValueError(
            f"seq_len must be at least the last position plus one, {last + 1}, got {seq_len}"
        )


def _rope(
    x: jax.Array,
    positions: jax.Array | None,
    scaling: Scaling,
    theta: float,
    interleaved: bool,
    seq_axis: int,
    feature_axis: int,
    rotary_dim: int | None,
    in_place: bool,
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
    given: list[jax.Array | None] = [positions]
    if "mrope_section" in dict(scaling) and positions is not None and positions.ndim == 3:
        if len(positions) != 3:
            raise ValueError(f"positions must have shape [3, batch, seq], got {positions.shape}")
        require_stream_layout(scaling)
        given = list(positions)
    checked = [_checked_positions(own, x.shape, seq_axis, feature_axis) for own in given]
    if rotary_dim == 0:
        return x
    frequencies, gain = frequencies_and_gain(theta, rotary_dim, scaling)
    streams = mrope_streams(rotary_dim, scaling)
    # Text has one position for all three streams.
    streams = streams if checked[1:] else ()
    rotation = Rotation(frequencies, gain, interleaved, seq_axis, feature_axis, streams, in_place)
    return primitive.apply(Rope(rotation), request, x, *checked)[0]


_JITTED = [
    jax.jit(_rope, static_argnums=range(2, 11), donate_argnums=donated, inline=True)
    for donated in ((), (0,))
]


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
    """Operands: `x`, and each stream's int32 positions: some leading axes of `x`, then `seq`."""

    package = "kernellib.ops.rope"
    kernel = "rope"
    linear_in = ((0,),)
    pulled_back_by_apply = (0,)

    rotation: Rotation

    def results(self, *operands: Any) -> Sequence[jax.ShapeDtypeStruct]:
        return operands[:1]

    def dims(self, *operands: Any) -> Dims:
        x, *positions = operands
        labels = tuple(None if i == self.rotation.feature_axis else f"x{i}" for i in range(x.ndim))
        shared = (*labels[: positions[0].ndim - 1], labels[self.rotation.seq_axis])
        return Dims((labels, *[shared] * len(positions)), (labels,))

    def transpose(self, apply: Apply, cotangents: Arrays, operands: Sequence[Any]) -> Sequence[Any]:
        op, positions = Rope(self.rotation.transposed()), operands[1:]
        return *apply(op, cotangents[0], *positions), *[None] * len(positions)

    def vmap(
        self, apply: Apply, operands: Arrays, axes: Sequence[int | None]
    ) -> tuple[Arrays, Sequence[int]] | None:
        # The streams are rows of one array, so they are mapped alike.
        (x, *positions), (x_axis, positions_axis, *_) = operands, axes
        if x_axis is None:
            return None
        if positions_axis is None:
            axis = positions[0].ndim - 1
            x = jnp.moveaxis(x, x_axis, axis)
        else:
            axis = 0
            x, *positions = (
                jnp.moveaxis(a, i or 0, 0) for a, i in zip(operands, axes, strict=True)
            )
        old = self.rotation
        new = dataclasses.replace(old, seq_axis=old.seq_axis + 1, feature_axis=old.feature_axis + 1)
        return apply(Rope(new), x, *positions), [axis]
