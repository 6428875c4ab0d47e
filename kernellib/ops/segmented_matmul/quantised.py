"""The grouped product of quantised weights: its checks, its gradient and its sharding."""

import dataclasses
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.backends import checks, widening
from kernellib.backends.op import Apply
from kernellib.backends.options import KernelOptions
from kernellib.backends.sharding import Arrays, Dims, Split, shard_start, stack_shards
from kernellib.ops.segmented_matmul.rules import GroupedMatmul

# The weights that `quantize_lhs` takes: each is an integer, or half of one.
ROUNDABLE: tuple[np.dtype, ...] = np.dtype(np.int8), np.dtype(np.uint8), *widening.FOUR_BITS
POWERS_OF_TWO = np.dtype(jnp.float8_e8m0fnu)
ROUNDED_TOGETHER = 32
ROUNDING_HAS_NO_GRADIENT = "with quantize_lhs, grouped_matmul is for inference, and has no gradient"
# Keeps the step of a tiny block, and its reciprocal, among the normal numbers.
_BOOST = 2.0**16


def widened(x: jax.Array, lhs: jax.Array) -> jax.Array:
    """In the dtype of the sums."""
    return x.astype(np.float64 if lhs.dtype == np.float64 else np.float32)


def rounded(lhs: jax.Array) -> jax.Array:
    """What the int8 blocks of `lhs` stand for. The native kernel rounds in the same way."""
    whole = jnp.pad(widened(lhs, lhs), ((0, 0), (0, -lhs.shape[1] % ROUNDED_TOGETHER)))
    blocks = whole.reshape(len(lhs), -1, ROUNDED_TOGETHER)
    largest, tiny = jnp.abs(blocks).max(-1, keepdims=True), float(jnp.finfo(whole.dtype).tiny)
    is_tiny = largest < tiny * _BOOST

    def if_tiny(x: jax.Array, factor: float) -> jax.Array:
        return jnp.where(is_tiny, x * factor, x)

    boosted = if_tiny(largest, _BOOST)
    integers = jnp.round(if_tiny(blocks, _BOOST) * jnp.where(largest < tiny, 0, 127 / boosted))
    sizes = if_tiny(jnp.abs(integers) * (boosted * (1 / 127)), 1 / _BOOST)
    # Rounding must not take an element out of the normal numbers, at either end.
    values = jnp.sign(integers) * jnp.clip(sizes, tiny, largest)
    return values.reshape(whole.shape)[:, : lhs.shape[1]]


def has_integer_kernel(module: ModuleType, block_size: int, lhs: jax.Array) -> bool:
    return hasattr(module, "panel_matmul") and module.has_integer_kernel(block_size, lhs.shape[1])


def check_finite(name: str, scales: np.ndarray) -> None:
    if (wrong := ~np.isfinite(scales)).any():
        raise ValueError(f"{name} must be finite, got {scales[wrong][0]}")


def as_factor(x: jax.Array, lhs: jax.Array) -> jax.Array:
    """Returns scales or offsets as an operand. Widening narrow ones would copy every group's."""
    return x if x.itemsize <= 2 and lhs.dtype != np.float64 else widened(x, lhs)


def block_size(
    rhs: jax.Array, factors: Sequence[jax.Array], transposed: bool, given: int | None
) -> int:
    """Checks the weights against their scales and offsets, and gives a whole block's length."""
    if rhs.dtype not in ROUNDABLE and not rhs.dtype.name.startswith("float8"):
        raise TypeError(
            "with rhs_scales, rhs must be int8, uint8, int4, uint4, float8 or float4_e2m1fn, "
            f"got {rhs.dtype}"
        )
    scales, *offsets = factors
    if scales.dtype != POWERS_OF_TWO:
        checks.require_float("rhs_scales", scales.dtype, "; float8_e8m0fnu is also taken")
    for given_offsets in offsets:
        checks.require_float("rhs_offsets", given_offsets.dtype)
        if given_offsets.shape != scales.shape:
            raise ValueError(
                f"rhs_offsets must have the shape of rhs_scales, {scales.shape}, "
                f"got {given_offsets.shape}"
            )
    k, n = rhs.shape[:0:-1] if transposed else rhs.shape[1:]
    blocks = scales.shape[1] if scales.ndim == 3 else 0
    if given is not None:
        if given < 1:
            raise ValueError(f"rhs_block_size must be positive, got {given}")
        if scales.shape != (shape := (len(rhs), -(-k // given), n)):
            raise ValueError(
                f"rhs_scales must have shape {shape} for k={k} in blocks of "
                f"rhs_block_size={given}, got {scales.shape}"
            )
        return min(given, k)
    if scales.shape != (len(rhs), blocks, n) or not blocks:
        raise ValueError(
            f"rhs_scales must have shape ({len(rhs)}, k_blocks, {n}), got {scales.shape}"
        )
    # Checkpoints' blocks are powers of two, so another length means that the last is shorter.
    if blocks > 1 and (k % blocks or (k // blocks).bit_count() > 1):
        raise ValueError(
            f"rhs_scales has {blocks} blocks, and k={k} is not {blocks} times a power of two; "
            "give their length as rhs_block_size"
        )
    return k // blocks


@dataclasses.dataclass(frozen=True)
class ScaledMatmul(GroupedMatmul):
    """Further operands are the scales `[groups, blocks, n]`, and perhaps offsets of that shape."""

    kernel = "scaled_matmul"
    linear_in: ClassVar[tuple[tuple[int, ...], ...]] = ((0,),)
    pulled_back_by_apply: ClassVar[tuple[int, ...]] = (0,)
    weights = ()

    # The last block may be shorter.
    block_size: int = dataclasses.field(kw_only=True)
    # As in the gradient: the scales' last axis is contracted, and their blocks cut the result.
    backward: bool = False

    @property
    def name(self) -> str:
        return GroupedMatmul.kernel

    def dims(self, *operands: Any) -> Dims:
        dims, scales = super().dims(*operands), ("groups", None, "k" if self.backward else "n")
        return dataclasses.replace(dims, operands=(*dims.operands, *[scales] * len(operands[3:])))

    def call(self, module: ModuleType, operands: Arrays, **options: KernelOptions) -> Any:
        lhs, rhs, bounds, *factors = operands
        if not hasattr(module, "TAKES_NARROW_SCALES"):
            factors = [x.astype(np.float32) if x.itemsize <= 2 else x for x in factors]
        return super().call(module, [lhs, rhs, bounds, *factors], **options)

    def on_shard(self, apply: Apply, split: Split, operands: Arrays) -> Arrays:
        lhs, rhs, bounds, *factors = operands
        op = self
        if axes := split.get("n" if self.backward else "k"):
            # Blocks so fine that none straddles two shards.
            length = rhs.shape[1 if self.transposed == self.backward else 2]
            op = dataclasses.replace(self, block_size=math.gcd(length, self.block_size))
            starts = shard_start(axes, length) + np.arange(0, length, op.block_size, dtype=np.int32)
            factors = [x[:, starts // self.block_size] for x in factors]
        return GroupedMatmul.on_shard(op, apply, split, [lhs, rhs, bounds, *factors])

    def jvp(
        self, apply: Apply, operands: Arrays, results: Arrays, tangents: Sequence[Any]
    ) -> Arrays:
        raise TypeError(
            "with rhs_scales, grouped_matmul is differentiable in lhs alone; "
            "put rhs, rhs_scales and rhs_offsets through lax.stop_gradient"
        )

    def transpose(self, apply: Apply, cotangents: Arrays, operands: Sequence[Any]) -> Sequence[Any]:
        (cotangent,), (lhs, rhs, bounds, *factors) = cotangents, operands
        if factors[0].dtype == np.float64:
            cotangent = cotangent.astype(np.float64)
        op = dataclasses.replace(
            self, out_dtype=lhs.dtype, transposed=not self.transposed, backward=not self.backward
        )
        return *apply(op, cotangent, rhs, bounds, *factors), *[None] * len(operands[1:])


@dataclasses.dataclass(frozen=True)
class RoundedMatmul(ScaledMatmul):
    """`lhs` is rounded first. With no integer kernel for the call, the product is one of floats."""

    linear_in = ()
    pulled_back_by_apply = ()

    def _of_floats(self) -> ScaledMatmul:
        return ScaledMatmul(
            self.precision, self.out_dtype, self.transposed, block_size=self.block_size
        )

    def call(self, module: ModuleType, operands: Arrays, **options: KernelOptions) -> Any:
        lhs, *others = operands
        if has_integer_kernel(module, self.block_size, lhs):
            self.require_precision(module)
            fields = {"block_size": self.block_size, "out_dtype": self.out_dtype}
            return module.panel_matmul(
                *operands, transposed=self.transposed, is_rounded=True, **fields
            )
        return self._of_floats().call(module, [rounded(lhs), *others], **options)

    def on_shard(self, apply: Apply, split: Split, operands: Arrays) -> Arrays:
        (lhs, *others), axes = operands, split.get("k")
        if not axes or (length := lhs.shape[1]) % ROUNDED_TOGETHER == 0:
            return super().on_shard(apply, split, operands)
        # Blocks straddle the shards.
        whole = rounded(stack_shards(lhs, axes).swapaxes(0, 1).reshape(len(lhs), -1))
        own = lax.dynamic_slice_in_dim(whole, shard_start(axes, length), length, 1)
        return self._of_floats().on_shard(apply, split, [own, *others])

    def jvp(
        self, apply: Apply, operands: Arrays, results: Arrays, tangents: Sequence[Any]
    ) -> Arrays:
        raise TypeError(ROUNDING_HAS_NO_GRADIENT)
