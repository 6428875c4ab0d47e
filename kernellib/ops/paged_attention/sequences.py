"""Where each sequence's queries lie, and which sequences are invalid.

Traced indices cannot raise, so an invalid sequence gives NaN.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernellib.backends import segments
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


class RaggedRows(NamedTuple):
    """Each sequence's rows of queries that lie one sequence after another."""

    starts: jax.Array
    ends: jax.Array
    is_invalid: jax.Array

    @classmethod
    def of(
        cls,
        tokens: int,
        pool: Pool,
        table: jax.Array,
        lengths: jax.Array,
        query_lengths: jax.Array,
        window: int,
    ) -> "RaggedRows":
        """A negative query length counts as 0, and no sequence ends past the `tokens` rows."""
        bounds = segments.bounds(query_lengths, tokens)
        starts, ends = bounds[:-1], bounds[1:]
        has_too_many = (query_lengths > ends - starts) | (query_lengths > lengths)
        is_out_of_range = is_invalid(pool, table, lengths, ends - starts, window)
        return cls(starts, ends, has_too_many | is_out_of_range)

    def with_nan(self, results: jax.Array) -> jax.Array:
        """Returns `results` with NaN in the rows of the invalid sequences."""
        rows = jnp.arange(len(results), dtype=np.int32)[:, None]
        is_own = (self.starts[None] <= rows) & (rows < self.ends[None])
        return with_nan(results, (is_own & self.is_invalid[None]).any(1))
