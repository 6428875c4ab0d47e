"""From page tables to slots. Host indices out of range are errors; device ones become -1."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.backends import checks
from kernellib.ops.paged_kv.pool import Pool


def _check_shapes(batch: int, table: Any, offsets: Any, lengths: Any) -> None:
    if table.shape[:-1] != (batch,) and not (table.ndim == 1 and batch == 1):
        raise ValueError(
            f"page_table must have shape ({batch}, pages_per_sequence) for a batch of {batch}, "
            f"got {table.shape}"
        )
    for name, array in (("offsets", offsets), ("lengths", lengths)):
        if array is not None and array.shape not in ((), (batch,)):
            raise ValueError(f"{name} must be a scalar or have shape ({batch},), got {array.shape}")


def check_slots(pool: Pool, slots: np.ndarray) -> None:
    if slots.size and slots.max() >= pool.slots:
        raise ValueError(f"slots must be below the pools' {pool.slots} slots, got {slots.max()}")


def check_table(pool: Pool, keys_shape: Any, table: Any, offsets: Any, lengths: Any) -> None:
    batch, _, seq, _ = keys_shape
    _check_shapes(batch, table, offsets, lengths)
    capacity = table.shape[-1] * pool.page_size
    checks.check_values(functools.partial(_check_pages, pool), table)
    checks.check_values(_check_offsets, offsets)
    if lengths is not None:
        checks.check_values(functools.partial(_check_lengths, seq), lengths)
        for name, known, other in (("offsets", offsets, lengths), ("lengths", lengths, offsets)):
            if isinstance(known, np.ndarray) and not isinstance(other, np.ndarray):
                _check_within(name, capacity, known)
    lengths = np.array(seq) if lengths is None else lengths
    checks.check_values(functools.partial(_check_ends, capacity), offsets, lengths)


def _check_pages(pool: Pool, table: np.ndarray) -> None:
    if table.size and table.max() >= pool.pages:
        raise ValueError(
            f"page_table must be below the pools' {pool.pages} pages, got {table.max()}"
        )


def _check_offsets(offsets: np.ndarray) -> None:
    if offsets.size and offsets.min() < 0:
        raise ValueError(f"offsets must not be negative, got {offsets.min()}")


def _check_lengths(seq: int, lengths: np.ndarray) -> None:
    if (wrong := (lengths < 0) | (lengths > seq)).any():
        raise ValueError(f"lengths must be from 0 to seq={seq}, got {lengths[wrong].flat[0]}")


def _check_within(name: str, capacity: int, values: np.ndarray) -> None:
    if values.size and values.max() > capacity:
        raise ValueError(
            f"{name} has {values.max()}, but page_table covers only {capacity} positions"
        )


def _check_ends(capacity: int, offsets: np.ndarray, lengths: np.ndarray) -> None:
    ends = np.where(lengths > 0, offsets.astype(np.float64) + lengths, 0)
    if ends.size and ends.max() > capacity:
        raise ValueError(
            f"offsets put a token at position {int(ends.max()) - 1}, but page_table covers only "
            f"{capacity} positions"
        )


def as_int32(name: str, indices: jax.Array) -> jax.Array:
    return checks.saturate_int32(jnp.asarray(checks.as_indices(name, indices)))


def table_operands(batch: int, table: Any, offsets: Any, lengths: Any) -> list[jax.Array]:
    """int32: the table with two axes, then offsets and any lengths, each `[batch]` or `[1]`."""
    _check_shapes(batch, table, offsets, lengths)
    vectors = {"offsets": offsets, "lengths": lengths}
    flat = (as_int32(name, x).ravel() for name, x in vectors.items() if x is not None)
    return [jnp.atleast_2d(as_int32("page_table", table)), *flat]


def safe_slots(pool: Pool, slots: jax.Array) -> jax.Array:
    return jnp.where((slots >= 0) & (slots < pool.slots), slots, -1)


def slots_from_table(
    pool: Pool, seq: int, table: jax.Array, offsets: jax.Array, lengths: jax.Array | None = None
) -> jax.Array:
    """int32 `[batch, seq]`: each token's slot, or -1 where it is not to be stored."""
    tokens = lax.broadcasted_iota(np.int32, (len(table), seq), 1)
    capacity = min(table.shape[1] * pool.page_size, checks.INT32_MAX)
    if not (capacity and tokens.size):
        return jnp.full_like(tokens, -1)
    offsets = offsets[:, None]
    # A sum that overflows is negative, and so it is skipped.
    positions = offsets + tokens
    stored = (offsets >= 0) & (positions >= 0) & (positions < capacity)
    if lengths is not None:
        stored &= tokens < lengths[:, None]
    page_size = np.int32(pool.page_size)
    pages = _look_up(table, lax.div(positions, page_size))
    stored &= (pages >= 0) & (pages < pool.pages)
    return jnp.where(stored, pages * page_size + lax.rem(positions, page_size), -1)


def _look_up(table: jax.Array, columns: jax.Array) -> jax.Array:
    """`table[b, columns[b, t]]`, with columns clipped into range."""
    numbers = lax.GatherDimensionNumbers(
        offset_dims=(),
        collapsed_slice_dims=(1,),
        start_index_map=(1,),
        operand_batching_dims=(0,),
        start_indices_batching_dims=(0,),
    )
    return lax.gather(table, columns[..., None], numbers, (1, 1), mode="clip")
