"""Gradients and sharding of the paged write."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernellib.backends.op import Apply, Op
from kernellib.backends.sharding import Arrays, Dims, Split, shard_start
from kernellib.ops.paged_kv.addressing import safe_slots
from kernellib.ops.paged_kv.pool import AXES, Pool


@dataclasses.dataclass(frozen=True)
class Write(Op):
    """Operands: both pools, keys and values `[batch, kv_heads, seq, head_dim]`, and int32 slots
    `[batch, seq]` that are in range or -1. `consecutive` promises that a row's positions are.
    """

    package = "kernellib.ops.paged_kv"
    kernel = "write"
    linear_in = ((0, 1, 2, 3),)

    layout: str
    consecutive: bool

    @property
    def name(self) -> str:
        return "paged_write" if self.consecutive else "paged_write_slots"

    def results(self, *operands: Any) -> Sequence[jax.ShapeDtypeStruct]:
        return operands[:2]

    def dims(self, *operands: Any) -> Dims:
        # Any token may belong in any page, so every device needs all the tokens of its heads.
        pool = tuple(None if axis == "page_size" else axis for axis in AXES[self.layout])
        tokens = (None, "kv_heads", None, "head_dim")
        return Dims((pool, pool, tokens, tokens, (None, None)), (pool, pool))

    def on_shard(self, apply: Apply, split: Split, operands: Arrays) -> Arrays:
        *arrays, slots = operands
        if axes := split.get("pages"):
            pool = Pool.of(arrays[0].shape, self.layout)
            slots = safe_slots(pool, slots - shard_start(axes, pool.slots))
        return apply(self, *arrays, slots)

    def on_empty(self, *operands: jax.Array) -> Arrays:
        return operands[:2]

    def transpose(self, apply: Apply, cotangents: Arrays, operands: Sequence[Any]) -> Sequence[Any]:
        keys, slots = operands[2], operands[4]
        pool = Pool.of(cotangents[0].shape, self.layout)
        zeros = jnp.zeros(keys.shape, keys.dtype)
        pools = apply(self, *cotangents, zeros, zeros, slots)
        if not (pool.slots and slots.size):
            return *pools, zeros, zeros, None
        # Of the tokens that share a slot, only the last was stored.
        order = jnp.arange(slots.size, dtype=np.int32).reshape(slots.shape)
        last = jnp.full(pool.slots, -1, np.int32).at[slots].max(order, wrap_negative_indices=False)
        stored = ((slots >= 0) & (last[slots] == order))[:, None, :, None]
        pages, rows = jnp.divmod(slots, pool.page_size)

        def read(cotangent: jax.Array) -> jax.Array:
            if self.layout == "heads_first":
                return jnp.where(stored, cotangent[:, pages, rows].swapaxes(0, 1), zeros)
            return jnp.where(stored, cotangent[pages, rows].swapaxes(1, 2), zeros)

        return *pools, *map(read, cotangents), None
