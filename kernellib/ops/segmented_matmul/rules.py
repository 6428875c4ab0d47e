"""Gradients and sharding of the two products, each of which is part of the other's gradient."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.backends.op import Apply, Op
from kernellib.backends.sharding import Arrays, Dims, Split, shard_start


@dataclasses.dataclass(frozen=True)
class Product(Op):
    """Operands: `lhs`, `rhs`, and int32 bounds that start at 0, never fall and stay in range."""

    package = "kernellib.ops.segmented_matmul"
    linear_in = ((0,), (1,))

    precision: lax.Precision | None
    out_dtype: np.dtype

    def on_shard(self, apply: Apply, split: Split, operands: Arrays) -> Arrays:
        lhs, rhs, bounds = operands
        labels = self.dims(*operands).operands[0]
        if axes := split.get("cut"):
            length = lhs.shape[labels.index("cut")]
            bounds = jnp.clip(bounds - shard_start(axes, length), 0, length)
        summed = split.get(labels[1] or "", ()) + split.get("groups", ())
        if not summed:
            return apply(self, lhs, rhs, bounds)
        wide = self if self.out_dtype.itemsize >= 4 else type(self)(self.precision, np.dtype("f4"))
        if axes := split.get("groups"):
            # The rows before this device's groups must give zeros, so roll them to the end.
            mine = lax.dynamic_slice_in_dim(bounds, shard_start(axes, len(rhs)), len(rhs) + 1)
            (part,) = apply(wide, jnp.roll(lhs, -mine[0], 0), rhs, mine - mine[0])
            part = jnp.roll(part, mine[0], 0)
        else:
            (part,) = apply(wide, lhs, rhs, bounds)
        return [lax.psum(part, summed).astype(self.out_dtype)]

    def pull_back(
        self, apply: Apply, kind: type["Product"], like: Any, lhs: Any, rhs: Any, bounds: jax.Array
    ) -> jax.Array:
        """A cotangent for the operand `like`, from arrays whose dtypes may differ."""
        dtype = lhs.dtype if lhs.dtype == rhs.dtype else max(np.dtype("f4"), lhs.dtype, key=_width)
        dtype = max(dtype, rhs.dtype, key=_width)
        op = kind(self.precision, like.dtype)
        return apply(op, lhs.astype(dtype), rhs.astype(dtype), bounds)[0]


def _width(dtype: np.dtype) -> int:
    return dtype.itemsize


@dataclasses.dataclass(frozen=True)
class SegmentedMatmul(Product):
    kernel = "segmented_matmul"

    def results(self, *operands: Any) -> Sequence[jax.ShapeDtypeStruct]:
        lhs, rhs, bounds = operands
        shape = bounds.shape[0] - 1, lhs.shape[0], rhs.shape[1]
        return [jax.ShapeDtypeStruct(shape, self.out_dtype)]

    def dims(self, *operands: Any) -> Dims:
        return Dims((("m", "cut"), ("cut", "n"), (None,)), ((None, "m", "n"),))

    def transpose(self, apply: Apply, cotangents: Arrays, operands: Sequence[Any]) -> Sequence[Any]:
        (cotangent,), (lhs, rhs, bounds) = cotangents, operands
        if isinstance(lhs, jax.ShapeDtypeStruct):
            return (
                self.pull_back(apply, GroupedMatmul, lhs, rhs, cotangent.mT, bounds).T,
                None,
                None,
            )
        return None, self.pull_back(apply, GroupedMatmul, rhs, lhs.T, cotangent, bounds), None


@dataclasses.dataclass(frozen=True)
class GroupedMatmul(Product):
    kernel = "grouped_matmul"

    def results(self, *operands: Any) -> Sequence[jax.ShapeDtypeStruct]:
        lhs, rhs, _ = operands
        return [jax.ShapeDtypeStruct((lhs.shape[0], rhs.shape[2]), self.out_dtype)]

    def dims(self, *operands: Any) -> Dims:
        return Dims((("cut", "k"), ("groups", "k", "n"), (None,)), (("cut", "n"),))

    def transpose(self, apply: Apply, cotangents: Arrays, operands: Sequence[Any]) -> Sequence[Any]:
        (cotangent,), (lhs, rhs, bounds) = cotangents, operands
        if isinstance(lhs, jax.ShapeDtypeStruct):
            return self.pull_back(apply, GroupedMatmul, lhs, cotangent, rhs.mT, bounds), None, None
        return None, self.pull_back(apply, SegmentedMatmul, rhs, lhs.T, cotangent, bounds), None
