"""The paged write as a scatter."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.ops.paged_kv.pool import Pool


def write(
    key_pages: jax.Array,
    value_pages: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    slots: jax.Array,
    *,
    layout: str,
    consecutive: bool,
) -> tuple[jax.Array, jax.Array]:
    pool = Pool.of(key_pages.shape, layout)
    # Indexing the heads too keeps the scattered axes leading; otherwise XLA transposes the pool.
    shape = keys.shape[:-1]
    heads = lax.broadcasted_iota(np.int32, shape, 1)
    pages, rows = (jnp.broadcast_to(x[:, None], shape) for x in jnp.divmod(slots, pool.page_size))
    index = (heads, pages, rows) if layout == "heads_first" else (pages, rows, heads)

    def scatter(pages: jax.Array, tokens: jax.Array) -> jax.Array:
        return pages.at[index].set(tokens, mode="drop", wrap_negative_indices=False)

    return scatter(key_pages, keys), scatter(value_pages, values)
