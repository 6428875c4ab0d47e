"""Rotary position embedding."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from kbench.harness import FloatDType, KernelBenchmark, Shape, Spec, Workload, kl
from kbench.harness.workload import BASELINE, Count, normal, rounding


class RopeWorkload(Workload):
    op = "rope"

    shape: Shape
    dtype: FloatDType
    interleaved: bool = True
    seq_axis: int = -2
    feature_axis: int = -1
    theta: float = 10000.0
    # If not 0, each sequence starts at a position of its own below this. Otherwise all start at 0.
    context: Count = 0

    def validate(self) -> None:
        rank = len(self.shape)
        for key, axis in (("seq_axis", self.seq_axis), ("feature_axis", self.feature_axis)):
            if not -rank <= axis < rank:
                raise ValueError(f"{key} is {axis}, and shape has {rank} axes")
        if self.seq_axis % rank == self.feature_axis % rank:
            raise ValueError("seq_axis and feature_axis are the same axis")
        if self.shape[self.feature_axis] % 2:
            raise ValueError(f"the {self.shape[self.feature_axis]} features do not make pairs")
        if self.context and 0 in (self.seq_axis % rank, self.feature_axis % rank):
            raise ValueError("context needs axis 0 to be the batch")
        if self.theta <= 0:
            raise ValueError(f"theta is {self.theta}; it must be positive")

    def arguments(self) -> tuple[Spec, ...]:
        x = Spec(self.shape, self.dtype)
        positions = Spec((self.shape[0], self.shape[self.seq_axis]), "int32")
        return (x, positions) if self.context else (x,)

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        x = normal(rng, self.arguments()[0])
        if not self.context:
            return (x,)
        starts = rng.integers(self.context, size=(self.shape[0], 1))
        return x, (starts + np.arange(self.shape[self.seq_axis])).astype(np.int32)

    def kernel(self, x: Any, positions: Any = None, **options: Any) -> Any:
        return kl.rope(
            x,
            positions,
            theta=self.theta,
            interleaved=self.interleaved,
            seq_axis=self.seq_axis,
            feature_axis=self.feature_axis,
            **options,
        )

    def baseline(self, x: Any, positions: Any = None) -> Any:
        seq_axis, axis = self.seq_axis % x.ndim, self.feature_axis % x.ndim
        half = x.shape[axis] // 2
        if positions is None:
            positions = jnp.arange(x.shape[seq_axis])[None]
        spread = [1] * x.ndim
        spread[0], spread[seq_axis] = positions.shape
        frequencies = (self.theta ** -(np.arange(half) / half)).astype(np.float32)
        others = [i for i in range(x.ndim) if i != axis]
        angles = positions.reshape(spread).astype(jnp.float32) * np.expand_dims(frequencies, others)
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        cuts = (np.s_[0::2], np.s_[1::2]) if self.interleaved else (np.s_[:half], np.s_[half:])
        a, b = (x[(np.s_[:],) * axis + (cut,)].astype(jnp.float32) for cut in cuts)
        pair = [a * cos - b * sin, b * cos + a * sin]
        joined = jnp.stack(pair, axis + 1) if self.interleaved else jnp.concatenate(pair, axis)
        return joined.reshape(x.shape).astype(x.dtype)

    def reference(self, x: np.ndarray, positions: np.ndarray | None = None) -> np.ndarray:
        axes = (self.seq_axis, self.feature_axis)
        rows = np.moveaxis(x, axes, (-2, -1)).astype(np.float64, order="C")
        length, features = rows.shape[-2:]
        if positions is None:
            positions = np.arange(length)
        else:
            positions = positions.reshape(-1, *[1] * (x.ndim - 3), length)
        turn = np.exp(
            1j
            * positions[..., None]
            * self.theta ** -np.arange(0, 1, 2 / features)[: features // 2]
        )
        if self.interleaved:
            rotated = (rows.view(np.complex128) * turn).view(np.float64)
        else:
            real, imaginary = np.split(rows, 2, axis=-1)
            pairs = (real + 1j * imaginary) * turn
            rotated = np.concatenate([pairs.real, pairs.imag], axis=-1)
        return np.moveaxis(rotated, (-2, -1), axes)

    def tolerance(self, implementation: str | None) -> tuple[float, float]:
        # kernellib promises 2e-4. The baseline's float32 angles lose more with each position.
        last = self.context + self.shape[self.seq_axis]
        drift = 8 * last * rounding("float32") if implementation == BASELINE else 0.0
        return 2e-4 + drift, rounding(self.dtype)

    def flops(self) -> int:
        return 3 * math.prod(self.shape)


class Rope(KernelBenchmark):
    """kl.rope, against slicing the pairs apart, multiplying by cos and sin, and stacking."""

    workload_type = RopeWorkload
