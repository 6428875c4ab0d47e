"""Random sparse arrays."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.backends import checks
from kernellib.sparse import formats

# Denser than one in this many, shuffling every position is cheaper than redrawing collisions.
_SPARSE_ENOUGH = 8


def random(key: jax.Array, shape: Sequence[int], nse: int) -> Any:
    """A sorted BCOO with standard normal values at `nse` distinct, uniformly drawn positions.

    Work and memory follow `nse`, not the shape.

    >>> import jax, kernellib as kl
    >>> print(kl.sparse.random(jax.random.key(0), (100_000, 100_000), 5))
    BCOO(float32[100000, 100000], nse=5)
    """
    if not isinstance(shape, Sequence):
        raise TypeError(f"shape must be a sequence of integers, got {shape!r}")
    shape = tuple(checks.as_integer("shape", size) for size in shape)
    nse = checks.as_integer("nse", nse)
    if not shape or min(shape) < 0:
        raise ValueError(f"shape must have at least one axis and no negative size, got {shape}")
    formats.check_extents("shape", shape)
    if not 0 <= nse <= math.prod(shape):
        raise ValueError(f"nse must be from 0 to the {math.prod(shape)} elements, got {nse}")
    data, indices = _draw(key, shape, nse)
    return formats.make_bcoo(data, indices, shape)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _draw(key: jax.Array, shape: tuple[int, ...], nse: int) -> tuple[jax.Array, jax.Array]:
    data_key, index_key = jax.random.split(key)
    size = math.prod(shape)
    if nse == 0:
        indices = jnp.zeros((0, len(shape)), np.int32)
    elif size <= min(_SPARSE_ENOUGH * nse, checks.INT32_MAX):
        flat = jnp.sort(jax.random.permutation(index_key, size)[:nse])
        indices = jnp.stack(jnp.unravel_index(flat, shape), axis=1).astype(np.int32)
    else:
        indices = _draw_until_distinct(index_key, shape, nse)
    return jax.random.normal(data_key, (nse,)), indices


def _draw_until_distinct(key: jax.Array, shape: tuple[int, ...], nse: int) -> jax.Array:
    def redraw(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        key, indices, repeated = state
        key, now = jax.random.split(key)
        fresh = jax.random.randint(now, indices.shape, 0, np.array([shape], np.int32), np.int32)
        columns = jnp.unstack(jnp.where(repeated[:, None], fresh, indices), axis=1)
        indices = jnp.stack(lax.sort(columns, num_keys=len(shape)), axis=1)
        return key, indices, jnp.pad((indices[1:] == indices[:-1]).all(axis=1), (1, 0))

    start: tuple[jax.Array, ...] = key, jnp.zeros((nse, len(shape)), np.int32), jnp.ones(nse, bool)
    return lax.while_loop(lambda state: state[2].any(), redraw, start)[1]
