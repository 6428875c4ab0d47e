"""The dtypes in which XLA's CPU compiler moves no data: it widens the whole array first."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FOUR_BITS = tuple(map(np.dtype, (jnp.int4, jnp.uint4, jnp.float4_e2m1fn)))


def is_widened(dtype: np.dtype) -> bool:
    if dtype == jnp.bfloat16:
        return jax.__version_info__ < (0, 11)
    return jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits == 8


def bits(x: jax.Array) -> jax.Array:
    return x.view(f"u{x.itemsize}")


def read_first(read: Callable[[], jax.Array], start: jax.Array) -> jax.Array:
    """`read()`, of an array from `start` on, before an update of that array.

    Fused, the two would cost a copy of it. A CPU's compiler fuses across barriers, but no branch.
    """

    def in_a_branch() -> jax.Array:
        return lax.cond(start >= 0, read, lambda: jnp.zeros_like(jax.eval_shape(read)))

    return lax.platform_dependent(cpu=in_a_branch, default=read)
