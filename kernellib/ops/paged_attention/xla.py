"""Paged attention in plain JAX: an online softmax over a few pages of every sequence at a time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.backends.sharding import Arrays
from kernellib.ops.paged_attention import sequences
from kernellib.ops.paged_kv.pool import Pool

TOKENS_OF_A_STEP = 256
QUERIES_OF_A_CHUNK = 64


def _gather(pool: jax.Array, pages: jax.Array, layout: str) -> jax.Array:
    """`[batch, kv_heads, tokens, head_dim]` from the pages `[batch, count]`."""
    # Or the CPU's compiler would widen all of a narrow pool before the loop.
    pool, pages = lax.optimization_barrier((pool, pages))
    found = jnp.take(pool, pages, axis=int(layout == "heads_first"), mode="clip")
    found = found.swapaxes(0, 1) if layout == "heads_first" else jnp.moveaxis(found, 3, 1)
    return found.reshape(*found.shape[:2], -1, found.shape[-1])


def _capped(logits: jax.Array, cap: float) -> jax.Array:
    """Returns `cap * tanh(logits / cap)`, also where that ratio would be flushed to 0."""
    # tanh(x) = x (1 - x**2 / 3 + ...), so for such a ratio it rounds to x.
    is_unchanged = jnp.abs(logits) < cap * float(jnp.finfo(logits.dtype).eps) ** 0.5 / 2
    # XLA multiplies by the divisor's reciprocal, which is subnormal above 2**126. The `where`
    # keeps it from folding the two constants into one again.
    shrink = 0.25 if cap > 1 else 1.0
    ratios = jnp.where(is_unchanged, 0, logits * shrink) / (cap * shrink)
    return jnp.where(is_unchanged, logits, cap * jnp.tanh(ratios))


def _attend(
    pools: Arrays,
    of_heads: Arrays,
    queries: jax.Array,
    table: jax.Array,
    lasts: jax.Array,
    *,
    layout: str,
    window: int,
    soft_cap: float,
    has_sinks: bool,
) -> jax.Array:
    """Returns the results for queries `[batch, kv_heads, group, q_len, head_dim]`, unrounded.

    `lasts` is `[batch, q_len]`: each query's own position, which never falls along a row. A query
    at a negative one sees nothing.
    """
    (key_pages, value_pages), (logit_factors, result_factors, sinks) = pools, of_heads
    pool, wide = Pool.of(key_pages.shape, layout), logit_factors.dtype
    count = min(max(TOKENS_OF_A_STEP // pool.page_size, 1), table.shape[1])
    scaled = queries.astype(wide) * logit_factors[None, :, None, None, None]
    firsts = sequences.first_seen(lasts, window)
    first_pages = firsts[:, 0] // pool.page_size
    steps = jnp.max((lasts[:, -1] // pool.page_size - first_pages) // count) + 1

    def add_pages(step: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        most, total, weighted = state
        columns = first_pages[:, None] + step * count + np.arange(count, dtype=np.int32)[None]
        pages = jnp.take_along_axis(table, columns, 1, mode="clip")
        is_stored = jnp.repeat(pages >= 0, pool.page_size, 1)[:, None]
        offsets = np.arange(count * pool.page_size, dtype=np.int32)
        positions = (columns[:, :1] * pool.page_size + offsets[None])[:, None]
        is_seen = is_stored & (firsts[..., None] <= positions) & (positions <= lasts[..., None])
        keys, values = (_gather(x, pages, layout).astype(wide) for x in (key_pages, value_pages))
        logits = jnp.einsum("bhgqd,bhtd->bhgqt", scaled, keys, precision=lax.Precision.HIGHEST)
        if soft_cap:
            logits = _capped(logits, soft_cap)
        logits = jnp.where(is_seen[:, None, None], logits, -np.inf)
        # A weight of 0 would not cancel a NaN.
        values = jnp.where(is_seen.any(1)[:, None, :, None], values, 0)
        new_most = jnp.maximum(most, logits.max(-1, keepdims=True))
        weights, decay = jnp.exp(logits - new_most), jnp.exp(most - new_most)
        added = jnp.einsum("bhgqt,bhtd->bhgqd", weights, values, precision=lax.Precision.HIGHEST)
        return new_most, total * decay + weights.sum(-1, keepdims=True), weighted * decay + added

    zeros = jnp.zeros_like(scaled[..., :1])
    weighted = jnp.broadcast_to(zeros, (*zeros.shape[:-1], value_pages.shape[-1]))
    start = zeros + jnp.finfo(wide).min, zeros, weighted
    most, total, weighted = lax.fori_loop(np.int32(0), steps, add_pages, start)
    divisor = total + jnp.exp(sinks[None, :, :, None, None] - most) if has_sinks else total
    means = jnp.where(total == 0, 0, weighted / divisor)
    return means * result_factors[None, :, None, None, None]


def paged_attention(*operands: jax.Array, **fields: Any) -> jax.Array:
    queries, keys, values, table, lengths, *of_heads = operands
    pool, q_len = Pool.of(keys.shape, fields["layout"]), queries.shape[3]
    is_invalid = sequences.is_invalid(pool, table, lengths, q_len, fields["window"])
    lengths = jnp.where(is_invalid, 0, lengths)
    positions = lengths[:, None] - np.arange(q_len, 0, -1, dtype=np.int32)[None]
    results = _attend((keys, values), of_heads, queries, table, positions, **fields)
    return sequences.with_nan(results, is_invalid).astype(queries.dtype)


def ragged_attention(*operands: jax.Array, **fields: Any) -> jax.Array:
    """The sequences with one query are a batch. The others follow, a chunk of queries at a time.

    So no sequence is padded to the longest, and no query gathers keys for itself alone.
    """
    queries, keys, values, table, lengths, *of_heads, query_lengths = operands
    pool, tokens = Pool.of(keys.shape, fields["layout"]), len(queries)
    rows = sequences.RaggedRows.of(tokens, pool, table, lengths, query_lengths, fields["window"])
    q_lens = jnp.where(rows.is_invalid, 0, rows.ends - rows.starts)
    attend = functools.partial(_attend, (keys, values), of_heads)

    is_decoding = q_lens == 1
    first_queries = jnp.take(queries, rows.starts, axis=0, mode="clip")[:, :, :, None]
    positions = jnp.where(is_decoding, lengths - 1, -1)[:, None]
    decoded = attend(first_queries, table, positions, **fields)[:, :, :, 0]
    results = jnp.zeros((tokens, *decoded.shape[1:]), decoded.dtype)
    results = results.at[jnp.where(is_decoding, rows.starts, tokens)].set(decoded, mode="drop")

    chunk_size = min(QUERIES_OF_A_CHUNK, tokens)
    chunk_counts = jnp.where(is_decoding, 0, -(-q_lens // chunk_size))
    chunk_ends = jnp.cumsum(chunk_counts, dtype=np.int32)

    def add_chunk(chunk: jax.Array, results: jax.Array) -> jax.Array:
        sequence = jnp.sum(chunk_ends <= chunk, dtype=np.int32)
        chunks_before = chunk - (chunk_ends[sequence] - chunk_counts[sequence])
        first_row, end = rows.starts[sequence] + chunks_before * chunk_size, rows.ends[sequence]
        # A short chunk repeats its last row, which reads nothing that the sequence does not see.
        own_rows = jnp.minimum(first_row + np.arange(chunk_size, dtype=np.int32), end - 1)
        own_queries = jnp.take(queries, own_rows, axis=0, mode="clip")
        positions = lengths[sequence] - (end - own_rows)
        box = jnp.moveaxis(own_queries, 0, 2)[None]
        attended = attend(box, table[sequence][None], positions[None], **fields)[0]
        return results.at[own_rows].set(jnp.moveaxis(attended, 2, 0))

    results = lax.fori_loop(np.int32(0), chunk_ends[-1], add_chunk, results)
    return rows.with_nan(results).astype(queries.dtype)
