"""Attention over a paged KV cache."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from kbench.harness import FloatDType, KernelBenchmark, Size, Spec, newer_options
from kbench.harness.peers import JAX, READ, Peers, Target, Yardsticks
from kbench.harness.workload import Count, nbytes, normal, rounding

from ..harness import Workload, kl
from ..harness.workload import CPU_ONLY

DECODING = Target(READ, 0.75), Target(JAX, 4), Target("PyTorch", 1.2)
TWO_CALLS = "the same work as two calls"
# int8 pools hold normal draws times 20.
INT8_SCALE = 1 / 20


class PagedAttentionWorkload(Workload):
    """Every sequence has `length` tokens, on shuffled pages."""

    op = "paged_attention"
    implementations: ClassVar = {**CPU_ONLY, "mosaic_tpu": "tpu"}
    targets: ClassVar = dict.fromkeys(("llama_1x8192", "llama_32x1024"), DECODING) | {
        "llama_mixed": (Target(TWO_CALLS, 1),)
    }

    heads: Size
    kv_heads: Size
    head_dim: Size
    length: Size
    dtype: FloatDType
    batch: Size = 1
    queries: Size = 1  # For each sequence.
    decoding: Count = 0  # The first so many have one query, and the call has `query_lengths`.
    page_size: Size = 16
    room: Size = 1  # The pools and the table could hold this many times the tokens.
    layout: Literal["heads_first", "pages_first"] = "heads_first"
    stored_as: Literal["", "int8", "float8_e4m3fn", "float8_e5m2"] = ""  # Of quantised pools.

    def validate(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"heads is {self.heads}, which is no multiple of kv_heads")
        if self.queries > self.length:
            raise ValueError(f"queries is {self.queries}, and length only {self.length}")
        if self.decoding >= self.batch:
            raise ValueError(f"decoding is {self.decoding}, and must be below batch={self.batch}")

    @property
    def query_lengths(self) -> list[int]:
        return [1] * self.decoding + [self.queries] * (self.batch - self.decoding)

    def in_two_calls(self, xp: Any, call: Callable[..., Any], *args: Any) -> Any:
        """`call(workload, *args)` for the decoding sequences, and then for the others."""
        (queries, keys, values, table, lengths), results = args, []
        for own, q_len in ((slice(self.decoding), 1), (slice(self.decoding, None), self.queries)):
            part = dataclasses.replace(self, batch=len(table[own]), queries=q_len, decoding=0)
            boxed = queries[own].reshape(part.batch, q_len, self.heads, -1).swapaxes(1, 2)
            result = call(part, boxed, keys, values, table[own], lengths[own])
            results.append(result.swapaxes(1, 2).reshape(-1, *queries.shape[1:]))
        return xp.concatenate(results)

    @property
    def used_pages(self) -> int:
        return -(-self.length // self.page_size)

    @property
    def scale_of_pools(self) -> float:
        return INT8_SCALE if self.stored_as == "int8" else 1.0

    def arguments(self) -> tuple[Spec, ...]:
        table = Spec((self.batch, self.room * self.used_pages), "int32")
        heads, paging = (self.kv_heads,), (table.size, self.page_size)
        leading = heads + paging if self.layout == "heads_first" else paging + heads
        pool = Spec((*leading, self.head_dim), self.stored_as or self.dtype)
        ragged, boxed = (
            (sum(self.query_lengths), self.heads),
            (self.batch, self.heads, self.queries),
        )
        queries = Spec((*(ragged if self.decoding else boxed), self.head_dim), self.dtype)
        return queries, pool, pool, table, Spec((self.batch,), "int32")

    def argument_names(self) -> tuple[str, ...]:
        return "queries", "key_pages", "value_pages", "page_table", "lengths"

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        *arrays, table, _ = self.arguments()
        pages = rng.permutation(table.size).reshape(table.shape).astype(np.int32)
        lengths = np.full(self.batch, self.length, np.int32)
        return *(normal(rng, spec) for spec in arrays), pages, lengths

    def kernel(self, *args: Any, **options: Any) -> Any:
        if self.stored_as == "int8":
            options |= dict.fromkeys(("key_scale", "value_scale"), INT8_SCALE)
        if self.decoding:
            options |= newer_options(kl.paged_attention, query_lengths=self.query_lengths)
        return kl.paged_attention(*args, layout=self.layout, **options)

    def gathered(self, pool: Any, table: Any) -> Any:
        """`[batch, kv_heads, tokens, head_dim]`, from NumPy, JAX or PyTorch."""
        if self.layout == "heads_first":
            return (
                pool[:, table].reshape(self.kv_heads, len(table), -1, self.head_dim).swapaxes(0, 1)
            )
        return pool[table].reshape(len(table), -1, self.kv_heads, self.head_dim).swapaxes(1, 2)

    def baseline(self, queries: Any, keys: Any, values: Any, table: Any, lengths: Any) -> Any:
        if self.decoding:
            return self.in_two_calls(
                jnp, type(self).baseline, queries, keys, values, table, lengths
            )
        cache = [self.gathered(x, table).astype(self.dtype) for x in (keys, values)]
        cache = [x * INT8_SCALE for x in cache] if self.stored_as == "int8" else cache
        own = lengths[:, None] + jnp.arange(-self.queries, 0, dtype=lengths.dtype)[None]
        seen = jnp.arange(cache[0].shape[2], dtype=lengths.dtype)[None, None] <= own[..., None]
        q, k, v = (x.swapaxes(1, 2) for x in (queries, *cache))
        return jax.nn.dot_product_attention(q, k, v, mask=seen[:, None]).swapaxes(1, 2)

    def contiguous(self, pool: Any, table: Any) -> Any:
        return self.gathered(pool, table[:, : self.used_pages])[:, :, : self.length]

    def is_seen(self) -> np.ndarray:
        return np.tri(self.queries, self.length, self.length - self.queries, bool)

    def attend(self, queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        rows = queries.reshape(len(queries), self.kv_heads, -1, self.head_dim)
        logits = rows @ keys.swapaxes(2, 3) * (self.scale_of_pools * self.head_dim**-0.5)
        if self.queries > 1:
            logits[..., ~np.tile(self.is_seen(), (self.heads // self.kv_heads, 1))] = -np.inf
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        totals = weights.sum(-1, keepdims=True) / self.scale_of_pools
        return (weights @ values / totals).reshape(queries.shape)

    def reference(self, queries: Any, keys: Any, values: Any, table: Any, lengths: Any) -> Any:
        if self.decoding:
            return self.in_two_calls(
                np, type(self).reference, queries, keys, values, table, lengths
            )

        def of_one(b: int) -> np.ndarray:
            cache = (self.contiguous(x, table[b, None]) for x in (keys, values))
            return self.attend(*(x.astype(np.float64) for x in (queries[b, None], *cache)))

        return np.concatenate(list(map(of_one, range(self.batch))))

    def tolerance(self, implementation: str | None) -> tuple[float, float]:
        """The peers round their weights, and any dequantised keys, to the queries' dtype."""
        is_ours = implementation in (None, *self.platforms())
        typical = (self.length - self.queries + 1) ** -0.5
        return 1e-5 + (0 if is_ours else 8 * typical * rounding(self.dtype)), rounding(self.dtype)

    def flops(self) -> int:
        seen = sum(x * self.length - x * (x - 1) // 2 for x in self.query_lengths)
        return 4 * self.heads * seen * self.head_dim

    def bytes_moved(self) -> int:
        queries, pool, *_ = self.arguments()
        tokens = self.batch * self.kv_heads * self.length
        return 2 * (nbytes(queries) + tokens * self.head_dim * pool.dtype.itemsize)

    def numpy_peers(self, queries: Any, keys: Any, values: Any, table: Any, _: Any) -> Peers:
        if self.decoding:  # Neither NumPy nor PyTorch has such a call.
            return
        cache = (self.contiguous(x, table) for x in (keys, values))
        wide = [np.ascontiguousarray(x, np.float32) for x in (queries, *cache)]
        yield "NumPy", lambda: self.attend(*wide)

    def torch_peers(self, queries: Any, keys: Any, values: Any, table: Any, _: Any) -> Peers:
        """On a contiguous cache of the queries' dtype."""
        if self.decoding:
            return
        torch = importlib.import_module("torch")
        attend = torch.nn.functional.scaled_dot_product_attention
        widened = (x.to(queries.dtype) * self.scale_of_pools for x in (keys, values))
        cache = [self.contiguous(x, table.long()).contiguous() for x in widened]
        mask = torch.from_numpy(self.is_seen()).to(queries.device) if self.queries > 1 else None
        yield "PyTorch", lambda: attend(queries, *cache, attn_mask=mask, enable_gqa=True)
        if self.queries == 1:
            rows = queries.reshape(self.batch, self.kv_heads, -1, self.head_dim)
            yield "PyTorch, heads as queries", lambda: attend(rows, *cache).reshape(queries.shape)

    def yardsticks(self, contenders: Any) -> Yardsticks:
        in_two = jax.jit(functools.partial(self.in_two_calls, jnp, type(self).kernel))
        return {TWO_CALLS: lambda: contenders.jax_program(in_two, None)}

    def sharded_axes(self) -> tuple[int | None, ...]:
        heads = 0 if self.layout == "heads_first" else 2
        return 1, heads, heads, None, None

    def grown(self, factor: int) -> dict[str, Any]:
        return {"length": factor * self.length}

    @classmethod
    def swept(cls, size: Callable[[int], int], pick: Callable[..., Any]) -> dict[str, Any]:
        kv_heads, length = size(8), size(10**4)
        return {
            "heads": kv_heads * size(8),
            "kv_heads": kv_heads,
            "head_dim": pick(64, 80, 128),
            "length": length,
            "dtype": pick("float32", "bfloat16"),
            "batch": size(32),
            "queries": pick(1, size(length)),
            "layout": pick("heads_first", "pages_first"),
        }


class PagedAttention(KernelBenchmark):
    """Reading a KV cache: kl.paged_attention, against a gather and dot_product_attention."""

    workload_type = PagedAttentionWorkload
