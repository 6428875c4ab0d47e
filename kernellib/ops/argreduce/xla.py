"""argmax and argmin in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.backends import checks

# XLA's CPU compiler unrolls a reduction this short, and runs it across the other axes.
LONGEST_UNROLLED = 14


def argreduce(x: jax.Array, *, axis: int, largest: bool) -> jax.Array:
    if x.dtype in checks.FLOATS and x.shape[axis] <= LONGEST_UNROLLED:
        return lax.argmax(_keys(x, largest), axis, np.int32)
    return (lax.argmax if largest else lax.argmin)(x, axis, np.int32)


def _keys(x: jax.Array, largest: bool) -> jax.Array:
    """Integers, highest for NaN and then the best. As floats, a CPU reads subnormals as zero."""
    bits = x.view(f"i{x.itemsize}")
    highest = np.iinfo(bits.dtype).max
    size = bits & highest
    return jnp.where(jnp.isnan(x), highest, jnp.where((bits < 0) == largest, -size, size))
