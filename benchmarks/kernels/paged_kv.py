"""Writing new keys and values into page pools."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from kbench.harness import (
    Benchmark,
    DType,
    KernelBenchmark,
    Sampler,
    Size,
    Spec,
    checked_call,
    dispatch_only,
    manifest,
    newer_options,
    require_large,
    to_completion,
)
from kbench.harness.peers import Peers, Target, Yardsticks
from kbench.harness.workload import Count, nbytes, normal

from ..harness import Workload, kl
from ..harness.workload import PREPARED

# Timed calls step through this many offsets, as decoding does.
MOVING_OFFSETS = 64
# Fewer than a device's queue holds, so that enqueueing never waits for a write.
QUEUED_WRITES = 24
# The scale of a quantising write. No normal draw saturates, and dividing by it is exact.
SCALE = 1 / 16

SCATTER, TENFOLD_POOL = "the float32 scatter", f"{PREPARED}, ten times the pool"
ONE_TOKEN = Target(SCATTER, 1.2, PREPARED), Target(PREPARED, 1 / 1.2, TENFOLD_POOL)


class PagedWriteWorkload(Workload):
    op = "paged_write"
    tile_choices: ClassVar = {"mosaic_tpu": {"copies": (8, 32, 64)}}
    donated = 2
    targets: ClassVar = {"token_f32": ONE_TOKEN, "token_bf16": ONE_TOKEN}

    kv_heads: Size
    pages: Size
    page_size: Size
    head_dim: Size
    dtype: DType
    batch: Size = 1
    tokens: Size = 1  # For each sequence.
    layout: Literal["heads_first", "pages_first"] = "heads_first"
    value_dim: Count = 0  # The values' head_dim, where it is not the keys'.
    # The tokens' dtype, for a write that quantises them to `dtype`.
    quantised_from: Literal["", "float32", "bfloat16", "float16"] = ""

    @property
    def offsets_that_fit(self) -> int:
        """How many start offsets are valid, when the sequences share the pages equally."""
        return self.pages // self.batch * self.page_size - self.tokens + 1

    def validate(self) -> None:
        if self.offsets_that_fit < 1:
            raise ValueError(
                f"{self.batch} sequences of {self.tokens} tokens do not fit in "
                f"{self.pages} pages of {self.page_size}"
            )

    def arguments(self) -> tuple[Spec, ...]:
        heads, paging = (self.kv_heads,), (self.pages, self.page_size)
        leading = heads + paging if self.layout == "heads_first" else paging + heads
        widths = self.head_dim, self.value_dim or self.head_dim
        pools = (Spec((*leading, width), self.dtype) for width in widths)
        rows, dtype = (self.batch, self.kv_heads, self.tokens), self.quantised_from or self.dtype
        news = (Spec((*rows, width), dtype) for width in widths)
        table = Spec((self.batch, self.pages // self.batch), "int32")
        return *pools, *news, table, Spec((self.batch,), "int32")

    def argument_names(self) -> tuple[str, ...]:
        return "key_pages", "value_pages", "keys", "values", "page_table", "offsets"

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        *arrays, table, _ = self.arguments()[:6]
        pages = rng.permutation(self.pages)[: table.size].reshape(table.shape).astype(np.int32)
        offsets = rng.integers(self.offsets_that_fit, size=self.batch, dtype=np.int32)
        return (*(normal(rng, spec) for spec in arrays), pages, offsets)

    def variations(self, args: Sequence[Any]) -> list[Sequence[Any]]:
        first = np.asarray(args[5])
        moved = [(first + step) % self.offsets_that_fit for step in range(MOVING_OFFSETS)]
        return [
            (*args[:5], x, *args[6:])
            for x in jax.device_put(moved, args[5].sharding if args[5].committed else None)
        ]

    @property
    def scales(self) -> dict[str, float]:
        return dict.fromkeys(("key_scale", "value_scale") if self.quantised_from else (), SCALE)

    def stored(self, new: Any) -> Any:
        """New tokens, from NumPy or JAX, quantised as the pools store them."""
        if not self.quantised_from:
            return new
        quotient = new.astype(np.float32) / SCALE
        return (quotient.round() if "int" in self.dtype else quotient).astype(self.dtype)

    def kernel(self, *args: Any, **options: Any) -> Any:
        if self.value_dim:  # Skips commits without value_scale, which also lack value_dim.
            newer_options(kl.paged_write, value_scale=SCALE)
        options |= newer_options(kl.paged_write, **self.scales)
        return kl.paged_write(*args, layout=self.layout, **options)

    def prepared(self, *args: Any, **options: Any) -> Any:
        options |= newer_options(kl.prepare_paged_write, **self.scales)
        write = kl.prepare_paged_write(*args, layout=self.layout, **options)
        return functools.partial(write, **self.scales) if self.quantised_from else write

    def baseline(self, *args: Any) -> Any:
        key_pages, value_pages, keys, values, table, offsets = args
        positions = offsets[:, None] + jnp.arange(self.tokens, dtype=offsets.dtype)[None]
        pages = jnp.take_along_axis(table, positions // self.page_size, axis=1)
        rows = positions % self.page_size

        def scatter(pool: Any, new: Any) -> Any:
            if self.layout == "heads_first":
                return pool.at[:, pages, rows].set(new.transpose(1, 0, 2, 3))
            return pool.at[pages, rows].set(new.transpose(0, 2, 1, 3))

        return scatter(key_pages, self.stored(keys)), scatter(value_pages, self.stored(values))

    def reference(self, *inputs: np.ndarray) -> Any:
        key_pages, value_pages, keys, values, table, offsets = inputs
        pools = key_pages.astype(np.float64), value_pages.astype(np.float64)
        for pool, new in zip(pools, map(self.stored, (keys, values)), strict=True):
            by_page = np.moveaxis(pool, 0, 2) if self.layout == "heads_first" else pool
            for sequence, token in np.ndindex(self.batch, self.tokens):
                page, row = divmod(offsets[sequence] + token, self.page_size)
                by_page[table[sequence, page], row] = new[sequence, :, token]
        return pools

    def sharded_axes(self) -> tuple[int | None, ...]:
        heads = 0 if self.layout == "heads_first" else 2
        return heads, heads, 1, 1, None, None

    def flops(self) -> int:
        return 0

    def bytes_moved(self) -> int:
        """The new keys and values, read and written. The rest of the pools is not touched."""
        news = self.arguments()[2:4]
        return sum(nbytes(new) + nbytes(Spec(new.shape, self.dtype)) for new in news)

    def numpy_peers(self, *inputs: np.ndarray) -> Peers:
        key_pages, value_pages, keys, values, table, offsets = inputs
        # NumPy copies ml_dtypes' types one element at a time, so view them as integers.
        bits, results = f"u{key_pages.itemsize}", [key_pages.copy(), value_pages.copy()]
        pools = [pool.view(bits) for pool in results]
        by_page = [np.moveaxis(x, 0, 2) if self.layout == "heads_first" else x for x in pools]
        keys, values = (x.swapaxes(1, 2) for x in (keys, values))
        plain = None if self.quantised_from else (keys.view(bits), values.view(bits))
        sequences, tokens = np.arange(self.batch)[:, None], np.arange(self.tokens)
        steps = itertools.cycle(_moving_offsets(self, offsets))

        def one_token() -> Any:
            column, row = divmod(next(steps).item(), self.page_size)
            page, new = (
                table[0, column],
                plain or [self.stored(x).view(bits) for x in (keys, values)],
            )
            by_page[0][page, row], by_page[1][page, row] = new[0][0, 0], new[1][0, 0]
            return results

        def many_tokens() -> Any:
            columns, rows = np.divmod(next(steps)[:, None] + tokens, self.page_size)
            pages, new = (
                table[sequences, columns],
                plain or [self.stored(x).view(bits) for x in (keys, values)],
            )
            by_page[0][pages, rows], by_page[1][pages, rows] = new
            return results

        yield "NumPy", one_token if self.batch == self.tokens == 1 else many_tokens

    def torch_peers(self, *inputs: Any) -> Peers:
        import torch

        *pools, keys, values, table, offsets = inputs
        by_page = [x.movedim(0, 2) if self.layout == "heads_first" else x for x in pools]
        news, table = (keys.transpose(1, 2), values.transpose(1, 2)), table.long()
        tokens = torch.arange(self.tokens, device=table.device)
        steps = itertools.cycle(_moving_offsets(self, offsets))

        def write() -> Any:
            positions = next(steps)[:, None] + tokens
            index = table.gather(1, positions // self.page_size), positions % self.page_size
            for pool, new in zip(by_page, news, strict=True):
                if self.quantised_from:
                    new = ((new / SCALE).round_() if "int" in self.dtype else new / SCALE).to(
                        pool.dtype
                    )
                pool.index_put_(index, new)
            return pools

        yield "PyTorch", write

    def yardsticks(self, contenders: Any) -> Yardsticks:
        return {
            SCATTER: lambda: contenders.variant(dtype="float32").jitted("baseline"),
            TENFOLD_POOL: lambda: contenders.variant(pages=10 * self.pages).prepared(),
        }

    def grown(self, factor: int) -> dict[str, Any]:
        return {"batch": factor * self.batch, "pages": factor * self.pages}

    @classmethod
    def swept(cls, size: Callable[[int], int], pick: Callable[..., Any]) -> dict[str, Any]:
        batch, tokens, page_size = size(128), size(1024), size(128)
        pages = batch * (tokens // page_size + 1 + size(16))
        keys = {"batch": batch, "tokens": tokens, "page_size": page_size, "pages": pages}
        kinds = {"dtype": pick("float32", "bfloat16"), "layout": pick("heads_first", "pages_first")}
        return {"kv_heads": size(32), "head_dim": size(256), **keys, **kinds}


def _moving_offsets(workload: PagedWriteWorkload, first: Any) -> list[Any]:
    """The offsets that kernellib's calls step through, so a peer writes the same cold rows."""
    return [(first + step) % workload.offsets_that_fit for step in range(MOVING_OFFSETS)]


class PagedWrite(KernelBenchmark):
    """A KV cache: kl.paged_write with donated pools and a moving offset, against a scatter."""

    workload_type = PagedWriteWorkload


class PreparedWrite(Benchmark):
    """Writing one token through kl.prepare_paged_write: prepared once, or afresh for each call.

    A fresh preparation finds its compiled code in the cache, so the gap is tracing and look-up.
    """

    title = "prepared paged write"
    workloads: ClassVar = {
        entry.parameter: entry
        for entry in manifest.entries(PagedWriteWorkload)
        if entry.batch == entry.tokens == 1 and entry.use != "sharded"
    }
    params = (list(workloads),)
    param_names = ("workload",)
    together = (
        "time_prepared_to_completion",
        "time_prepared_dispatch_only",
        "time_fresh_to_completion",
        "time_fresh_dispatch_only",
    )

    def setup(self, workload: str) -> None:
        entry = self.workloads[workload]
        if entry.large:
            require_large()
        self.prepared = checked_call(entry, None, entry.prepared(*entry.arguments()))
        self.fresh = checked_call(entry, None, lambda *args: entry.prepared(*args)(*args))

    def time_prepared_to_completion(self, workload: str) -> Sampler:
        return to_completion(self.prepared)

    def time_prepared_dispatch_only(self, workload: str) -> Sampler:
        return dispatch_only(self.prepared, most_calls=QUEUED_WRITES)

    def time_fresh_to_completion(self, workload: str) -> Sampler:
        return to_completion(self.fresh)

    def time_fresh_dispatch_only(self, workload: str) -> Sampler:
        return dispatch_only(self.fresh, most_calls=QUEUED_WRITES)
