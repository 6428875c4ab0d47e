"""The checks of what `paged_attention` is given."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernellib.backends import checks
from kernellib.ops.paged_kv import addressing
from kernellib.ops.paged_kv.pool import Pool, check_pools


@functools.lru_cache(maxsize=256)
def check_shapes(layout: str, *shapes: tuple[int, ...]) -> Pool:
    """`shapes` are those of the queries, both pools, the table, lengths and any query lengths."""
    queries, key_pages, value_pages, table, lengths, *query_lengths = shapes
    pool = check_pools(layout, key_pages, value_pages)
    if len(queries) != (3 if query_lengths else 4):
        raise ValueError(
            "queries must have shape [tokens, heads, head_dim] with query_lengths, and "
            f"[batch, heads, q_len, head_dim] without, got {queries}"
        )
    if not (pool.kv_heads and pool.head_dim):
        raise ValueError(f"key_pages needs a KV head and a head_dim, got the shape {key_pages}")
    if queries[1] % pool.kv_heads or queries[-1] != pool.head_dim:
        axes = "tokens, heads" if query_lengths else "batch, heads, q_len"
        raise ValueError(
            f"queries must have shape [{axes}, {pool.head_dim}] with heads a multiple "
            f"of the {layout} pools' kv_heads={pool.kv_heads}, got {queries}"
        )
    if not query_lengths:
        addressing.check_batch(queries[0], table, lengths=lengths)
        return pool
    if queries[0] > checks.INT32_MAX:
        raise ValueError(f"queries must have fewer than 2**31 tokens, got {queries[0]}")
    batch = table[0] if len(table) > 1 else 1
    addressing.check_batch(batch, table, lengths=lengths, query_lengths=query_lengths[0])
    return pool


def check_indices(pool: Pool, table: Any, lengths: Any) -> None:
    checks.check_once(addressing.check_pages, pool.pages, table)
    checks.check_once(_check_lengths, table.shape[-1] * pool.page_size, lengths)


def _check_lengths(positions: int, lengths: np.ndarray) -> None:
    shortest, longest = checks.extremes(lengths)
    if shortest < 0 or longest > positions:
        raise ValueError(
            f"lengths must be from 0 to the {positions} positions that page_table covers, "
            f"got {shortest if shortest < 0 else longest}"
        )


def check_query_lengths(tokens: int, table: Any, lengths: Any, query_lengths: Any) -> None:
    batch = len(table) if table.ndim > 1 else 1
    checks.check_once(_check_rows, (tokens, batch), query_lengths)
    checks.check_once(_check_are_cached, batch, lengths, query_lengths)


def _check_rows(sizes: tuple[int, int], query_lengths: np.ndarray) -> None:
    tokens, batch = sizes
    if (fewest := checks.extremes(query_lengths)[0]) < 0:
        raise ValueError(f"query_lengths must not be negative, got {fewest}")
    total = sum(query_lengths.tolist()) if query_lengths.ndim else batch * query_lengths.item()
    if total > tokens:
        raise ValueError(f"query_lengths sum to {total}, but queries has only {tokens} tokens")


def _check_are_cached(batch: int, lengths: np.ndarray, query_lengths: np.ndarray) -> None:
    if batch and (query_lengths > lengths).any():
        cached, new = (np.broadcast_to(x, batch) for x in (lengths, query_lengths))
        sequence = np.argmax(new > cached)
        raise ValueError(
            f"lengths must include the new tokens, but sequence {sequence} has "
            f"query_lengths={new[sequence]} and lengths={cached[sequence]}"
        )


def check_dtypes(queries: jax.Array, keys: jax.Array, values: jax.Array, *scales: Any) -> None:
    checks.require_float("queries", queries.dtype)
    if values.dtype != keys.dtype:
        raise TypeError(
            f"value_pages must have the dtype of key_pages, {keys.dtype}, got {values.dtype}"
        )
    if jnp.issubdtype(keys.dtype, jnp.integer):
        if any(scale is None for scale in scales):
            raise TypeError(f"{keys.dtype} pools need the key_scale and value_scale of their write")
    elif not jnp.issubdtype(keys.dtype, jnp.floating):
        raise TypeError(f"the pools must be floats or integers, got {keys.dtype}")


def sinks(given: jax.Array | None, heads: int, dtype: Any) -> jax.Array:
    """No sink is one of minus infinity."""
    if given is None:
        return jnp.asarray(np.full(heads, -np.inf, dtype))
    if given.shape != (heads,):
        raise ValueError(f"sinks must have shape ({heads},), one for each head, got {given.shape}")
    if given.dtype.kind in "bc":
        raise TypeError(f"sinks must be real numbers, got {given.dtype}")
    return given.astype(dtype)
