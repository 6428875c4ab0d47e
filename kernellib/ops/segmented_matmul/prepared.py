"""Weights that are laid out once, in the panels that the native kernels read.

A panel is `COLUMNS` columns. In it, each 32 bits hold consecutive depths of one column:

    values            [groups, panels, words of k, COLUMNS, depths of a word]
    scales, offsets   [groups, panels, blocks of k, COLUMNS]

Both `n` and `k` are padded to a multiple of 32.
"""

import dataclasses
import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernellib.backends import checks
from kernellib.backends.op import Apply
from kernellib.backends.options import KernelOptions
from kernellib.backends.sharding import Arrays, Dims
from kernellib.ops.segmented_matmul import quantised
from kernellib.ops.segmented_matmul.rules import GroupedMatmul

COLUMNS, RANK = 32, 5
_DTYPES = *checks.QUANTISED, *quantised.ROUNDABLE, np.dtype(jnp.bfloat16)


class Form(NamedTuple):
    """How weights lie."""

    transposed: bool
    block_size: int | None
    k_and_n: tuple[int, int] | None = None  # Set if they lie in panels.


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["values", "factors"], meta_fields=["form"]
)
@dataclasses.dataclass(frozen=True)
class PreparedWeights:
    """What `prepare_grouped_matmul` returns. It is a pytree, whose leaves lead with the groups.

    The layout of the leaves may change between releases, so store the arrays that made it.
    """

    values: Any
    factors: tuple[Any, ...]  # None, the scales, or the scales and the offsets.
    form: Form


def suits_panels(rhs: checks.Operand) -> bool:
    """Only the CPU's kernels read panels."""
    is_placed = isinstance(rhs, jax.Array) and not isinstance(rhs, jax.core.Tracer)
    platform = next(iter(rhs.devices())).platform if is_placed else jax.default_backend()  # type: ignore[union-attr]
    return platform == "cpu" and rhs.dtype in _DTYPES and rhs.size > 0


def _padded(x: jax.Array, *axes: int, filler: int = 0) -> jax.Array:
    widths = [(0, -size % COLUMNS if axis in axes else 0) for axis, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=np.array(filler, x.dtype)) if np.any(widths) else x


@functools.partial(jax.jit, static_argnums=2)
def into_panels(rhs: jax.Array, factors: Arrays, transposed: bool) -> tuple[jax.Array, Arrays]:
    word = 32 // jax.dtypes.itemsize_bits(rhs.dtype)

    def of_values(matrix: jax.Array) -> jax.Array:
        whole = _padded(matrix if transposed else matrix.T, 0, 1)
        # With explicit mesh axes, a reshape may split only one axis.
        words = whole.reshape(len(whole), -1, word)
        return words.reshape(-1, COLUMNS, *words.shape[1:]).swapaxes(1, 2)

    def of_factors(x: jax.Array) -> jax.Array:
        whole = _padded(x, 2, filler=1)  # float8_e8m0fnu has no zero.
        return whole.reshape(*x.shape[:2], -1, COLUMNS).swapaxes(1, 2)

    return jax.vmap(of_values)(rhs), [of_factors(x) for x in factors]


@dataclasses.dataclass(frozen=True)
class PanelMatmul(GroupedMatmul):
    """The product of weights in panels. Its result is `[m, panels, COLUMNS]`."""

    kernel = "panel_matmul"
    linear_in: ClassVar[tuple[tuple[int, ...], ...]] = ((0,),)
    pulled_back_by_apply: ClassVar[tuple[int, ...]] = (0,)
    weights = ()
    is_rounded: ClassVar[bool] = False

    block_size: int = dataclasses.field(kw_only=True)

    @property
    def name(self) -> str:
        return GroupedMatmul.kernel

    def results(self, *operands: Any) -> Sequence[jax.ShapeDtypeStruct]:
        lhs, rhs, *_ = operands
        return [jax.ShapeDtypeStruct((lhs.shape[0], rhs.shape[1], COLUMNS), self.out_dtype)]

    def dims(self, *operands: Any) -> Dims:
        factors = [("groups", "n", None, None)] * len(operands[3:])
        labels = ("cut", None), ("groups", "n", None, None, None), (None,), *factors
        return Dims(labels, (("cut", "n", None),), stays=1)

    def _unprepared(self, operands: Sequence[Any]) -> tuple[GroupedMatmul, list[Any]]:
        """Returns the same product of `[groups, n, k]` weights, and its operands."""
        lhs, rhs, bounds, *factors = operands
        n = rhs.shape[1] * COLUMNS
        values = rhs.swapaxes(2, 3).reshape(len(rhs), n, -1)[:, :, : lhs.shape[1]]
        plain = [lhs, values, bounds, *(x.swapaxes(1, 2).reshape(len(x), -1, n) for x in factors)]
        if not factors:
            return GroupedMatmul(self.precision, self.out_dtype, True), plain
        kind = quantised.RoundedMatmul if self.is_rounded else quantised.ScaledMatmul
        return kind(self.precision, self.out_dtype, True, block_size=self.block_size), plain

    def call(self, module: ModuleType, operands: Arrays, **options: KernelOptions) -> Any:
        lhs, *others = operands
        if not hasattr(module, self.kernel):
            op, plain = self._unprepared(operands)
            return op.call(module, plain, **options).reshape(len(lhs), -1, COLUMNS)
        self.require_precision(module)
        in_integers = self.is_rounded and quantised.has_integer_kernel(module, self.block_size, lhs)
        return module.panel_matmul(
            quantised.rounded(lhs) if self.is_rounded and not in_integers else lhs,
            *others,
            transposed=False,
            block_size=self.block_size,
            out_dtype=self.out_dtype,
            is_rounded=in_integers,
        )

    def jvp(
        self, apply: Apply, operands: Arrays, results: Arrays, tangents: Sequence[Any]
    ) -> Arrays:
        if self.is_rounded:
            raise TypeError(quantised.ROUNDING_HAS_NO_GRADIENT)
        raise TypeError("with prepared weights, grouped_matmul is differentiable in lhs alone")

    def transpose(self, apply: Apply, cotangents: Arrays, operands: Sequence[Any]) -> Sequence[Any]:
        (cotangent,), (op, plain) = cotangents, self._unprepared(operands)
        return op.transpose(apply, [cotangent.reshape(len(cotangent), -1)], plain)


@dataclasses.dataclass(frozen=True)
class RoundedPanelMatmul(PanelMatmul):
    linear_in = ()
    pulled_back_by_apply = ()
    is_rounded = True
