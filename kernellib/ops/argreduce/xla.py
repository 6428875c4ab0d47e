"""argmax and argmin in plain JAX."""

import jax
import numpy as np
from jax import lax


def argreduce(x: jax.Array, *, axis: int, largest: bool) -> jax.Array:
    return (lax.argmax if largest else lax.argmin)(x, axis, np.int32)
