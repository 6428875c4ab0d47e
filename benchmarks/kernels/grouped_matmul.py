"""The workloads of the grouped product. segmented_matmul.py times them."""

import functools
import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kbench.harness import Size, Spec, newer_options
from kbench.harness.peers import DENSE, READ, Peers, Target, Yardsticks
from kbench.harness.workload import BASELINE, nbytes, require_within_limits

from ..harness import ggml, kl
from ..harness.workload import OURS, PREPARED
from .ragged import RaggedWorkload, sgemm, spans_of, wide

# Timed calls of one token step through this many routings, or its experts would stay in the cache.
ROUTINGS = 16
# The baseline of a routed workload has a product for each expert in use, and compiles slowly.
MOST_QUICK_PRODUCTS = 16
# Seven standard deviations of one term's error, where a normal lhs is rounded to int8.
ROUNDING_NOISE = 0.055

BFLOAT16, LLAMA_CPP = f"{OURS}, bfloat16", "llama.cpp"
# By tokens. `_exact` leaves lhs unrounded, as the default does.
OVER_LLAMA_CPP: dict[str, dict[int, float]] = {
    "": {1: 1.54, 32: 2.32, 400: 3.28},
    "_int8": {1: 1.2, 32: 2, 400: 3},
    "_int4": {1: 1.4, 32: 2.57, 400: 4.19},
    "_int8_exact": {1: 1, 32: 1.2, 400: 1.66},
    "_int4_exact": {1: 0.8, 32: 1.2, 400: 2.2},
}
Quantised = Literal[
    "", "int8", "uint8", "int4", "uint4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"
]
# What divides the scales, so that the weights are of about unit size.
DIVISORS = {"int8": 1024, "uint8": 1024, "int4": 256, "uint4": 256, "float4_e2m1fn": 128}
MIDDLES = {"uint8": 128, "uint4": 8}
WIDER = {"int4": "int8", "uint4": "uint8", "float4_e2m1fn": "int8"}
FEW_ROWS = 8  # Of a group.
BY_TOKENS = {
    1: (Target("PyTorch", 1.5), Target(READ, 0.7)),
    32: (Target("PyTorch", 1.3),),
    512: (Target("PyTorch", 1.1),),
}


class GroupedWorkload(RaggedWorkload):
    op = "grouped_matmul"
    headline = "mixtral_4096"
    # The largest come first, in case time runs out. tokamax's fastest configurations for an H100
    # have tiles of 128 x 256 x 64 on two warpgroups, with three or four stages.
    tile_choices: ClassVar = {
        **RaggedWorkload.tile_choices,
        "mosaic_gpu": [
            {"m": (128,), "n": (256,), "warpgroups": (2,), "stages": (4, 3), "band": (8, 1)},
            {"m": (128, 64), "n": (128, 64), "k": (64, 128), "stages": (3,), "band": (8,)},
            {"m": (128, 64), "n": (128, 64), "stages": (4, 2)},
        ],
    }
    further_swept = 100
    targets: ClassVar = {
        **{
            f"{model}_{tokens}{layout}": own
            for model in ("qwen3", "mixtral_quarter")
            for tokens, own in BY_TOKENS.items()
            for layout in ("", "_nk")
        },
        "mixtral_512": (Target(DENSE, 0.8),),
        **dict.fromkeys(("qwen3_1_int8", "qwen3_1_nk_int8"), (Target(BFLOAT16, 1.6),)),
        **{
            f"olmoe_{tokens}{weights}": (
                Target(LLAMA_CPP, least),
                Target(LLAMA_CPP, least, PREPARED),
            )
            for weights, own in OVER_LLAMA_CPP.items()
            for tokens, least in own.items()
        },
    }

    k: Size
    transpose_rhs: bool = False
    # The weights' dtype, where they are quantised, and their scales along k.
    quantised: Quantised = ""
    k_blocks: Size = 1
    scales_dtype: Literal["float32", "bfloat16", "float16", "float8_e8m0fnu"] = "float32"
    offsets: bool = False  # They have the scales' dtype.
    quantize_lhs: bool = False

    def validate(self) -> None:
        super().validate()
        require_within_limits("the result", (self.total, self.n))
        if self.k % self.k_blocks or (self.k_blocks > 1 and not self.quantised):
            raise ValueError(f"k_blocks is {self.k_blocks}; it needs quantised, and must divide k")
        if self.quantize_lhs and self.quantised not in DIVISORS:
            raise ValueError(f"quantize_lhs needs quantised to be one of {', '.join(DIVISORS)}")
        if self.offsets and (not self.quantised or self.scales_dtype == "float8_e8m0fnu"):
            raise ValueError("offsets need quantised, and a scales_dtype that has a sign")

    @property
    def factors(self) -> int:
        """How many of scales and offsets there are."""
        return bool(self.quantised) + self.offsets

    def arguments(self) -> tuple[Spec, ...]:
        matrix = (self.n, self.k) if self.transpose_rhs else (self.k, self.n)
        lhs, sizes = Spec((self.total, self.k), self.dtype), Spec((self.groups,), "int32")
        rhs = Spec((self.groups, *matrix), self.quantised or self.dtype)
        scales = Spec((self.groups, self.k_blocks, self.n), self.scales_dtype)
        return lhs, rhs, sizes, *[scales] * self.factors

    def argument_names(self) -> tuple[str, ...]:
        return "lhs", "rhs", "group_sizes", "rhs_scales", "rhs_offsets"

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        if not self.quantised:
            return super().draw(rng)
        # These scales are exact in bfloat16, in which a peer may store them.
        scales = rng.integers(32, 96, self.arguments()[3].shape).astype(np.float32)
        scales /= DIVISORS.get(self.quantised, 64)
        lhs, rhs, sizes = super().draw(rng)
        if self.quantised == "uint8":  # Its negative values have wrapped.
            rhs ^= 128
        drawn = lhs, rhs, sizes, scales.astype(self.scales_dtype)
        if not self.offsets:
            return drawn
        zero_points = MIDDLES.get(self.quantised, 0) + rng.integers(-1, 2, scales.shape)
        return *drawn, (-zero_points * scales).astype(self.scales_dtype)

    def routings(self) -> list[list[int]]:
        return [self.lengths_at(step) for step in range(ROUTINGS if self.tokens == 1 else 1)]

    def variations(self, args: Sequence[Any]) -> list[Sequence[Any]]:
        if self.tokens != 1:
            return [args]
        placed = args[2].sharding if args[2].committed else None
        every = jax.device_put(list(np.array(self.routings(), np.int32)), placed)
        return [(*args[:2], sizes, *args[3:]) for sizes in every]

    def matrix(self, rhs: Any, group: Any, *factors: Any) -> Any:
        """One group's `[k, n]` weights, from arrays of NumPy or JAX."""
        weights = rhs[group].T if self.transpose_rhs else rhs[group]
        if not factors:
            return weights
        blocks = weights.astype(np.float32).reshape(self.k_blocks, -1, self.n)
        scales, *offsets = (x[group][:, None].astype(np.float32) for x in factors)
        return sum(offsets, blocks * scales).reshape(self.k, self.n)

    def _about_weights(self, factors: Sequence[Any]) -> dict[str, Any]:
        size = self.k // self.k_blocks
        is_implied = self.k_blocks == 1 or size.bit_count() == 1
        about = {
            "transpose_rhs": self.transpose_rhs,
            "rhs_block_size": None if is_implied else size,
        }
        return about | dict(zip(("rhs_scales", "rhs_offsets"), factors, strict=False))

    def kernel(self, *args: Any, **options: Any) -> Any:
        lhs, rhs, sizes, *factors = args
        newer = self._about_weights(factors) | {"quantize_lhs": self.quantize_lhs}
        if self.quantised in ("uint8", "uint4", "float4_e2m1fn"):  # They came with the offsets.
            newer_options(kl.grouped_matmul, rhs_offsets=True)
        options |= newer_options(kl.grouped_matmul, **newer)
        return kl.grouped_matmul(lhs, rhs, sizes, **options)

    def prepared(self, *specs: Any) -> Callable[..., Any] | None:
        """Returns a call that lays out the weights that it is first given, and then keeps them."""
        product = jax.jit(functools.partial(kl.grouped_matmul, quantize_lhs=self.quantize_lhs))
        kept: list[Any] = []

        def call(lhs: Any, rhs: Any, sizes: Any, *factors: Any) -> Any:
            if not kept:
                kept.append(kl.prepare_grouped_matmul(rhs, **self._about_weights(factors)))
            return product(lhs, kept[0], sizes)

        return call

    def baseline(self, lhs: Any, rhs: Any, sizes: Any, *scales: Any) -> Any:
        if self.sizes and not self.quantised:
            axes = ((1,), (2 if self.transpose_rhs else 1,)), ((), ())
            numbers = lax.RaggedDotDimensionNumbers(axes, (0,), (0,))
            return lax.ragged_dot_general(lhs, rhs, sizes, numbers)
        # ragged_dot_general takes seconds on a CPU at real sizes, so slice by the static sizes.
        groups, spans = zip(*_used(self.lengths), strict=True)
        chosen = jnp.nonzero(sizes, size=len(groups))[0] if self.tokens == 1 else groups
        matrices = (self.matrix(rhs, group, *scales) for group in chosen)
        precision = "highest" if self.quantised else None
        products = (
            jnp.dot(lhs[span].astype(weights.dtype), weights, precision=precision)
            for span, weights in zip(spans, matrices, strict=True)
        )
        return jnp.concatenate(list(products)).astype(lhs.dtype)

    def reference(self, *inputs: np.ndarray) -> Any:
        lhs, rhs, sizes, *scales = inputs
        groups = enumerate(np.split(lhs.astype(np.float64), np.cumsum(sizes)[:-1]))
        matrices = ((rows, self.matrix(rhs, g, *scales)) for g, rows in groups if len(rows))
        return np.concatenate([rows @ weights.astype(np.float64) for rows, weights in matrices])

    def tolerance(self, implementation: str | None) -> tuple[float, float]:
        absolute, relative = self.sum_tolerance(self.k)
        is_ours = implementation in (None, *self.platforms())
        if self.quantize_lhs if is_ours else self.quantised and implementation == LLAMA_CPP:
            absolute += ROUNDING_NOISE * math.sqrt(self.k)
        return absolute, relative

    def is_large(self, implementation: str | None) -> bool:
        products = min(self.experts, self.tokens * self.experts_per_token)
        return self.large or (implementation == BASELINE and products > MOST_QUICK_PRODUCTS)

    def sharded_axes(self) -> tuple[int | None, ...]:
        return 0, *[None] * (len(self.arguments()) - 1)

    def flops(self) -> int:
        return 2 * self.total * self.k * self.n

    def bytes_moved(self) -> int:
        """An empty group's matrix need not be read."""
        _, rhs, _, *scales = self.arguments()[: 3 + self.factors]
        rows = nbytes(Spec((self.total, self.k + self.n), self.dtype))
        return rows + sum(map(nbytes, (rhs, *scales))) // self.groups * len(_used(self.lengths))

    def jax_peers(self, *args: Any) -> Peers:
        """tokamax picks its own kernel for the device, and is given the layout that it takes."""
        if len(args) != 3 or importlib.util.find_spec("tokamax") is None:
            return
        product = jax.jit(importlib.import_module("tokamax").ragged_dot)
        weights = args[1].mT if self.transpose_rhs else args[1]
        yield "tokamax", self.repeatable(product, [args[0], weights, args[2]])

    def numpy_peers(self, *inputs: np.ndarray) -> Peers:
        lhs, rhs, _, *scales = inputs

        def loop(multiply: Callable[..., Any]) -> Callable[[], np.ndarray]:
            steps = _steps(self)

            def call() -> np.ndarray:
                left, out = wide(lhs), np.empty((len(lhs), self.n), np.float32)
                for group, span in next(steps):
                    multiply(left[span], wide(self.matrix(rhs, group, *scales)), out[span])
                return out.astype(lhs.dtype, copy=False)

            return call

        yield "NumPy", loop(np.matmul)
        yield "SciPy", loop(sgemm)
        # It always rounds lhs for quantised weights, and has blocks of one length.
        is_its_format = (self.quantised, self.scales_dtype, self.offsets) in ggml.FORMATS
        is_its_format &= self.k == self.k_blocks * ggml.BLOCK
        if ggml.is_installed() and (is_its_format or not self.quantised):
            weights = rhs if self.transpose_rhs else rhs.swapaxes(1, 2)
            yield LLAMA_CPP, ggml.Experts(lhs, weights, self.routings(), *scales)

    def torch_peers(self, *inputs: Any) -> Peers:
        """PyTorch is timed with both weight layouts, whichever one kernellib is given."""
        import torch

        lhs, rhs, sizes, *scales = inputs
        kn = (rhs.mT if self.transpose_rhs else rhs).contiguous()
        nk = kn.mT.contiguous()
        matrices, transposes = kn.unbind(), nk.mT.unbind()

        def loop(multiply: Callable[..., Any], dtype: Any = lhs.dtype) -> Callable[[], Any]:
            steps = _steps(self)

            def call() -> Any:
                left = lhs.to(dtype)
                out = left.new_empty(len(lhs), self.n)
                for group, span in next(steps):
                    multiply(left[span], group, out[span])
                return out.to(lhs.dtype)

            return call

        def widened(rows: Any, group: int, out: Any) -> None:
            weights = matrices[group].float()
            blocks = weights.view(self.k_blocks, -1, self.n) if scales else weights
            for apply, factor in zip((blocks.mul_, blocks.add_), scales, strict=False):
                apply(factor[group, :, None])
            torch.mm(rows, weights, out=out)

        if self.quantised:
            yield "PyTorch", loop(widened, torch.float32)
            if (self.quantised, self.k_blocks) == ("int8", 1) and not self.offsets and lhs.is_cpu:
                packed, narrow = torch._weight_int8pack_mm, scales[0][:, 0].to(lhs.dtype)
                yield (
                    "PyTorch, int8",
                    loop(lambda x, g, out: out.copy_(packed(x, nk[g], narrow[g]))),
                )
            return
        yield "PyTorch", loop(lambda x, group, out: torch.mm(x, matrices[group], out=out))
        yield "PyTorch, [n, k]", loop(lambda x, group, out: torch.mm(x, transposes[group], out=out))
        if self.dtype != "float32" and lhs.is_cpu:  # It may lack 16-bit matrix instructions.
            yield "PyTorch, widened", loop(widened, torch.float32)
        fused = getattr(torch.nn.functional, "grouped_mm", None)
        if fused and lhs.is_cuda and self.dtype == "bfloat16":
            ends = itertools.cycle(sizes.new_tensor(np.cumsum(x)) for x in self.routings())
            yield "PyTorch, grouped_mm", lambda: fused(lhs, kn, offs=next(ends))

    def yardsticks(self, contenders: Any) -> Yardsticks:
        return {BFLOAT16: lambda: contenders.variant(**self._wider("")).jitted(None)}

    def _wider(self, quantised: str) -> dict[str, Any]:
        if quantised:
            return {"quantised": quantised}
        unscaled = {"k_blocks": 1, "offsets": False, "quantize_lhs": False}
        return {"quantised": "", "dtype": "bfloat16", **unscaled}

    def swept_rivals(self, contenders: Any) -> Yardsticks:
        """With few rows, narrower weights should never be slower than wider ones."""
        rivals = super().swept_rivals(contenders)
        if self.quantised and max(self.lengths) <= FEW_ROWS:
            wider = WIDER.get(self.quantised, "")
            name = f"{OURS}, {wider or 'bfloat16'}"
            rivals[name] = lambda: contenders.variant(**self._wider(wider)).jitted(None)
        return rivals

    @classmethod
    def swept(cls, size: Callable[[int], int], pick: Callable[..., Any]) -> dict[str, Any] | None:
        most = size(1024)
        keys: dict[str, Any] = {
            "k": size(2048),
            "n": size(2048),
            "sizes": tuple(size(most) for _ in range(size(16))),
        }
        keys |= {"dtype": pick("float32", "bfloat16"), "transpose_rhs": pick(False, True)}
        if not (quantised := pick("", "", "int8", "int4", *get_args(Quantised))):
            return keys
        # Quantised weights are a model's, and so are not tiny.
        k, block = 128 * (3 + size(29)), pick(16, 32, 32, 64, 128, None)
        scales_dtype = pick("float32", "bfloat16", "float16")
        return keys | {
            "k": k,
            "n": 16 * (15 + size(241)),
            "sizes": tuple(map(size, [pick(1, FEW_ROWS, 256)] * size(8))),
            "quantised": quantised,
            "k_blocks": k // (block or k),
            "scales_dtype": "float8_e8m0fnu" if quantised == "float4_e2m1fn" else scales_dtype,
            "offsets": quantised in MIDDLES,
            "quantize_lhs": quantised in DIVISORS and pick(False, True),
        }


def _used(lengths: Sequence[int]) -> list[tuple[int, slice]]:
    return [(group, span) for group, span in enumerate(spans_of(lengths)) if lengths[group]]


def _steps(workload: GroupedWorkload) -> Iterator[list[tuple[int, slice]]]:
    """The routings that kernellib's calls step through, so a peer's weights are cold too."""
    return itertools.cycle([_used(lengths) for lengths in workload.routings()])
