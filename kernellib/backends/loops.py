"""Loops whose length is known only when they run."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax import lax

Carry = TypeVar("Carry")


def up_to(
    count: jax.Array, most: int, step: Callable[[jax.Array, Carry], Carry], carry: Carry
) -> Carry:
    """At least `count` steps, so those past it must change nothing.

    A GPU takes all `most`: with a bound that XLA does not know, it waits for the host on each turn.
    """

    def known() -> jax.Array:
        return lax.full_like(count, most)

    bound = lax.platform_dependent(cuda=known, rocm=known, default=lambda: count)
    return lax.fori_loop(np.int32(0), bound, step, carry)
