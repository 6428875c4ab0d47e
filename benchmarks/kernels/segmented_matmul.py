"""Matrix products over ragged segments: of the contracted axis, and of the rows."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from kbench.harness import (
    Benchmark,
    KernelBenchmark,
    Sampler,
    Size,
    Skip,
    Spec,
    checked_call,
    manifest,
    require_large,
    to_completion,
)
from kbench.harness.peers import JAX, Peers, Target, Yardsticks
from kbench.harness.workload import BASELINE, require_within_limits

from ..harness import kl
from ..harness.workload import OURS
from .grouped_gradient import GroupedGradientWorkload
from .grouped_matmul import BFLOAT16, GroupedWorkload
from .ragged import RaggedWorkload, sgemm, wide

# On a CPU, ragged_dot_general multiplies all of k for every segment. Past this, that takes seconds.
LARGE_RAGGED_FLOPS = 2 * 10**10


class SegmentedWorkload(RaggedWorkload):
    op = "segmented_matmul"
    baselines = (BASELINE, "ragged_dot")
    targets: ClassVar = {
        "256_f32": (Target("NumPy", 1.1),),
        "1024_f32": (
            Target(f"{JAX}, ragged_dot", 20),
            Target(JAX, 1.5),
            Target("NumPy", 1),
            Target(OURS, 1, BFLOAT16),
        ),
        "skewed_bf16": (Target("PyTorch", 1.2),),
    }

    m: Size

    def validate(self) -> None:
        super().validate()
        require_within_limits("the result", (self.groups, self.m, self.n))

    def arguments(self) -> tuple[Spec, ...]:
        k = self.total
        sizes = Spec((self.groups,), "int32")
        return Spec((self.m, k), self.dtype), Spec((k, self.n), self.dtype), sizes

    def kernel(self, lhs: Any, rhs: Any, sizes: Any, **options: Any) -> Any:
        return kl.segmented_matmul(lhs, rhs, sizes, **options)

    def baseline(self, lhs: Any, rhs: Any, sizes: Any) -> Any:
        """Uses the sizes as compile-time constants. The kernel gets them only at run time."""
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
        dense_flops = self.groups * self.flops()
        return self.large or (implementation == "ragged_dot" and dense_flops > LARGE_RAGGED_FLOPS)

    def sharded_axes(self) -> tuple[int | None, ...]:
        return 0, None, None

    def flops(self) -> int:
        return 2 * self.m * self.n * self.total

    def numpy_peers(self, lhs: np.ndarray, rhs: np.ndarray, sizes: np.ndarray) -> Peers:
        spans = self.spans

        def loop(multiply: Callable[..., Any]) -> np.ndarray:
            left, right = wide(lhs), wide(rhs)
            out = np.empty((len(spans), self.m, self.n), np.float32)
            for span, product in zip(spans, out, strict=True):
                multiply(left[:, span], right[span], product)
            return out.astype(lhs.dtype, copy=False)

        yield "NumPy", lambda: loop(np.matmul)
        yield "SciPy", lambda: loop(sgemm)

    def torch_peers(self, lhs: Any, rhs: Any, sizes: Any) -> Peers:
        import torch

        lengths = self.lengths

        def product(lhs: Any, rhs: Any) -> Any:
            out = lhs.new_empty(len(lengths), self.m, self.n)
            for left, right, to in zip(lhs.split(lengths, 1), rhs.split(lengths), out, strict=True):
                torch.mm(left, right, out=to)
            return out

        yield "PyTorch", lambda: product(lhs, rhs)
        if self.dtype != "float32" and lhs.is_cpu:  # It may lack 16-bit matrix instructions.
            yield "PyTorch, widened", lambda: product(lhs.float(), rhs.float()).to(lhs.dtype)

    def yardsticks(self, contenders: Any) -> Yardsticks:
        return {BFLOAT16: lambda: contenders.variant(dtype="bfloat16").jitted(None)}

    @classmethod
    def swept(cls, size: Callable[[int], int], pick: Callable[..., Any]) -> dict[str, Any]:
        most, dtype = size(4096), pick("float32", "bfloat16")
        sizes = tuple(size(most) for _ in range(size(32)))
        return {"m": size(1024), "n": size(1024), "sizes": sizes, "dtype": dtype}


class SegmentedMatmul(KernelBenchmark):
    """kl.segmented_matmul, against a stack of statically sliced products and ragged_dot_general."""

    workload_type = SegmentedWorkload


class GroupedMatmul(KernelBenchmark):
    """Mixture of experts: kl.grouped_matmul, against lax.ragged_dot_general.

    When the rows are routed, the baseline is one product for each expert.
    """

    workload_type = GroupedWorkload


class PreparedProduct(Benchmark):
    """kl.grouped_matmul of quantised weights that kl.prepare_grouped_matmul has laid out."""

    title = "prepared grouped matmul"
    workloads: ClassVar = {
        entry.parameter: entry
        for entry in manifest.entries(GroupedWorkload)
        if entry.quantised and entry.use == "kernel"
    }
    params = (list(workloads),)
    param_names = ("workload",)

    def setup(self, workload: str) -> None:
        entry = self.workloads[workload]
        if entry.large:
            require_large()
        if not hasattr(kl, "prepare_grouped_matmul"):
            raise Skip("this commit has no prepare_grouped_matmul")
        self.call = checked_call(entry, None, entry.prepared())

    def time_to_completion(self, workload: str) -> Sampler:
        return to_completion(self.call)


class GroupedGradient(KernelBenchmark):
    """Both gradients of the experts' products, against two statically sliced products each."""

    workload_type = GroupedGradientWorkload
