"""The machine's limits: the harness's benchmarks of them, and PyTorch's product and sum."""

import contextlib
import dataclasses
import functools

import jax.numpy as jnp

from ...harness import Sampler, Skip, devices, limits
from ...model import roofline
from .contenders import pytorch, timed
from .interleaving import sample

_PYTORCH, _PYTORCH_READ = "PyTorch's product", "PyTorch's sum"


@functools.cache
def samplers() -> dict[str, Sampler]:
    """Returns a sampler for each limit, of the seconds for a gigabyte or for a teraflop."""
    by_name, xla = {}, limits.Xla()
    for name in roofline.LIMITS:
        _, cls, series = name.split(".")
        if devices.platform() == "cpu" and series.endswith("on_device"):
            continue
        with contextlib.suppress(Skip):
            by_name[name] = (xla if cls == "Xla" else limits.Blas()).sampler(series)
    if tensors := pytorch():
        side = 2 * limits.CPU_SIDE if devices.platform() == "cpu" else limits.ACCELERATOR_SIDE
        square = tensors.to_tensor(limits.random_square(side).astype(jnp.bfloat16))
        product = timed(tensors.finish, lambda: square @ square.T)
        by_name[_PYTORCH] = limits.per(1e12, 2 * side**3, product)
        buffer = square.new_ones(limits.buffer_bytes() // 4, dtype=tensors.torch.float32)
        read = timed(tensors.finish, buffer.sum)
        by_name[_PYTORCH_READ] = limits.per(1e9, buffer.nbytes, read)
    return by_name


def reads() -> list[Sampler]:
    return [samplers()[name] for name in (*roofline.READ, _PYTORCH_READ) if name in samplers()]


def dense_products(dtype: str) -> list[Sampler]:
    names = roofline.FLOAT32 + (() if dtype == "float32" else (*roofline.BFLOAT16, _PYTORCH))
    return [samplers()[name] for name in names if name in samplers()]


def measure() -> roofline.Roofs:
    readings = sample(samplers(), seconds=0.5)
    roofs = roofline.Roofs.best_of(readings)
    assert roofs, "XLA's limits run on every device"
    rates = [roofs.narrow_tflops, *(1 / seconds for seconds in readings.get(_PYTORCH, ()))]
    return dataclasses.replace(roofs, narrow_tflops=max(rates))
