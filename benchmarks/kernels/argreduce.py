"""The index of the largest or the smallest value along an axis."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from kbench.harness import DType, KernelBenchmark, Shape, Spec, Workload, kl


class ArgreduceWorkload(Workload):
    shape: Shape
    dtype: DType
    axis: int = -1

    def validate(self) -> None:
        if not -len(self.shape) <= self.axis < len(self.shape):
            raise ValueError(f"axis is {self.axis}, and shape has {len(self.shape)} axes")

    def arguments(self) -> tuple[Spec, ...]:
        return (Spec(self.shape, self.dtype),)

    def kernel(self, x: Any, **options: Any) -> Any:
        return getattr(kl, self.op)(x, self.axis, **options)

    def baseline(self, x: Any) -> Any:
        return getattr(jnp, self.op)(x, self.axis)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return getattr(np, self.op)(x.astype(np.float64), self.axis)

    def flops(self) -> int:
        return math.prod(self.shape)


class ArgmaxWorkload(ArgreduceWorkload):
    op = "argmax"


class ArgminWorkload(ArgreduceWorkload):
    op = "argmin"


class Argmax(KernelBenchmark):
    """kl.argmax, against jnp.argmax."""

    workload_type = ArgmaxWorkload


class Argmin(KernelBenchmark):
    """kl.argmin, against jnp.argmin."""

    workload_type = ArgminWorkload
