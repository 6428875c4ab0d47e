"""Paged attention in plain JAX: an online softmax over a few pages of every sequence at a time."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.ops.paged_attention import sequences
from kernellib.ops.paged_kv.pool import Pool

TOKENS_OF_A_STEP = 256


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


def paged_attention(
    queries: jax.Array,
    key_pages: jax.Array,
    value_pages: jax.Array,
    table: jax.Array,
    lengths: jax.Array,
    logit_factors: jax.Array,
    result_factors: jax.Array,
    sinks: jax.Array,
    *,
    layout: str,
    window: int,
    soft_cap: float,
    has_sinks: bool,
) -> jax.Array:
    pool, wide, q_len = Pool.of(key_pages.shape, layout), logit_factors.dtype, queries.shape[3]
    count = min(max(TOKENS_OF_A_STEP // pool.page_size, 1), table.shape[1])
    scaled = queries.astype(wide) * logit_factors[None, :, None, None, None]
    is_invalid = sequences.is_invalid(pool, table, lengths, q_len, window)
    # The first and last position that each query sees, as [batch, q_len].
    lengths = jnp.where(is_invalid, 0, lengths)
    lasts = lengths[:, None] - np.arange(q_len, 0, -1, dtype=np.int32)[None]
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
    results = means * result_factors[None, :, None, None, None]
    return sequences.with_nan(results, is_invalid).astype(queries.dtype)
