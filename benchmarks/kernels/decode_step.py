"""One step of decoding: the three memory-bound kernels in one program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kbench.harness import FloatDType, KernelBenchmark, Size, Spec
from kbench.harness.workload import normal

from ..harness import Workload
from .argreduce import ArgmaxWorkload
from .paged_kv import PagedWriteWorkload
from .rope import RopeWorkload


class DecodeStepWorkload(Workload):
    """Arguments: paged_write's, then queries and logits. Results: the pools, queries and tokens."""

    op = "decode_step"
    donated = 2

    batch: Size
    query_heads: Size
    kv_heads: Size
    head_dim: Size
    pages: Size
    page_size: Size
    vocabulary: Size
    dtype: FloatDType

    @property
    def write(self) -> PagedWriteWorkload:
        keys = ("label", "batch", "kv_heads", "head_dim", "pages", "page_size", "dtype")
        return PagedWriteWorkload(**{key: getattr(self, key) for key in keys})

    @property
    def sample(self) -> ArgmaxWorkload:
        shape = self.batch, self.vocabulary
        return ArgmaxWorkload(label=self.label, shape=shape, dtype=self.dtype)

    def rotate(self, heads: int) -> RopeWorkload:
        return RopeWorkload(
            label=self.label,
            shape=(self.batch, heads, 1, self.head_dim),
            dtype=self.dtype,
            interleaved=False,
            context=self.write.offsets_that_fit,
        )

    def _parts(self) -> list[Workload]:
        return [self.rotate(self.query_heads), self.rotate(self.kv_heads), self.write, self.sample]

    def _step(self, version: Callable[[Workload], Any], args: Sequence[Any]) -> Any:
        key_pages, value_pages, keys, values, table, offsets, queries, logits = args
        rotate_queries, rotate_keys, write, sample = map(version, self._parts())
        keys = rotate_keys(keys, offsets[:, None])
        pools = write(key_pages, value_pages, keys, values, table, offsets)
        return *pools, rotate_queries(queries, offsets[:, None]), sample(logits)

    def validate(self) -> None:
        for part in (self.write, *self._parts()):
            part.validate()

    def arguments(self) -> tuple[Spec, ...]:
        queries = self.rotate(self.query_heads).arguments()[0]
        return *self.write.arguments(), queries, *self.sample.arguments()

    def argument_names(self) -> tuple[str, ...]:
        return *self.write.argument_names(), "queries", "logits"

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        return *self.write.draw(rng), *(normal(rng, spec) for spec in self.arguments()[6:])

    def variations(self, args: Sequence[Any]) -> list[Sequence[Any]]:
        return self.write.variations(args)

    def kernel(self, *args: Any, **options: Any) -> Any:
        return self._step(lambda part: functools.partial(part.kernel, **options), args)

    def baseline(self, *args: Any) -> Any:
        return self._step(lambda part: part.baseline, args)

    def reference(self, *inputs: np.ndarray) -> Any:
        return self._step(lambda part: part.reference, inputs)

    def tolerance(self, implementation: str | None) -> tuple[float, float]:
        return self.rotate(self.kv_heads).tolerance(implementation)

    def sharded_axes(self) -> tuple[int | None, ...]:
        return *self.write.sharded_axes(), 1, 0

    def flops(self) -> int:
        return sum(part.flops() for part in self._parts())

    def bytes_moved(self) -> int:
        return sum(part.bytes_moved() for part in self._parts())

    def grown(self, factor: int) -> dict[str, Any]:
        return self.write.grown(factor)


class DecodeStep(KernelBenchmark):
    """Rope of queries and keys, the paged write and argmax, against their baselines together."""

    workload_type = DecodeStepWorkload
