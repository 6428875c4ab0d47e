"""The group sizes of both ragged products, which are listed or drawn by a seeded router."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from scipy.linalg import blas

from kbench.harness import FloatDType, Size
from kbench.harness.workload import Count, normal, rounding

from ..harness import Workload

MOST_SCORES = 2**26  # Tokens times experts.


@functools.cache
def route(experts: int, tokens: int, chosen: int, seed: int) -> tuple[int, ...]:
    """The rows of each expert, when every token picks distinct ones by Zipf's law."""
    rng = np.random.RandomState(np.array(divmod(seed, 2**32)))  # Its stream never changes.
    rank = 1 + rng.permutation(experts)
    delays = rng.standard_exponential((tokens, experts)) * rank
    picks = np.argpartition(delays, chosen - 1, axis=1)[:, :chosen]
    return tuple(np.bincount(picks.ravel(), minlength=experts).tolist())


def spans_of(lengths: Sequence[int]) -> list[slice]:
    bounds = itertools.accumulate(lengths, initial=0)
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]


def wide(x: np.ndarray) -> np.ndarray:
    """Converts to float32, the narrowest dtype in which NumPy is fast."""
    return x.astype(np.float32, copy=False)


def sgemm(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    if not len(right):
        out.fill(0)
    else:  # BLAS is column-major, so compute out.T = right.T @ left.T.
        swapped = right.flags.f_contiguous
        blas.sgemm(
            1.0, right if swapped else right.T, left.T, c=out.T, trans_a=swapped, overwrite_c=True
        )


class RaggedWorkload(Workload):
    tile_choices: ClassVar[Mapping[str, Any]] = {
        "mosaic_gpu": {"m": (64, 128), "n": (64, 128), "k": (64, 128), "stages": (2, 3)},
        "mosaic_tpu": {"m": (128, 512), "k": (512, 1024), "n": (512, 1024)},
    }

    sizes: tuple[Count, ...] = ()
    n: Size
    dtype: FloatDType
    unit: Size = 1  # Multiplies every size.
    # A router's settings, as an alternative to `sizes`.
    experts: Count = 0
    tokens: Count = 0
    experts_per_token: Count = 0
    seed: Count = 0

    @property
    def groups(self) -> int:
        return self.experts or len(self.sizes)

    @property
    def total(self) -> int:
        return self.unit * (sum(self.sizes) or self.tokens * self.experts_per_token)

    def lengths_at(self, step: int) -> list[int]:
        """The group sizes, with `step` added to the router's seed."""
        routing = self.experts, self.tokens, self.experts_per_token, self.seed + step
        return [size * self.unit for size in self.sizes or route(*routing)]

    @property
    def lengths(self) -> list[int]:
        return self.lengths_at(0)

    @property
    def spans(self) -> list[slice]:
        return spans_of(self.lengths)

    def validate(self) -> None:
        routing = self.experts, self.tokens, self.experts_per_token
        if any((*routing, self.seed)) if self.sizes else not all(routing):
            raise ValueError("give either sizes, or experts, tokens and experts_per_token")
        if self.experts_per_token > self.experts:
            raise ValueError(
                f"a token cannot pick {self.experts_per_token} of {self.experts} experts"
            )
        if self.experts * self.tokens > MOST_SCORES:
            raise ValueError(f"experts times tokens is past the limit of {MOST_SCORES:,}")
        if not self.total:
            raise ValueError("sizes are all 0")

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        lhs, rhs, *_ = self.arguments()
        return normal(rng, lhs), normal(rng, rhs), np.array(self.lengths, np.int32)

    def sum_tolerance(self, terms: int) -> tuple[float, float]:
        # Each of n additions rounds a sum of about sqrt(n), and the errors add as a random walk.
        error = 8 * rounding("float32") * terms
        # An accelerator's default precision rounds float32 operands to as little as bfloat16.
        if self.dtype == "float32" and jax.default_backend() != "cpu":
            error += 4 * rounding("bfloat16") * math.sqrt(terms)
        return error, rounding(self.dtype)

    def grown(self, factor: int) -> dict[str, Any]:
        """Multiplies the number of segments by `factor`."""
        if self.sizes:
            return {"sizes": factor * self.sizes}
        return {
            "experts": factor * self.experts,
            "experts_per_token": factor * self.experts_per_token,
        }
