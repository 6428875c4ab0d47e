"""The axes that `vmap` adds to a call. An operand that is not mapped never gets one."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.backends.sharding import Arrays


@dataclasses.dataclass(frozen=True)
class Level:
    """One mapped axis, which leads the operands that have it."""

    operands: tuple[bool, ...]
    # The results are summed over it, as the gradient of an operand that lacks it is.
    summed: bool = False

    @property
    def axes(self) -> list[int | None]:
        return [0 if mapped else None for mapped in self.operands]

    def size(self, operands: Sequence[Any]) -> int:
        return operands[self.operands.index(True)].shape[0]

    def without(self, operands: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        pairs = zip(operands, self.operands, strict=True)
        return [jax.ShapeDtypeStruct(x.shape[mapped:], x.dtype) for x, mapped in pairs]

    def vmap(self, run: Callable[[Arrays], Arrays]) -> Callable[[Arrays], Arrays]:
        return jax.vmap(run, (self.axes,))

    def loop(self, run: Callable[[Arrays], Arrays], operands: Arrays) -> Arrays:
        """`run` for each element in turn."""

        def element(slices: Sequence[jax.Array | None]) -> Arrays:
            return run([x if own is None else own for x, own in zip(operands, slices, strict=True)])

        mapped = [x if has else None for x, has in zip(operands, self.operands, strict=True)]
        if not self.summed:
            return lax.map(element, mapped)

        def add(totals: Any, slices: Any) -> tuple[Any, None]:
            terms = zip(totals, element(slices), strict=True)
            return [total + term.astype(total.dtype) for total, term in terms], None

        results = jax.eval_shape(run, self.without(operands))
        zeros = [
            jnp.zeros(x.shape, x.dtype if x.dtype.itemsize >= 4 else np.float32) for x in results
        ]
        totals, _ = lax.scan(add, zeros, mapped)
        return [total.astype(x.dtype) for total, x in zip(totals, results, strict=True)]
