"""The machine's roofline: its bandwidth and its matmul rate, as measured in this run."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .contenders import timed
from .sampling import take_turns

# A small array is read from a cache, so bandwidth is measured over a ladder of sizes.
_BYTES = {"cpu": (1 << 22, 1 << 24, 1 << 26, 1 << 28), "accelerator": (1 << 30,)}
_MATMUL_SIDE = {"cpu": 1536, "accelerator": 8192}


def _best_seconds(**calls: Any) -> dict[str, float]:
    samples = take_turns({name: timed(call) for name, call in calls.items()}, seconds=0.2)
    return {name: min(seconds) for name, seconds in samples.items()}


def _bandwidth(size: int) -> float:
    """The better of reading an array, and of rewriting it in place."""
    state = jnp.ones((size // 4 // 4096, 4096), np.float32)
    largest, rewrite = jax.jit(lambda x: x.max(1)), jax.jit(lambda x: x + 1, donate_argnums=0)

    def rewrite_state() -> jax.Array:
        nonlocal state
        state = rewrite(state)
        return state

    seconds = _best_seconds(read=lambda: largest(state), rewrite=rewrite_state)
    return max(size / seconds["read"], 2 * size / seconds["rewrite"])


class Limits:
    def __init__(self) -> None:
        self._kind = "cpu" if jax.default_backend() == "cpu" else "accelerator"
        self.bytes_per_second = {size: _bandwidth(size) for size in _BYTES[self._kind]}
        self.flops_per_second: dict[str, float] = {}

    def _matmul_rate(self, dtype: str) -> float:
        # The CPU's kernels widen 16-bit floats, so float32 is their limit.
        dtype = dtype if self._kind != "cpu" and dtype.endswith("float16") else "float32"
        if dtype not in self.flops_per_second:
            side = _MATMUL_SIDE[self._kind]
            x = jax.random.normal(jax.random.key(0), (side, side), dtype)
            calls: dict[str, Any] = {"jax": functools.partial(jax.jit(jnp.matmul), x, x)}
            if self._kind == "cpu":
                calls["numpy"] = functools.partial(np.matmul, np.array(x), np.array(x))
            self.flops_per_second[dtype] = 2 * side**3 / min(_best_seconds(**calls).values())
        return self.flops_per_second[dtype]

    def least_seconds(self, flops: int, bytes_moved: int, dtype: str) -> float:
        """The time at the roofline, with the best bandwidth for arrays at least this large."""
        needed = min(bytes_moved / 2, max(self.bytes_per_second))
        bandwidth = max(rate for size, rate in self.bytes_per_second.items() if size >= needed)
        return max(bytes_moved / bandwidth, flops / self._matmul_rate(dtype))
