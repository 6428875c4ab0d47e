"""Matrix products over ragged segments: of the contracted axis, and of the rows."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kbench.harness import FloatDType, KernelBenchmark, Size, Spec, Workload, kl
from kbench.harness.workload import BASELINE, Count, normal, require_within_limits, rounding

# On a CPU, ragged_dot_general multiplies all of k for every segment. Past this, that takes seconds.
LARGE_RAGGED_FLOPS = 2 * 10**10


class RaggedWorkload(Workload):
    sizes: tuple[Count, ...]
    n: Size
    dtype: FloatDType
    unit: Size = 1  # Multiplies every size.

    @property
    def lengths(self) -> list[int]:
        return [size * self.unit for size in self.sizes]

    @property
    def spans(self) -> list[slice]:
        bounds = itertools.accumulate(self.lengths, initial=0)
        return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]

    def validate(self) -> None:
        if not sum(self.sizes):
            raise ValueError("sizes are all 0")

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        lhs, rhs, _ = self.arguments()
        return normal(rng, lhs), normal(rng, rhs), np.array(self.lengths, np.int32)

    def sum_tolerance(self, terms: int) -> tuple[float, float]:
        # Each of n additions rounds a sum of about sqrt(n), and the errors add as a random walk.
        error = 8 * rounding("float32") * terms
        # An accelerator's default precision rounds float32 operands to as little as bfloat16.
        if self.dtype == "float32" and jax.default_backend() != "cpu":
            error += 4 * rounding("bfloat16") * math.sqrt(terms)
        return error, rounding(self.dtype)


class SegmentedWorkload(RaggedWorkload):
    op = "segmented_matmul"
    baselines = (BASELINE, "ragged_dot")

    m: Size

    def validate(self) -> None:
        super().validate()
        require_within_limits("the result", (len(self.sizes), self.m, self.n))

    def arguments(self) -> tuple[Spec, ...]:
        k = sum(self.lengths)
        sizes = Spec((len(self.sizes),), "int32")
        return Spec((self.m, k), self.dtype), Spec((k, self.n), self.dtype), sizes

    def kernel(self, lhs: Any, rhs: Any, sizes: Any, **options: Any) -> Any:
        return kl.segmented_matmul(lhs, rhs, sizes, **options)

    def baseline(self, lhs: Any, rhs: Any, sizes: Any) -> Any:
        """Knows the sizes when it is compiled, which the kernel does not."""
        return jnp.stack([lhs[:, span] @ rhs[span] for span in self.spans])

    def ragged_dot(self, lhs: Any, rhs: Any, sizes: Any) -> Any:
        numbers = lax.RaggedDotDimensionNumbers((((1,), (0,)), ((), ())), (1,), ())
        return lax.ragged_dot_general(lhs, rhs, sizes, numbers)

    def reference(self, lhs: np.ndarray, rhs: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        segment_of = np.repeat(np.arange(len(sizes)), sizes)
        members = (segment_of == segment for segment in range(len(sizes)))
        return np.stack([lhs[:, k].astype(np.float64) @ rhs[k].astype(np.float64) for k in members])

    def tolerance(self, implementation: str | None) -> tuple[float, float]:
        return self.sum_tolerance(max(self.lengths))

    def is_large(self, implementation: str | None) -> bool:
        dense_flops = len(self.sizes) * self.flops()
        return self.large or (implementation == "ragged_dot" and dense_flops > LARGE_RAGGED_FLOPS)

    def sharded_axes(self) -> tuple[int | None, ...]:
        return 0, None, None

    def flops(self) -> int:
        return 2 * self.m * self.n * sum(self.lengths)


class GroupedWorkload(RaggedWorkload):
    op = "grouped_matmul"

    k: Size

    def validate(self) -> None:
        super().validate()
        require_within_limits("the result", (sum(self.lengths), self.n))

    def arguments(self) -> tuple[Spec, ...]:
        groups = len(self.sizes)
        lhs = Spec((sum(self.lengths), self.k), self.dtype)
        return lhs, Spec((groups, self.k, self.n), self.dtype), Spec((groups,), "int32")

    def kernel(self, lhs: Any, rhs: Any, sizes: Any, **options: Any) -> Any:
        return kl.grouped_matmul(lhs, rhs, sizes, **options)

    def baseline(self, lhs: Any, rhs: Any, sizes: Any) -> Any:
        numbers = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))
        return lax.ragged_dot_general(lhs, rhs, sizes, numbers)

    def reference(self, lhs: np.ndarray, rhs: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        groups = np.split(lhs.astype(np.float64), np.cumsum(sizes)[:-1])
        pairs = zip(groups, rhs.astype(np.float64), strict=True)
        return np.concatenate([rows @ weights for rows, weights in pairs])

    def tolerance(self, implementation: str | None) -> tuple[float, float]:
        return self.sum_tolerance(self.k)

    def sharded_axes(self) -> tuple[int | None, ...]:
        return 0, None, None

    def flops(self) -> int:
        return 2 * sum(self.lengths) * self.k * self.n

    def bytes_moved(self) -> int:
        """An empty group's matrix need not be read."""
        rows, used = sum(self.lengths), np.count_nonzero(self.sizes)
        elements = rows * (self.k + self.n) + int(used) * self.k * self.n
        return elements * jnp.dtype(self.dtype).itemsize


class SegmentedMatmul(KernelBenchmark):
    """kl.segmented_matmul, against a stack of statically sliced products and ragged_dot_general."""

    workload_type = SegmentedWorkload


class GroupedMatmul(KernelBenchmark):
    """kl.grouped_matmul, against lax.ragged_dot_general."""

    workload_type = GroupedWorkload
