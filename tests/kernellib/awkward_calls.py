"""Calls that reach the edges of the GPU kernels: ragged tiles, split lines, unaligned segments.

The interpreter, the compiler and real hardware are each given the same ones.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import kernellib as kl

# The workloads that have a real model's shape.
OF_MODELS = "qwen3|mixtral|deepseek|gpt_oss|llama|olmoe|heads24"


def refusal(function, *args, platform):
    """Why a kernel that `function` names declines these arguments. Empty if it serves them."""
    try:
        kl.explain(function, *args, platform=platform)
    except kl.UnsupportedError as error:
        return str(error)
    return ""


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    op: Callable
    draw: Callable
    tolerance: float = 0
    gpu_tiles: dict | None = None

    def inputs(self):
        return self.draw(np.random.default_rng(0))

    def function(self, implementation):
        tiles = self.gpu_tiles if implementation == "mosaic_gpu" else None
        return functools.partial(self.op, implementation=implementation, tiles=tiles)

    def run(self, implementation):
        result = jax.jit(self.function(implementation))(*self.inputs())
        return [np.asarray(leaf).astype(np.float64) for leaf in jax.tree.leaves(result)]

    def check(self, got, expected):
        for ours, theirs in zip(got, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, self.tolerance, self.tolerance, strict=True)


def whole_numbers(rng, shape, dtype):
    """Few enough to tie often, and small enough that sums of products are exact."""
    return rng.integers(-3, 4, shape).astype(jnp.dtype(dtype))


def search(name, op, shape, axis, dtype, tiles=None):
    def draw(rng):
        x = (rng.standard_normal(shape) * 8).round().astype(np.int64).astype(jnp.dtype(dtype))
        if jnp.issubdtype(x.dtype, jnp.floating):
            lines = np.moveaxis(x, axis, -1)[(0,) * (x.ndim - 2)]
            lines[0, -1] = np.nan
            lines[1, [shape[axis] // 2, -1]] = np.nan
            lines[2] = -np.inf if op is kl.argmax else np.inf
        return (x,)

    return Call(name, functools.partial(op, axis=axis), draw, gpu_tiles=tiles)


def rope(name, shape, positions, dtype, tiles=None, **keywords):
    def draw(rng):
        x = rng.standard_normal(shape).astype(jnp.dtype(dtype))
        return x, rng.integers(2**20, size=positions, dtype=np.int32)

    tolerance = max(2e-5, 2 * float(jnp.finfo(dtype).eps))
    return Call(name, functools.partial(kl.rope, **keywords), draw, tolerance, tiles)


def write(name, heads, head_dim, dtype, layout):
    def draw(rng):
        pool = (heads, 3, 4, head_dim) if layout == "heads_first" else (3, 4, heads, head_dim)
        shapes = [pool] * 2 + [(4, heads, head_dim)] * 2
        return *(whole_numbers(rng, s, dtype) for s in shapes), np.int32([11, -1, 0, 1])

    return Call(name, functools.partial(kl.paged_write_slots, layout=layout), draw)


def matmul(name, op, lhs_shape, rhs_shape, sizes, dtype, out=np.float32, tiles=None):
    def draw(rng):
        lhs, rhs = whole_numbers(rng, lhs_shape, dtype), whole_numbers(rng, rhs_shape, dtype)
        # The first segment and all that lies past the last are poison to their neighbours.
        for ragged in (lhs.T, rhs) if op is kl.segmented_matmul else (lhs,):
            ragged[: sizes[0]] = np.nan
            ragged[sum(sizes) :] = np.inf
        return lhs, rhs, np.int32(sizes)

    return Call(name, functools.partial(op, preferred_element_type=out), draw, gpu_tiles=tiles)


def mla_write(name):
    def draw(rng):
        pools = [whole_numbers(rng, (3, 4, 1, width), "float8_e4m3fn") for width in (32, 8)]
        tokens = [whole_numbers(rng, (4, 1, width), "bfloat16") for width in (32, 8)]
        return *pools, *tokens, np.int32([11, -1, 0, 1])

    scales = {"key_scale": 0.5, "value_scale": 2.0}
    return Call(name, functools.partial(kl.paged_write_slots, layout="pages_first", **scales), draw)


def experts(name, sizes, **keywords):
    """The product and both of its gradients, which read each operand in the other layout."""

    def draw(rng):
        shapes = (sum(sizes) + 2, 70), (2, 70, 70), (sum(sizes) + 2, 70)
        return *(whole_numbers(rng, shape, "bfloat16") for shape in shapes), np.int32(sizes)

    def with_gradients(lhs, rhs, cotangent, sizes, **options):
        product = functools.partial(kl.grouped_matmul, group_sizes=sizes, **keywords, **options)
        out, pull_back = jax.vjp(product, lhs, rhs)
        return out, *pull_back(cotangent)

    return Call(name, with_gradients, draw)


def segmented_gradients(name, m, n, sizes):
    """The first segment's cotangent is poison to its neighbours, and so are the operands' ends."""

    def draw(rng):
        shapes = (m, sum(sizes) + 140), (sum(sizes) + 140, n), (len(sizes), m, n)
        lhs, rhs, cotangent = (whole_numbers(rng, shape, "bfloat16") for shape in shapes)
        lhs[:, sum(sizes) :] = rhs[sum(sizes) :] = cotangent[0] = np.nan
        return lhs, rhs, cotangent, np.int32(sizes)

    def gradients(lhs, rhs, cotangent, sizes, **options):
        product = functools.partial(kl.segmented_matmul, segment_sizes=sizes, **options)
        return jax.vjp(product, lhs, rhs)[1](cotangent)

    return Call(name, gradients, draw)


MROPE = {"scaling": {"mrope_section": [4, 5, 3]}, "rotary_dim": 24, "interleaved": True}
SEQ_MINOR = {"seq_axis": -1, "feature_axis": -2}
CALLS = [
    search("argmax-split-rows", kl.argmax, (5, 2600), 1, "bfloat16", {"parts": 2}),
    search("argmin-few-columns", kl.argmin, (700, 8), 0, "float16"),
    search("argmax-odd-columns", kl.argmax, (2, 11, 5), 1, "float32"),
    search("argmin-one-unsigned-row", kl.argmin, (1301,), 0, "uint32"),
    rope("rope-neighbours", (2, 3, 20, 40), (2, 20), "bfloat16", {"heads": 2}, rotary_dim=24),
    rope("rope-halves", (1, 17, 3, 14), (17,), "float32", interleaved=False, seq_axis=1),
    rope("rope-decode", (3, 2, 1, 16), (3, 1), "float16", interleaved=False),
    rope("rope-planes", (2, 1, 14, 24), (24,), "float32", rotary_dim=10, **SEQ_MINOR),
    rope("rope-streams-in-place", (2, 3, 20, 40), (3, 2, 20), "bfloat16", in_place=True, **MROPE),
    rope(
        "rope-decode-in-place", (3, 2, 1, 16), (3, 1), "float32", in_place=True, interleaved=False
    ),
    mla_write("write-mla"),
    write("write-ragged", 3, 24, "bfloat16", "heads_first"),
    write("write-float8", 2, 16, "float8_e4m3fn", "pages_first"),
    matmul("segmented", kl.segmented_matmul, (70, 400), (400, 5), [3, 0, 9, 308, 64], "bfloat16"),
    segmented_gradients("segmented-gradients", 70, 130, [3, 0, 9, 130]),
    matmul("grouped", kl.grouped_matmul, (300, 70), (4, 70, 5), [3, 0, 260, 2], "bfloat16"),
    matmul(
        "grouped-two-warpgroups",
        kl.grouped_matmul,
        (150, 330),
        (3, 330, 200),
        [3, 0, 140],
        "bfloat16",
        out=jnp.bfloat16,
        tiles={"n": 256, "warpgroups": 2, "stages": 4, "band": 4},
    ),
    experts("grouped-held-transposed", [5, 9, 140, 3], group_offset=1, transpose_rhs=True),
    matmul(
        "grouped-deep",
        kl.grouped_matmul,
        (72, 320),
        (2, 320, 192),
        [1, 70],
        "float16",
        out=np.float16,
        tiles={"m": 64, "stages": 2},
    ),
]
