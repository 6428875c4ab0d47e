"""Which sequences attention cannot serve. Traced indices cannot raise, so those give NaN."""

import jax
import jax.numpy as jnp
import numpy as np

from kernellib.backends.checks import INT32_MAX
from kernellib.ops.paged_kv.pool import Pool


def first_seen(positions: jax.Array, window: int) -> jax.Array:
    """Returns the earliest position that a query at each of `positions` sees."""
    return jnp.maximum(positions, window - 1) - (window - 1)


def is_invalid(
    pool: Pool, table: jax.Array, lengths: jax.Array, q_len: jax.Array | int, window: int
) -> jax.Array:
    """Returns, for each sequence, whether its length or a page that it needs is out of range."""
    page_bounds = np.arange(table.shape[1] + 1, dtype=np.int64) * pool.page_size
    page_bounds = np.minimum(page_bounds, INT32_MAX).astype(np.int32)
    firsts = first_seen(jnp.maximum(lengths, 0) - q_len, window)
    is_needed = page_bounds[None, 1:] > firsts[:, None]
    is_needed &= page_bounds[None, :-1] < lengths[:, None]
    lacks_page = (is_needed & (table >= pool.pages)).any(1)
    return (lengths < 0) | (lengths > page_bounds[-1]) | lacks_page


def with_nan(results: jax.Array, is_nan: jax.Array) -> jax.Array:
    """Returns `results` with NaN wherever `is_nan` says so along their first axis."""
    return jnp.where(is_nan.reshape(len(results), *[1] * (results.ndim - 1)), np.nan, results)
