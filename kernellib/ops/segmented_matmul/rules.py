"""Gradients and sharding of the two products, each of which is part of the other's gradient."""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.backends.checks import INT32_MAX
from kernellib.backends.errors import UnsupportedError
from kernellib.backends.levels import Level
from kernellib.backends.op import Apply, Op
from kernellib.backends.options import KernelOptions
from kernellib.backends.sharding import Arrays, Dims, MeshAxes, Split, shard_start
from kernellib.ops.segmented_matmul.precision import Algorithm, Precision


@dataclasses.dataclass(frozen=True)
class Product(Op):
    """Operands: `lhs`, `rhs`, and int32 bounds that never fall and stay in range."""

    package = "kernellib.ops.segmented_matmul"
    linear_in: ClassVar[tuple[tuple[int, ...], ...]] = ((0,), (1,))
    pulled_back_by_apply: ClassVar[tuple[int, ...]] = (0, 1)
    # The dimensions whose shards each give a part of a sum.
    summed_labels: ClassVar[tuple[str, ...]]

    precision: Precision
    out_dtype: np.dtype
    # The last two axes are swapped: of lhs in the segmented product, of rhs in the grouped one.
    transposed: bool = False

    def require_precision(self, module: ModuleType) -> None:
        if isinstance(self.precision, Algorithm) and not hasattr(module, "TAKES_ALGORITHMS"):
            raise UnsupportedError(f"it has no dot algorithm {self.precision} for these operands")

    def call(self, module: ModuleType, operands: Arrays, **options: KernelOptions) -> Any:
        self.require_precision(module)
        return super().call(module, operands, **options)

    def on_shard(self, apply: Apply, split: Split, operands: Arrays) -> Arrays:
        lhs, rhs, bounds, *scales = operands
        labels = self.dims(*operands).operands[0]
        if axes := split.get("cut"):
            length = lhs.shape[labels.index("cut")]
            bounds = jnp.clip(bounds - shard_start(axes, length), 0, length)
        summed = sum((split.get(label, ()) for label in self.summed_labels), ())
        is_narrow = summed and self.out_dtype.itemsize < 4
        op = dataclasses.replace(self, out_dtype=np.dtype("f4")) if is_narrow else self
        if axes := split.get("groups"):
            bounds = _own_bounds(bounds, axes)
        (part,) = apply(op, lhs, rhs, bounds, *scales)
        return [lax.psum(part, summed).astype(self.out_dtype) if summed else part]

    def pull_back(
        self, apply: Apply, kind: type["Product"], transposed: bool, like: Any, *operands: Any
    ) -> jax.Array:
        """A cotangent for the operand `like`, from arrays whose dtypes may differ."""
        lhs, rhs, bounds = operands
        dtype = lhs.dtype if lhs.dtype == rhs.dtype else max(np.dtype("f4"), lhs.dtype, key=_width)
        dtype = max(dtype, rhs.dtype, key=_width)
        op = kind(self.precision, like.dtype, transposed)
        return apply(op, lhs.astype(dtype), rhs.astype(dtype), bounds)[0]


def _width(dtype: np.dtype) -> int:
    return dtype.itemsize


def _own_bounds(bounds: jax.Array, axes: MeshAxes) -> jax.Array:
    groups = (len(bounds) - 1) // lax.axis_size(axes)
    return lax.dynamic_slice_in_dim(bounds, shard_start(axes, groups), groups + 1)


def _interleaved(x: jax.Array) -> jax.Array:
    """`[batch, rows, columns]` as one matrix, in which each row is followed by its like."""
    return x.swapaxes(0, 1).reshape(-1, x.shape[2])


@dataclasses.dataclass(frozen=True)
class SegmentedMatmul(Product):
    kernel = "segmented_matmul"
    summed_labels = ("cut",)

    def results(self, *operands: Any) -> Sequence[jax.ShapeDtypeStruct]:
        lhs, rhs, bounds = operands
        shape = bounds.shape[0] - 1, lhs.shape[self.transposed], rhs.shape[1]
        return [jax.ShapeDtypeStruct(shape, self.out_dtype)]

    def dims(self, *operands: Any) -> Dims:
        lhs = ("cut", "m") if self.transposed else ("m", "cut")
        # Transposed, it gives the gradient of weights.
        stays = -1 if self.transposed else 0
        return Dims((lhs, ("cut", "n"), (None,)), (("groups", "m", "n"),), stays)

    def fold(self, apply: Apply, operands: Arrays, level: Level) -> Arrays | None:
        lhs, rhs, bounds = operands
        if level != Level((True, True, False), True) or len(rhs) * rhs.shape[1] > INT32_MAX:
            return None
        op, tall = dataclasses.replace(self, transposed=True), lhs if self.transposed else lhs.mT
        return apply(op, _interleaved(tall), _interleaved(rhs), bounds * len(rhs))

    def transpose(self, apply: Apply, cotangents: Arrays, operands: Sequence[Any]) -> Sequence[Any]:
        (cotangent,), (lhs, rhs, bounds) = cotangents, operands
        kind = GroupedMatmul if self.transposed else GroupedColumns
        if isinstance(lhs, jax.ShapeDtypeStruct):
            return self.pull_back(apply, kind, True, lhs, rhs, cotangent, bounds), None, None
        return None, self.pull_back(apply, kind, False, rhs, lhs, cotangent, bounds), None


@dataclasses.dataclass(frozen=True)
class GroupedMatmul(Product):
    kernel = "grouped_matmul"
    weights: ClassVar[tuple[int, ...]] = (1,)
    summed_labels = ("k", "groups")

    def results(self, *operands: Any) -> Sequence[jax.ShapeDtypeStruct]:
        lhs, rhs, *_ = operands
        shape = lhs.shape[0], rhs.shape[1 if self.transposed else 2]
        return [jax.ShapeDtypeStruct(shape, self.out_dtype)]

    def dims(self, *operands: Any) -> Dims:
        rhs = ("groups", "n", "k") if self.transposed else ("groups", "k", "n")
        return Dims((("cut", "k"), rhs, (None,)), (("cut", "n"),), stays=1)

    def call(self, module: ModuleType, operands: Arrays, **options: KernelOptions) -> Any:
        lhs, rhs, *rest = operands
        if len(rest) == 1 and not hasattr(module, "TAKES_NARROW_WEIGHTS"):
            rhs = rhs.astype(lhs.dtype)
        return super().call(module, [lhs, rhs, *rest], **options)

    def fold(self, apply: Apply, operands: Arrays, level: Level) -> Arrays | None:
        lhs, rhs, bounds, *scales = operands
        if level.summed or any(level.operands[1:]) or len(lhs) * lhs.shape[1] > INT32_MAX:
            return None
        (rows,) = apply(self, _interleaved(lhs), rhs, bounds * len(lhs), *scales)
        return [rows.reshape(lhs.shape[1], len(lhs), *rows.shape[1:]).swapaxes(0, 1)]

    def transpose(self, apply: Apply, cotangents: Arrays, operands: Sequence[Any]) -> Sequence[Any]:
        (cotangent,), (lhs, rhs, bounds) = cotangents, operands
        if isinstance(lhs, jax.ShapeDtypeStruct):
            back = not self.transposed
            return (
                self.pull_back(apply, GroupedMatmul, back, lhs, cotangent, rhs, bounds),
                None,
                None,
            )
        pair = (cotangent, lhs) if self.transposed else (lhs, cotangent)
        return None, self.pull_back(apply, SegmentedMatmul, True, rhs, *pair, bounds), None


@dataclasses.dataclass(frozen=True)
class GroupedColumns(GroupedMatmul):
    """The segmented product's gradients, whose groups are columns, as those of its `lhs` are.

    `lhs` is `[k, cut]` or, with `transposed`, the result is `[n, cut]`.
    """

    kernel = "grouped_columns"

    @property
    def name(self) -> str:
        return GroupedMatmul.kernel

    def results(self, *operands: Any) -> Sequence[jax.ShapeDtypeStruct]:
        lhs, rhs, _ = operands
        shape = (rhs.shape[1], lhs.shape[0]) if self.transposed else (lhs.shape[1], rhs.shape[2])
        return [jax.ShapeDtypeStruct(shape, self.out_dtype)]

    def dims(self, *operands: Any) -> Dims:
        dims = super().dims(*operands)
        if self.transposed:
            return dataclasses.replace(dims, results=(("n", "cut"),))
        return dataclasses.replace(dims, operands=(("k", "cut"), *dims.operands[1:]))

    def fold(self, apply: Apply, operands: Arrays, level: Level) -> Arrays | None:
        lhs, *rest = operands
        of_rows = GroupedMatmul(self.precision, self.out_dtype, self.transposed)
        found = of_rows.fold(apply, [lhs if self.transposed else lhs.mT, *rest], level)
        return found and [found[0].mT if self.transposed else found[0]]

    def transpose(self, apply: Apply, cotangents: Arrays, operands: Sequence[Any]) -> Sequence[Any]:
        (cotangent,), (lhs, rhs, bounds) = cotangents, operands
        if isinstance(lhs, jax.ShapeDtypeStruct):
            back = not self.transposed
            found = self.pull_back(apply, GroupedColumns, back, lhs, cotangent, rhs, bounds)
            return found, None, None
        pair = (cotangent, lhs) if self.transposed else (lhs, cotangent)
        return None, self.pull_back(apply, SegmentedMatmul, False, rhs, *pair, bounds), None
