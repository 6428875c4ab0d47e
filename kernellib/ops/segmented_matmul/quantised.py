"""The grouped product of quantised weights: its checks, its gradient and its sharding."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.backends import checks
from kernellib.backends.op import Apply
from kernellib.backends.sharding import Arrays, Dims, MeshAxes, Split, shard_start
from kernellib.ops.segmented_matmul.rules import GroupedMatmul


def check_operands(rhs: jax.Array, scales: jax.Array, transposed: bool) -> None:
    if rhs.dtype != np.int8 and not rhs.dtype.name.startswith("float8"):
        raise TypeError(f"with rhs_scales, rhs must be int8 or float8, got {rhs.dtype}")
    checks.require_float("rhs_scales", scales.dtype)
    k, n = rhs.shape[:0:-1] if transposed else rhs.shape[1:]
    blocks = scales.shape[1] if scales.ndim == 3 else 0
    if scales.shape != (len(rhs), blocks, n) or not blocks or k % blocks:
        raise ValueError(
            f"rhs_scales must have shape ({len(rhs)}, k_blocks, {n}), where k_blocks divides "
            f"k={k}, got {scales.shape}"
        )


@dataclasses.dataclass(frozen=True)
class ScaledMatmul(GroupedMatmul):
    """The scales `[groups, blocks, n]` are a fourth operand, in the dtype of the sums."""

    kernel = "scaled_matmul"
    linear_in = ((0,),)
    pulled_back_by_apply = (0,)
    weights = ()

    # As in the gradient: the scales' last axis is contracted, and their blocks cut the result.
    backward: bool = False

    @property
    def name(self) -> str:
        return GroupedMatmul.kernel

    def dims(self, *operands: Any) -> Dims:
        dims, scales = super().dims(*operands), ("groups", None, "k" if self.backward else "n")
        return dataclasses.replace(dims, operands=(*dims.operands, scales))

    def on_shard(self, apply: Apply, split: Split, operands: Arrays) -> Arrays:
        if axes := split.get("n" if self.backward else "k"):
            operands = [*operands[:3], _own_blocks(operands[3], axes)]
        return super().on_shard(apply, split, operands)

    def jvp(
        self, apply: Apply, operands: Arrays, results: Arrays, tangents: Sequence[Any]
    ) -> Arrays:
        raise TypeError(
            "with rhs_scales, grouped_matmul is differentiable in lhs alone; "
            "put rhs and rhs_scales through lax.stop_gradient"
        )

    def transpose(self, apply: Apply, cotangents: Arrays, operands: Sequence[Any]) -> Sequence[Any]:
        (cotangent,), (lhs, rhs, bounds, scales) = cotangents, operands
        if scales.dtype == np.float64:
            cotangent = cotangent.astype(np.float64)
        op = ScaledMatmul(self.precision, lhs.dtype, not self.transposed, not self.backward)
        return *apply(op, cotangent, rhs, bounds, scales), None, None, None


def _own_blocks(scales: jax.Array, axes: MeshAxes) -> jax.Array:
    """This shard's scales, over blocks so fine that none straddles two shards."""
    blocks, shards = scales.shape[1], lax.axis_size(axes)
    fine = math.lcm(blocks, shards)
    own = shard_start(axes, fine // shards) + jnp.arange(fine // shards, dtype=np.int32)
    return scales[:, own // (fine // blocks)]
