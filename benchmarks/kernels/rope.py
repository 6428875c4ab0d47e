"""Rotary position embedding."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from kbench.harness import FloatDType, KernelBenchmark, Shape, Spec, newer_options
from kbench.harness.peers import COMPILED, JAX, Peers, Target, Yardsticks, compiled
from kbench.harness.workload import BASELINE, Count, normal, rounding

from ..harness import Workload, kl
from .rope_scaling import kept_part, rope_parameters, validate_scaling

DOUBLE, NEGATION = "NumPy's x * 2", "a donated negation"


class RopeWorkload(Workload):
    op = "rope"
    tile_choices: ClassVar = {
        "mosaic_gpu": {"heads": (1, 2, 4, 8)},
        "mosaic_tpu": {"elements": (2**16, 2**17, 2**18, 2**19)},
    }
    targets: ClassVar = {
        "bhsd_f32": (Target(JAX, 4), Target(DOUBLE, 1 / 1.3)),
        "bhds_f32": (Target(JAX, 4), Target(DOUBLE, 0.9)),
        "in_place_f32": (Target(NEGATION, 1 / 1.3),),
        "heads24_1900": (Target(COMPILED, 1.3),),
    }

    shape: Shape
    dtype: FloatDType
    interleaved: bool = True
    seq_axis: int = -2
    feature_axis: int = -1
    theta: float = 10000.0
    # If not 0, each sequence starts at a position of its own below this. Otherwise all start at 0.
    context: Count = 0
    rotary_dim: Count = 0  # 0 rotates all the features.
    in_place: bool = False
    # A transformers type of rope, which stretches `original_context` by `factor`.
    scaling: Literal["", "linear", "llama3", "yarn"] = ""
    factor: float = 1.0
    original_context: Count = 0

    @property
    def donated(self) -> int:  # type: ignore[override]
        return int(self.in_place)

    @property
    def pairs(self) -> int:
        return (self.rotary_dim or self.shape[self.feature_axis]) // 2

    def frequencies(self) -> np.ndarray:
        plain = self.theta ** -(np.arange(self.pairs) / self.pairs)
        kept = kept_part(self.scaling, plain, self.theta, self.original_context)
        return plain * (kept + (1 - kept) / self.factor)

    @property
    def gain(self) -> float:
        return 1 + math.log(self.factor) / 10 if self.scaling == "yarn" else 1.0

    def members(self) -> list[tuple[slice, ...]]:
        """Indices of the pairs' first members, of their second, and of the features that stay."""
        half, end = self.pairs, 2 * self.pairs
        cuts = (
            (np.s_[0:end:2], np.s_[1:end:2])
            if self.interleaved
            else (np.s_[:half], np.s_[half:end])
        )
        return [
            (np.s_[:],) * (self.feature_axis % len(self.shape)) + (cut,)
            for cut in (*cuts, np.s_[end:])
        ]

    def outputs(self, turned: Any) -> Any:
        """An in-place result is a tuple, so that `repeatable` can pass it to the next call."""
        return (turned,) if self.in_place else turned

    def validate(self) -> None:
        rank = len(self.shape)
        for key, axis in (("seq_axis", self.seq_axis), ("feature_axis", self.feature_axis)):
            if not -rank <= axis < rank:
                raise ValueError(f"{key} is {axis}, and shape has {rank} axes")
        if self.seq_axis % rank == self.feature_axis % rank:
            raise ValueError("seq_axis and feature_axis are the same axis")
        if self.shape[self.feature_axis] % 2:
            raise ValueError(f"the {self.shape[self.feature_axis]} features do not make pairs")
        if self.rotary_dim % 2 or self.rotary_dim > self.shape[self.feature_axis]:
            raise ValueError(
                f"rotary_dim is {self.rotary_dim}; it must be an even part of the features"
            )
        if self.context and 0 in (self.seq_axis % rank, self.feature_axis % rank):
            raise ValueError("context needs axis 0 to be the batch")
        if self.theta <= 0:
            raise ValueError(f"theta is {self.theta}; it must be positive")
        validate_scaling(self.scaling, self.factor, self.original_context, self.theta)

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
        scaling = rope_parameters(self.scaling, self.factor, self.original_context)
        turned = kl.rope(
            x,
            positions,
            theta=self.theta,
            interleaved=self.interleaved,
            seq_axis=self.seq_axis,
            feature_axis=self.feature_axis,
            rotary_dim=self.rotary_dim or None,
            **newer_options(kl.rope, in_place=self.in_place, scaling=scaling),
            **options,
        )
        return self.outputs(turned)

    def baseline(self, x: Any, positions: Any = None) -> Any:
        seq_axis, axis = self.seq_axis % x.ndim, self.feature_axis % x.ndim
        if positions is None:
            positions = jnp.arange(x.shape[seq_axis])[None]
        spread = [1] * x.ndim
        spread[0], spread[seq_axis] = positions.shape
        frequencies = self.frequencies().astype(np.float32)
        others = [i for i in range(x.ndim) if i != axis]
        angles = positions.reshape(spread).astype(jnp.float32) * np.expand_dims(frequencies, others)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        if self.gain != 1:
            cos, sin = self.gain * cos, self.gain * sin

        *members, still = self.members()
        a, b = (x[member].astype(jnp.float32) for member in members)
        pair = [a * cos - b * sin, b * cos + a * sin]
        joined = jnp.stack(pair, axis + 1) if self.interleaved else jnp.concatenate(pair, axis)
        turned = joined.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :]).astype(x.dtype)
        return self.outputs(
            jnp.concatenate([turned, x[still]], axis) if self.rotary_dim else turned
        )

    def reference(self, x: np.ndarray, positions: np.ndarray | None = None) -> np.ndarray:
        axes = (self.seq_axis, self.feature_axis)
        rows = np.moveaxis(x, axes, (-2, -1)).astype(np.float64, order="C")
        length, still = rows.shape[-2], rows[..., 2 * self.pairs :]
        rows = np.ascontiguousarray(rows[..., : 2 * self.pairs])
        if positions is None:
            positions = np.arange(length)
        else:
            positions = positions.reshape(-1, *[1] * (x.ndim - 3), length)
        turn = self.gain * np.exp(1j * positions[..., None] * self.frequencies())
        if self.interleaved:
            rotated = (rows.view(np.complex128) * turn).view(np.float64)
        else:
            real, imaginary = np.split(rows, 2, axis=-1)
            pairs = (real + 1j * imaginary) * turn
            rotated = np.concatenate([pairs.real, pairs.imag], axis=-1)
        return np.moveaxis(np.concatenate([rotated, still], axis=-1), (-2, -1), axes)

    def tolerance(self, implementation: str | None) -> tuple[float, float]:
        # kernellib promises 2e-4. The baseline's float32 angles lose more with each position.
        last = self.context + self.shape[self.seq_axis]
        drift = 8 * last * rounding("float32") if implementation == BASELINE else 0.0
        return 2e-4 + drift, rounding(self.dtype)

    def flops(self) -> int:
        return 3 * math.prod(self.shape)

    def numpy_peers(self, x: np.ndarray, *positions: np.ndarray) -> Peers:
        turn, own = _turns(self, *positions), x.copy()
        cos, sin, (first, second, still) = turn.real.copy(), turn.imag.copy(), self.members()

        def as_complex() -> np.ndarray:
            pairs = own.astype(np.float32, copy=False).view(np.complex64)
            turned = np.multiply(pairs, turn, out=pairs if self.in_place else None)
            return turned.view(np.float32).astype(x.dtype, copy=False)

        def by_members() -> np.ndarray:
            wide, out = x.astype(np.float32, copy=False), np.empty(x.shape, np.float32)
            scratch = wide[second] * sin
            np.subtract(np.multiply(wide[first], cos, out=out[first]), scratch, out=out[first])
            np.multiply(wide[first], sin, out=scratch)
            np.add(np.multiply(wide[second], cos, out=out[second]), scratch, out=out[second])
            out[still] = wide[still]
            return out.astype(x.dtype, copy=False)

        yield "NumPy", as_complex if _pairs_are_complex_numbers(self) else by_members

    def torch_peers(self, x: Any, *positions: Any) -> Peers:
        import torch

        turn = torch.from_numpy(_turns(self, *(own.cpu().numpy() for own in positions))).to(
            x.device
        )
        cos, sin = turn.real.contiguous(), turn.imag.contiguous()
        first, second, still = self.members()

        def as_complex() -> Any:
            pairs = x.float().view(torch.complex64)
            turned = pairs.mul_(turn) if self.in_place else pairs * turn
            return turned.view(torch.float32).to(x.dtype)

        def by_members() -> Any:
            wide = x.float()
            out = torch.empty_like(wide)
            torch.mul(wide[first], cos, out=out[first]).addcmul_(wide[second], sin, value=-1)
            torch.mul(wide[second], cos, out=out[second]).addcmul_(wide[first], sin)
            if self.rotary_dim:
                out[still] = wide[still]
            return out.to(x.dtype)

        def fused(x: Any, cos: Any, sin: Any) -> Any:
            a, b, axis = x[first].float(), x[second].float(), self.feature_axis % x.ndim
            pair = [(a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype)]
            parts = (
                [torch.stack(pair, axis + 1).flatten(axis, axis + 1)] if self.interleaved else pair
            )
            return torch.cat([*parts, x[still]] if self.rotary_dim else parts, axis)

        # Before the in-place form, which changes x.
        yield from compiled(fused, x.clone(), cos, sin)
        yield "PyTorch", as_complex if _pairs_are_complex_numbers(self) else by_members

    def yardsticks(self, contenders: Any) -> Yardsticks:
        x, negate = contenders.host[0], jax.jit(lambda x: (-x,), donate_argnums=0)
        return {
            DOUBLE: lambda: contenders.timed(lambda: x * 2),
            NEGATION: lambda: contenders.timed(self.repeatable(negate, [jnp.array(x)])),
        }

    def grown(self, factor: int) -> dict[str, Any]:
        return {"shape": (factor * self.shape[0], *self.shape[1:])}

    @classmethod
    def swept(cls, size: Callable[[int], int], pick: Callable[..., Any]) -> dict[str, Any] | None:
        shape, axes = (
            [size(256), size(64), size(64), size(64)],
            pick((2, 3), (1, 3), (3, 2), (1, 2)),
        )
        shape[axes[0]], shape[axes[1]] = size(8192), 2 * size(128)
        keys = {"shape": tuple(shape), "seq_axis": axes[0], "feature_axis": axes[1]}
        return keys | {"dtype": pick("float32", "bfloat16"), "interleaved": pick(True, False)}


def _turns(workload: RopeWorkload, positions: np.ndarray | None = None) -> np.ndarray:
    """complex64 rotations that broadcast against the first members of the pairs."""
    rank = len(workload.shape)
    seq_axis, axis = workload.seq_axis % rank, workload.feature_axis % rank
    if positions is None:
        positions = np.arange(workload.shape[seq_axis])[None]
    spread = [1] * rank
    spread[0], spread[seq_axis] = positions.shape
    frequencies = np.expand_dims(workload.frequencies(), [*{*range(rank)} - {axis}])
    turns = workload.gain * np.exp(1j * positions.reshape(spread) * frequencies)
    return turns.astype(np.complex64)


def _pairs_are_complex_numbers(workload: RopeWorkload) -> bool:
    is_last = (workload.feature_axis + 1) % len(workload.shape) == 0
    return workload.interleaved and is_last and not workload.rotary_dim


class RopeGradientWorkload(RopeWorkload):
    """Its first argument is the cotangent."""

    op = "rope_gradient"
    targets: ClassVar = {}

    def frequencies(self) -> np.ndarray:
        return -super().frequencies()

    def kernel(self, x: Any, positions: Any = None, **options: Any) -> Any:
        forward = super().kernel
        _, pull_back = jax.vjp(lambda y: forward(y, positions, **options), x)
        return self.outputs(*pull_back(self.outputs(x)))

    @classmethod
    def swept(cls, size: Callable[[int], int], pick: Callable[..., Any]) -> None:
        return None


class Rope(KernelBenchmark):
    """Rotary position embeddings: kl.rope, against slicing the pairs apart and rotating them."""

    workload_type = RopeWorkload


class RopeGradient(KernelBenchmark):
    """The backward pass of rotary embeddings, against rope's baseline with the angles negated."""

    workload_type = RopeGradientWorkload
