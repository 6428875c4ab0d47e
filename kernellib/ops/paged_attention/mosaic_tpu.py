"""Decoding on a TPU, by JAX's own kernel.

It reads whole pages, so a NaN past a length spoils its result, and it knows no padding within a
sequence. Both are cheap to detect, and `xla` then does the call again.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention as jax_kernel

from kernellib.backends import tpu
from kernellib.backends.errors import UnsupportedError
from kernellib.backends.options import KernelOptions
from kernellib.backends.tpu import interpreter
from kernellib.ops.paged_attention import sequences, xla
from kernellib.ops.paged_kv.pool import Pool

TOKENS_OF_A_STEP = 512
# The page table and the lengths go into 1 MiB of scalar memory, beside a few other words.
_MOST_SCALARS = (2**20 - 2**14) // 4
# The kernel divides a logit by the cap, and so loses one that is below cap * 2**-126.
_LARGEST_SOFT_CAP = 2.0**100


def paged_attention(*operands: jax.Array, options: KernelOptions, **fields: Any) -> jax.Array:
    queries, keys, values, table, lengths, logit_factors, result_factors, _ = operands
    pool = Pool.of(keys.shape, fields["layout"])
    room = table.shape[1] * pool.page_size
    step = min(max(TOKENS_OF_A_STEP // pool.page_size, 1), table.shape[1])
    scalars = len(table) * (table.shape[1] + -table.shape[1] % max(step, 1) + 1)
    refusals = {
        "one query for each sequence": queries.shape[3] != 1,
        "the layout heads_first": fields["layout"] != "heads_first",
        "queries and pools in bfloat16": {queries.dtype, keys.dtype} != {np.dtype(jnp.bfloat16)},
        "keys and values of one head_dim": keys.shape != values.shape,
        "a head_dim that is a multiple of 128": pool.head_dim % tpu.LANES,
        "a page_size that is a multiple of 16": pool.page_size % (2 * tpu.SUBLANES),
        "a page table that fits in 1 MiB of scalar memory": scalars > _MOST_SCALARS,
        "no window": fields["window"] < room,
        "no sinks": fields["has_sinks"],
        "a soft_cap of at most 2**100": fields["soft_cap"] > _LARGEST_SOFT_CAP,
    }
    if needs := [need for need, is_unmet in refusals.items() if is_unmet]:
        raise UnsupportedError(f"JAX's kernel needs {', '.join(needs)}")

    is_invalid = sequences.is_invalid(pool, table, lengths, 1, fields["window"])
    lengths = jnp.where(is_invalid, 0, lengths)
    is_used = np.arange(0, room, pool.page_size, dtype=np.int32)[None] < lengths[:, None]
    has_hole = jnp.any(is_used & (table < 0))
    # It also reads some pages past a length, and the sequence's first is the least likely to harm.
    pages = jnp.where(is_used, table, table[:, :1]).clip(0, pool.pages - 1)
    pages = jnp.pad(pages, ((0, 0), (0, -table.shape[1] % step)), "edge")
    scaled = queries.astype(np.float32) * logit_factors[None, :, None, None, None]

    def run(parameters: Any) -> jax.Array:
        with (
            jax.enable_x64(False),
            jax.numpy_dtype_promotion("standard"),
            pltpu.force_tpu_interpret_mode(parameters),
        ):
            return jax_kernel(
                scaled.reshape(len(queries), -1, pool.head_dim),
                keys,
                values,
                jnp.maximum(lengths, 1),
                pages,
                pages_per_compute_block=step,
                attn_logits_soft_cap=fields["soft_cap"] or None,
            )

    mixed = interpreter.checked(run, "paged_attention") if options.interpret else run(None)
    mixed = mixed.reshape(queries.shape) * result_factors[None, :, None, None, None]
    result = jnp.where(lengths.reshape(-1, 1, 1, 1, 1) > 0, mixed, 0).astype(queries.dtype)
    is_spoilt = has_hole | ~jnp.isfinite(result).all()
    result = sequences.with_nan(result, is_invalid)
    return lax.cond(is_spoilt, lambda: xla.paged_attention(*operands, **fields), lambda: result)


def ragged_attention(*operands: jax.Array, options: KernelOptions, **fields: Any) -> jax.Array:
    raise UnsupportedError("JAX's kernel needs one query for each sequence, and no query_lengths")
