"""Writing new keys and values into page pools."""

from collections.abc import Sequence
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
    Workload,
    checked_call,
    dispatch_only,
    kl,
    manifest,
    require_large,
    to_completion,
)
from kbench.harness.workload import nbytes, normal

# Timed calls step through this many offsets, as decoding does.
MOVING_OFFSETS = 64
# Fewer than a device's queue holds, so that enqueueing never waits for a write.
QUEUED_WRITES = 24


class PagedWriteWorkload(Workload):
    op = "paged_write"
    donated = 2

    kv_heads: Size
    pages: Size
    page_size: Size
    head_dim: Size
    dtype: DType
    batch: Size = 1
    tokens: Size = 1  # For each sequence.
    layout: Literal["heads_first", "pages_first"] = "heads_first"

    @property
    def offsets_that_fit(self) -> int:
        """The sequences share the pages equally."""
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
        pool = Spec((*leading, self.head_dim), self.dtype)
        new = Spec((self.batch, self.kv_heads, self.tokens, self.head_dim), self.dtype)
        table = Spec((self.batch, self.pages // self.batch), "int32")
        return pool, pool, new, new, table, Spec((self.batch,), "int32")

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

    def kernel(self, *args: Any, **options: Any) -> Any:
        return kl.paged_write(*args, layout=self.layout, **options)

    def prepared(self, *args: Any, **options: Any) -> Any:
        return kl.prepare_paged_write(*args, layout=self.layout, **options)

    def baseline(self, *args: Any) -> Any:
        key_pages, value_pages, keys, values, table, offsets = args
        positions = offsets[:, None] + jnp.arange(self.tokens, dtype=offsets.dtype)[None]
        pages = jnp.take_along_axis(table, positions // self.page_size, axis=1)
        rows = positions % self.page_size

        def scatter(pool: Any, new: Any) -> Any:
            if self.layout == "heads_first":
                return pool.at[:, pages, rows].set(new.transpose(1, 0, 2, 3))
            return pool.at[pages, rows].set(new.transpose(0, 2, 1, 3))

        return scatter(key_pages, keys), scatter(value_pages, values)

    def reference(self, *inputs: np.ndarray) -> Any:
        key_pages, value_pages, keys, values, table, offsets = inputs
        pools = key_pages.astype(np.float64), value_pages.astype(np.float64)
        for pool, new in zip(pools, (keys, values), strict=True):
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
        return 4 * nbytes(self.arguments()[2])


class PagedWrite(KernelBenchmark):
    """kl.paged_write with donated pools and a moving offset, against a donated scatter."""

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
