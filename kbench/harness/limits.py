"""What the machine can do at best: the roofs of the report's roofline plot.

A suite subclasses both classes, under these names, in its own limits.py. Each time is scaled
to a gigabyte or a teraflop, so it means the same on every device.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from ..model.sampling import CallSampler
from . import device_time, devices
from .benchmark import Benchmark, series
from .errors import Skip
from .timing import Sampler, to_completion

# Several times the last cache of a CPU, and on an accelerator enough to hide the dispatch.
CPU_BYTES, ACCELERATOR_BYTES = 128 << 20, 4 << 30
CPU_SIDE, ACCELERATOR_SIDE = 1024, 8192
ROW = 4096

Clock = Callable[[Callable[[], Any]], Sampler]


def buffer_bytes() -> int:
    return CPU_BYTES if devices.platform() == "cpu" else ACCELERATOR_BYTES


class _Scaled(CallSampler):
    def __init__(self, sampler: Sampler, factor: float) -> None:
        self._sampler, self._factor = sampler, factor
        self.is_by_the_wall = isinstance(sampler, CallSampler) and sampler.is_by_the_wall

    def sample(self) -> float:
        return self._sampler.sample() * self._factor


def per(unit: float, work: int, sampler: Sampler) -> Sampler:
    return _Scaled(sampler, unit / work)


def per_teraflop(multiply: Any, square: Any, clock: Clock = to_completion) -> Sampler:
    return per(1e12, 2 * len(square) ** 3, clock(functools.partial(multiply, square, square)))


def random_square(side: int) -> np.ndarray:
    """Random values, as a chip that multiplies zeros draws less power and clocks higher."""
    return np.random.default_rng(0).standard_normal((side, side), np.float32)


class Xla(Benchmark):
    """Plain JAX at its fastest. None of the project runs, so a step here is the machine's."""

    title = "machine limit"
    every_run = is_limit = True
    together = (
        "time_read_to_completion",
        "time_update_to_completion",
        "time_float32_to_completion",
        "time_bfloat16_to_completion",
    )
    repeat = (3, 10, 0.1)

    def setup(self) -> None:
        on_cpu = devices.platform() == "cpu"
        rows = buffer_bytes() // (4 * ROW)
        self.buffer = jax.jit(lambda: jnp.ones((rows, ROW), jnp.float32))()
        self.square = random_square(CPU_SIDE if on_cpu else ACCELERATOR_SIDE)

    def _read(self, clock: Clock) -> Sampler:
        maxima = jax.jit(lambda x: x.max(axis=1))
        return per(1e9, self.buffer.nbytes, clock(lambda: maxima(self.buffer)))

    def _update(self, clock: Clock) -> Sampler:
        negate = jax.jit(jnp.negative, donate_argnums=0)

        def update() -> jax.Array:
            self.buffer = negate(self.buffer)
            return cast(jax.Array, self.buffer)

        return per(1e9, 2 * self.buffer.nbytes, clock(update))

    def _float32(self, clock: Clock) -> Sampler:
        return per_teraflop(jax.jit(jnp.matmul), jax.device_put(self.square), clock)

    def _bfloat16(self, clock: Clock) -> Sampler:
        multiply = jax.jit(lambda a, b: jnp.matmul(a, b, preferred_element_type=jnp.float32))
        return per_teraflop(multiply, jax.device_put(self.square.astype(jnp.bfloat16)), clock)

    @series(label="reading 1 GB")
    def time_read_to_completion(self) -> Sampler:
        """The row maxima of a buffer that no cache holds."""
        return self._read(to_completion)

    @series(label="moving 1 GB in place")
    def time_update_to_completion(self) -> Sampler:
        """Negating that buffer in place: half of the bytes are read, and half written."""
        return self._update(to_completion)

    @series(label="1 TFLOP of float32")
    def time_float32_to_completion(self) -> Sampler:
        """A square matrix product, at the device's default precision."""
        return self._float32(to_completion)

    @series(label="1 TFLOP of bfloat16")
    def time_bfloat16_to_completion(self) -> Sampler:
        """A square matrix product with float32 sums."""
        return self._bfloat16(to_completion)

    @series(label="reading 1 GB, device time", accelerator_only=True)
    def time_read_on_device(self) -> Sampler:
        return self._read(device_time.on_device)

    @series(label="moving 1 GB in place, device time", accelerator_only=True)
    def time_update_on_device(self) -> Sampler:
        return self._update(device_time.on_device)

    @series(label="1 TFLOP of float32, device time", accelerator_only=True)
    def time_float32_on_device(self) -> Sampler:
        return self._float32(device_time.on_device)

    @series(label="1 TFLOP of bfloat16, device time", accelerator_only=True)
    def time_bfloat16_on_device(self) -> Sampler:
        return self._bfloat16(device_time.on_device)


class Blas(Benchmark):
    """NumPy's BLAS, which can beat XLA on a CPU. Its idle threads spin, so it runs apart."""

    title = "machine limit"
    every_run = is_limit = True
    repeat = (3, 10, 0.05)

    def device_count(self) -> int:
        return 0

    def setup(self) -> None:
        if devices.labelled_platform() not in (None, "cpu"):
            raise Skip("NumPy runs on a cpu")

    @series(label="1 TFLOP of float32 in BLAS")
    def time_float32_to_completion(self) -> Sampler:
        """A square matrix product."""
        return per_teraflop(np.matmul, random_square(CPU_SIDE))
