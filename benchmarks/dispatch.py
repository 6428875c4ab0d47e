"""What JAX itself charges for a call."""

import jax
import numpy as np

from .harness import Benchmark, Sampler, dispatch_only, to_completion


class EagerUnary(Benchmark):
    """`lax.neg` of a scalar on the device, outside jit."""

    title = "eager unary op"
    together = ("time_dispatch_only", "time_to_completion")

    def setup(self) -> None:
        self.x = jax.device_put(np.float32(1))

    def time_dispatch_only(self) -> Sampler:
        return dispatch_only(jax.lax.neg, self.x)

    def time_to_completion(self) -> Sampler:
        return to_completion(jax.lax.neg, self.x)


class JitScalarAdd(Benchmark):
    """A jitted sum of two scalars on the device."""

    title = "jitted scalar add"
    together = ("time_dispatch_only", "time_to_completion")

    def setup(self) -> None:
        self.add = jax.jit(lambda a, b: a + b)
        self.args = jax.device_put([np.float32(1), np.float32(2)])

    def time_dispatch_only(self) -> Sampler:
        return dispatch_only(self.add, *self.args)

    def time_to_completion(self) -> Sampler:
        return to_completion(self.add, *self.args)
