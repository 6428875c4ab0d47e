"""The paged write in plain JAX."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.ops.paged_kv.pool import Pool


def write(
    pools: Sequence[jax.Array],
    news: Sequence[jax.Array],
    slots: jax.Array,
    *,
    layout: str,
    consecutive: bool,
) -> tuple[jax.Array, ...]:
    operands, dtype = (tuple(pools), tuple(news), slots), pools[0].dtype
    scatter = functools.partial(_scatter, layout)
    if slots.size > 1 or dtype == np.float16 or not _is_narrow_float(dtype):
        return scatter(*operands)
    # For these dtypes the CPU's scatter widens a copy of the pool. An update needs no copy, but it
    # passes over the whole pool, so it pays for one token only.
    update = functools.partial(_update_one_token, layout)
    return lax.platform_dependent(*operands, cpu=update, default=scatter)


def _is_narrow_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def _scatter(
    layout: str, pools: tuple[jax.Array, ...], tokens: tuple[jax.Array, ...], slots: jax.Array
) -> tuple[jax.Array, ...]:
    page_size = Pool.of(pools[0].shape, layout).page_size
    # Indexing the heads too keeps the scattered axes leading; otherwise XLA transposes the pool.
    shape = tokens[0].shape[:-1]
    heads = lax.broadcasted_iota(np.int32, shape, 1)
    pages, rows = (jnp.broadcast_to(x[:, None], shape) for x in jnp.divmod(slots, page_size))
    index = (heads, pages, rows) if layout == "heads_first" else (pages, rows, heads)
    return tuple(
        pool.at[index].set(new, mode="drop", wrap_negative_indices=False)
        for pool, new in zip(pools, tokens, strict=True)
    )


def _update_one_token(
    layout: str, pools: tuple[jax.Array, ...], tokens: tuple[jax.Array, ...], slots: jax.Array
) -> tuple[jax.Array, ...]:
    slot, zero = slots.reshape(()), np.int32(0)
    page, row = jnp.divmod(slot, Pool.of(pools[0].shape, layout).page_size)
    spread = (1, 2) if layout == "heads_first" else (0, 1)
    start = (zero, page, row, zero) if layout == "heads_first" else (page, row, zero, zero)

    def store(_: jax.Array, pools: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return tuple(
            lax.dynamic_update_slice(pool, lax.expand_dims(new[0, :, 0], spread), start)
            for pool, new in zip(pools, tokens, strict=True)
        )

    # A loop of no or one step keeps the pools aliased, as a conditional need not.
    return lax.fori_loop(zero, (slot >= 0).astype(np.int32), store, pools)
