"""Gradients and sharding of the paged write."""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from kernellib.backends.checks import INT32_MAX
from kernellib.backends.levels import Level
from kernellib.backends.op import Apply, Op
from kernellib.backends.options import KernelOptions
from kernellib.backends.sharding import Arrays, Dims, Split, shard_start
from kernellib.ops.paged_kv import addressing
from kernellib.ops.paged_kv.pool import AXES, Pool


@dataclasses.dataclass(frozen=True)
class WriteSlots(Op):
    """Operands: both pools, keys and values `[batch, kv_heads, seq, head_dim]`, and int32 slots
    `[batch, seq]`.

    An implementation's `write` is given pools of one shape, their tokens, and slots that are in
    range or -1. If it has `write_unchecked`, that is given the operands as they are, which spares
    XLA a step of its own.
    """

    package = "kernellib.ops.paged_kv"
    kernel = "write"
    linear_in = ((0, 1, 2, 3),)
    consecutive: ClassVar[bool] = False

    layout: str

    @property
    def name(self) -> str:
        return "paged_write" if self.consecutive else "paged_write_slots"

    def pool(self, operands: Sequence[Any]) -> Pool:
        return Pool.of(operands[0].shape, self.layout)

    def slots(self, pool: Pool, operands: Sequence[Any]) -> jax.Array:
        return addressing.safe_slots(pool, operands[4])

    def results(self, *operands: Any) -> Sequence[jax.ShapeDtypeStruct]:
        return operands[:2]

    def dims(self, *operands: Any) -> Dims:
        # Any token may belong in any page, so every device needs all the tokens of its heads.
        rows = tuple(None if axis == "page_size" else axis for axis in AXES[self.layout][:-1])
        are_alike = operands[0].shape == operands[1].shape
        features = "head_dim", "head_dim" if are_alike else "value_dim"
        pools = tuple((*rows, own) for own in features)
        tokens = ((None, "kv_heads", None, own) for own in features)
        indices = ((None,) * x.ndim for x in operands[4:])
        return Dims((*pools, *tokens, *indices), pools)

    def on_shard(self, apply: Apply, split: Split, operands: Arrays) -> Arrays:
        if not (axes := split.get("pages")):
            return apply(self, *operands)
        mine = self.pool(operands)
        whole = mine._replace(pages=mine.pages * jax.lax.axis_size(axes))
        slots = self.slots(whole, operands) - shard_start(axes, mine.slots)
        return apply(WriteSlots(self.layout), *operands[:4], slots)

    def fold(self, apply: Apply, operands: Arrays, level: Level) -> Arrays | None:
        """Mapped pools are the pages of one pool, which is written in place."""
        size, types = level.size(operands), level.without(operands)
        pool = self.pool(types)
        # With the heads in front of the pages, each head has to pass for a pool of its own.
        heads = pool.kv_heads if self.layout == "heads_first" else 1
        if level.summed or not all(level.operands[:2]) or size * heads * pool.slots > INT32_MAX:
            return None

        def tokens_and_slots(arrays: Arrays) -> Arrays:
            return [*arrays[2:4], self.slots(pool, arrays)]

        *tokens, slots = level.vmap(tokens_and_slots)(list(operands))
        starts = (np.arange(size * heads, dtype=np.int32) * pool.slots).reshape(size, 1, heads, 1)
        slots = jnp.where(slots[:, :, None] < 0, -1, slots[:, :, None] + starts)
        tokens = [x.reshape(-1, pool.kv_heads // heads, *x.shape[3:]) for x in tokens]
        slots = slots.reshape(len(tokens[0]), -1)
        return apply(WriteStacked(self.layout), *operands[:2], *tokens, slots)

    def on_empty(self, *operands: jax.Array) -> Arrays:
        return operands[:2]

    def call(self, module: ModuleType, operands: Arrays, **options: KernelOptions) -> Any:
        keywords = {"layout": self.layout, "consecutive": self.consecutive, **options}
        if hasattr(module, "write_unchecked"):
            return module.write_unchecked(*operands, **keywords)
        pools, tokens = operands[:2], operands[2:4]
        slots = self.slots(self.pool(operands), operands)
        if pools[0].shape == pools[1].shape:
            return module.write(pools, tokens, slots, **keywords)
        pairs = zip(pools, tokens, strict=True)
        return [module.write([pool], [new], slots, **keywords)[0] for pool, new in pairs]

    def transpose(self, apply: Apply, cotangents: Arrays, operands: Sequence[Any]) -> Sequence[Any]:
        pool, constant = self.pool(operands), [None] * len(operands[4:])
        zeros = [jnp.zeros(x.shape, x.dtype) for x in operands[2:4]]
        pools = apply(self, *cotangents, *zeros, *operands[4:])
        slots = self.slots(pool, operands)
        if not (pool.slots and slots.size):
            return *pools, *zeros, *constant
        # Of the tokens that share a slot, only the last was stored.
        order = jnp.arange(slots.size, dtype=np.int32).reshape(slots.shape)
        last = jnp.full(pool.slots, -1, np.int32).at[slots].max(order, wrap_negative_indices=False)
        stored = ((slots >= 0) & (last[slots] == order))[:, None, :, None]
        pages, rows = jnp.divmod(slots, pool.page_size)

        def read(cotangent: jax.Array, zeros: jax.Array) -> jax.Array:
            if self.layout == "heads_first":
                return jnp.where(stored, cotangent[:, pages, rows].swapaxes(0, 1), zeros)
            return jnp.where(stored, cotangent[pages, rows].swapaxes(1, 2), zeros)

        return *pools, *map(read, cotangents, zeros), *constant


@dataclasses.dataclass(frozen=True)
class WriteByTable(WriteSlots):
    """In place of slots it takes `addressing.table_operands`. A row's positions are consecutive."""

    consecutive = True

    def slots(self, pool: Pool, operands: Sequence[Any]) -> jax.Array:
        return addressing.slots_from_table(pool, operands[2].shape[2], *operands[4:])


@dataclasses.dataclass(frozen=True)
class WriteStacked(WriteSlots):
    """What `fold` runs: the pools' leading axes, beyond the tokens' heads, count as more pages."""

    def call(self, module: ModuleType, operands: Arrays, **options: KernelOptions) -> Any:
        # The CPU's compiler would copy a pool that is reshaped around a kernel.
        if hasattr(module, "TAKES_STACKS"):
            return super().call(module, operands, **options)
        leading, kept = ((1, -1), 2) if self.layout == "heads_first" else ((-1,), 3)
        pools = [x.reshape(*leading, *x.shape[-kept:]) for x in operands[:2]]
        written = super().call(module, [*pools, *operands[2:]], **options)
        return [new.reshape(old.shape) for new, old in zip(written, operands, strict=False)]
