"""Consecutive segments of an axis, whose sizes are known only at run time."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.backends import checks


def bounds(sizes: jax.Array, length: int) -> jax.Array:
    """Where each segment starts, and the last ends. Whatever the sizes, they rise to `length`."""
    sizes = jnp.clip(checks.saturate_int32(sizes), 0, length)
    sizes = jnp.concatenate([jnp.zeros(1, np.int32), sizes])
    if len(sizes) * length <= checks.INT32_MAX:
        return jnp.minimum(jnp.cumsum(sizes, dtype=np.int32), length)
    return lax.associative_scan(lambda a, b: a + jnp.minimum(b, length - a), sizes)
