"""Causal attention over a paged KV cache."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from kernellib.backends import checks, primitive
from kernellib.backends.levels import Level
from kernellib.backends.op import Apply, Op, Request
from kernellib.backends.selection import Implementation
from kernellib.backends.sharding import Arrays, Dims, Split, shard_start
from kernellib.ops.paged_attention import arguments, sequences
from kernellib.ops.paged_kv import addressing, scaled
from kernellib.ops.paged_kv.api import Indices, Layout
from kernellib.ops.paged_kv.pool import AXES, Pool

_FLOAT32 = np.finfo(np.float32)


def paged_attention(
    queries: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: Indices,
    lengths: Indices,
    *,
    query_lengths: Indices | None = None,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    layout: Layout = "heads_first",
    implementation: Implementation | None = None,
) -> jax.Array:
    """Each query attends to its own token and to the earlier ones that `paged_write` has stored.

    Query `t` of sequence `b` is the token at position `lengths[b] - q_len + t`. A negative page is
    padding, and its tokens are left out. A query that sees no token gives zeros. An index out of
    range is an error. If it is traced or on an accelerator, a length that the table does not cover,
    or a needed page that the pools lack, gives NaN for that sequence. There is no gradient.

    Args:
      queries: floats, `[batch, heads, q_len, head_dim]`. `heads` is a multiple of the pools'
        `kv_heads`, and neighbouring heads share a KV head. With `query_lengths`,
        `[tokens, heads, head_dim]`.
      key_pages: as for `paged_write`.
      value_pages: as for `paged_write`. It may be the same array as `key_pages`.
      page_table: integers, `[batch, pages_per_sequence]`, or one such row for a batch of one.
      lengths: integers, `[batch]` or a scalar: the cached tokens, the `q_len` newest included.
      query_lengths: integers, `[batch]` or a scalar: each sequence's own `q_len`, from 0 to its
        length. The queries then lie one sequence after another, as `paged_write_slots` takes
        tokens, and rows past their sum give zeros. So one shape serves any mix of prefill and
        decoding.
      scale: multiplies the logits. The default is `head_dim ** -0.5`.
      window: how many tokens a query sees at most, its own included.
      soft_cap: a scaled logit `x` becomes `soft_cap * tanh(x / soft_cap)`.
      sinks: `[heads]`. One more logit in each softmax, which has no value.
      key_scale: the one that `paged_write` was given. Pools of integers need it.
      value_scale: the same for the values.
      layout: the order of the pools' axes.
      implementation: `None` takes a tuning table's choice, or else native on a CPU, or else XLA.

    Returns:
      An array of the queries' shape and dtype, but with the values' `head_dim`.

    >>> import jax.numpy as jnp, kernellib as kl
    >>> keys, values = jnp.ones((1, 2, 2, 1)), jnp.array([8.0, 99.0, 1.0, 3.0]).reshape(1, 2, 2, 1)
    >>> print(kl.paged_attention(jnp.ones((1, 1, 2, 1)), keys, values, [1, 0], lengths=3).ravel())
    [2. 4.]
    >>> queries, table = jnp.ones((4, 1, 1)), [[1], [0]]
    >>> out = kl.paged_attention(queries, keys, values, table, [2, 1], query_lengths=[2, 1])
    >>> print(out.ravel())
    [1. 2. 8. 0.]
    """
    arrays = (
        checks.as_array("queries", queries),
        checks.as_array("key_pages", key_pages),
        checks.as_array("value_pages", value_pages),
        checks.as_indices("page_table", page_table),
        checks.as_indices("lengths", lengths),
    )
    shapes = [x.shape for x in arrays]
    q_lens = None if query_lengths is None else checks.as_indices("query_lengths", query_lengths)
    if q_lens is not None:
        shapes.append(q_lens.shape)
    pool = arguments.check_shapes(layout, *shapes)
    arguments.check_indices(pool, *arrays[3:])
    if q_lens is not None:
        arguments.check_query_lengths(len(arrays[0]), arrays[3], arrays[4], q_lens)
    if window is not None and (window := checks.as_integer("window", window)) < 1:
        raise ValueError(
            f"window counts the query's own token, so it must be positive, got {window}"
        )
    if soft_cap is not None and (soft_cap := _as_number("soft_cap", soft_cap)) < _FLOAT32.tiny:
        raise ValueError(f"soft_cap must be positive in float32, got {soft_cap}")
    window = min(window or checks.INT32_MAX, checks.INT32_MAX)
    kind = PagedAttention if q_lens is None else RaggedAttention
    return _jitted(
        kind(layout, window, soft_cap or 0.0, sinks is not None),
        pool.head_dim**-0.5 if scale is None else _as_number("scale", scale),
        implementation,
        *arrays,
        q_lens,
        None if sinks is None else checks.as_array("sinks", sinks),
        scaled.as_scale("key_scale", key_scale),
        scaled.as_scale("value_scale", value_scale),
    )


def _as_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number that is known when tracing, got {value!r}")
    if not (math.isfinite(value) and abs(float(value)) <= float(_FLOAT32.max)):
        raise ValueError(f"{name} must be finite in float32, got {value}")
    return float(value)


@functools.partial(jax.jit, static_argnums=range(3), inline=True)
def _jitted(
    op: "PagedAttention",
    scale: float,
    implementation: str | None,
    queries: jax.Array,
    key_pages: jax.Array,
    value_pages: jax.Array,
    page_table: jax.Array,
    lengths: jax.Array,
    query_lengths: jax.Array | None,
    sinks: jax.Array | None,
    key_scale: jax.Array | None,
    value_scale: jax.Array | None,
) -> jax.Array:
    arguments.check_dtypes(queries, key_pages, value_pages, key_scale, value_scale)
    (rows, heads, *_), kv_heads = queries.shape, Pool.of(key_pages.shape, op.layout).kv_heads
    table = jnp.atleast_2d(addressing.as_int32("page_table", page_table))
    grouped = queries.reshape(rows, kv_heads, heads // kv_heads, *queries.shape[2:])
    wide = np.float64 if queries.dtype == np.float64 else np.float32

    def for_each_head(name: str, given: jax.Array | None, factor: float) -> jax.Array:
        if given is None:
            return jnp.asarray(np.full(kv_heads, factor, wide))
        return scaled.for_each_head(name, given, grouped) * factor

    def for_each_sequence(name: str, given: jax.Array) -> jax.Array:
        return jnp.broadcast_to(addressing.as_int32(name, given), (len(table),))

    operands = [
        grouped,
        key_pages,
        value_pages,
        table,
        for_each_sequence("lengths", lengths),
        for_each_head("key_scale", key_scale, scale),
        for_each_head("value_scale", value_scale, 1.0),
        arguments.sinks(sinks, heads, wide).reshape(grouped.shape[1:3]),
    ]
    if query_lengths is not None:
        operands.append(for_each_sequence("query_lengths", query_lengths))
    (result,) = primitive.apply(op, Request(implementation), *operands)
    return result.reshape(rows, heads, *result.shape[3:])


@dataclasses.dataclass(frozen=True)
class PagedAttention(Op):
    """Operands: queries `[batch, kv_heads, group, q_len, head_dim]`, both pools, the table, the
    lengths, each KV head's factors for its logits and its results, and sinks `[kv_heads, group]`.
    """

    package = "kernellib.ops.paged_attention"
    kernel = "paged_attention"

    layout: str
    window: int
    soft_cap: float  # 0: none.
    has_sinks: bool  # Without, they are all -inf.

    def results(self, *operands: Any) -> Sequence[jax.ShapeDtypeStruct]:
        queries, _, values = operands[:3]
        return [jax.ShapeDtypeStruct((*queries.shape[:-1], values.shape[-1]), queries.dtype)]

    def dims(self, *operands: Any) -> Dims:
        rows = "batch", "kv_heads", "group", None, None
        pool = tuple(axis if axis == "kv_heads" else None for axis in AXES[self.layout])
        of_heads = ("kv_heads",), ("kv_heads",), ("kv_heads", "group")
        return Dims((rows, pool, pool, ("batch", None), ("batch",), *of_heads), (rows,), stays=1)

    def on_empty(self, *operands: jax.Array) -> Arrays:
        queries, keys, _, table, lengths = operands[:5]
        (zeros,), pool = super().on_empty(*operands), Pool.of(keys.shape, self.layout)
        is_invalid = sequences.is_invalid(pool, table, lengths, queries.shape[3], self.window)
        return [sequences.with_nan(zeros, is_invalid)]

    def fold(self, apply: Apply, operands: Arrays, level: Level) -> Arrays | None:
        """Sequences that share the pools are one batch."""
        size, batched = level.size(operands), (0, 3, 4)
        if any(is_mapped and i not in batched for i, is_mapped in enumerate(level.operands)):
            return None
        merged = list(operands)
        for i in batched:
            x = operands[i] if level.operands[i] else lax.broadcast(operands[i], (size,))
            merged[i] = x.reshape(-1, *x.shape[2:])
        return [x.reshape(size, -1, *x.shape[1:]) for x in apply(self, *merged)]

    def jvp(
        self, apply: Apply, operands: Arrays, results: Arrays, tangents: Sequence[Any]
    ) -> Arrays:
        raise TypeError("paged_attention is for inference, and has no gradient")


@dataclasses.dataclass(frozen=True)
class RaggedAttention(PagedAttention):
    """The queries are `[tokens, kv_heads, group, head_dim]`, and their lengths the last operand."""

    kernel = "ragged_attention"

    @property
    def name(self) -> str:
        return PagedAttention.kernel

    def _rows(self, tokens: int, operands: Arrays) -> sequences.RaggedRows:
        _, keys, _, table, lengths, *_, query_lengths = operands
        pool = Pool.of(keys.shape, self.layout)
        return sequences.RaggedRows.of(tokens, pool, table, lengths, query_lengths, self.window)

    def dims(self, *operands: Any) -> Dims:
        """Any sequence may have rows in any shard, so each shard needs all the indices."""
        _, pool, _, _, _, *of_heads = super().dims(*operands).operands
        rows = "tokens", "kv_heads", "group", None
        return Dims((rows, pool, pool, (None, None), (None,), *of_heads, (None,)), (rows,), stays=1)

    def on_shard(self, apply: Apply, split: Split, operands: Arrays) -> Arrays:
        """In a shard of the tokens, each sequence is cut short after its last row there."""
        if not (axes := split.get("tokens")):
            return apply(self, *operands)
        queries, keys, values, table, lengths, *of_heads, _ = operands
        rows = self._rows(len(queries) * lax.axis_size(axes), operands)
        first_row = shard_start(axes, len(queries))
        starts = jnp.clip(rows.starts, first_row, first_row + len(queries))
        ends = jnp.clip(rows.ends, first_row, first_row + len(queries))
        # A negative length keeps a sequence invalid in the shards that do not reach its fault.
        lengths = jnp.where(rows.is_invalid, -1, lengths - (rows.ends - ends))
        return apply(self, queries, keys, values, table, lengths, *of_heads, ends - starts)

    def on_empty(self, *operands: jax.Array) -> Arrays:
        (zeros,) = Op.on_empty(self, *operands)
        return [self._rows(len(zeros), operands).with_nan(zeros)]

    def fold(self, apply: Apply, operands: Arrays, level: Level) -> Arrays | None:
        """Each element's unused rows would lie between the sequences, so a loop runs."""
        return None
