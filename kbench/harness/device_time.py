"""The time that an accelerator itself spends on a call, without the host's dispatch and wait."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from . import devices, timing
from .errors import MeasurementError

TPU_CALLS_IN_A_TRACE = 5


class _AlreadyCompiled:
    """Passes for a jitted function. The GPU profiler would jit anything else, inputs and all."""

    trace = lower = NotImplemented

    def __init__(self, *steps: Callable[[], Any]) -> None:
        self._steps = steps

    def __call__(self) -> Any:
        return [step() for step in self._steps]


def gpu_launches(*steps: Callable[[], Any]) -> list[float]:
    """The seconds of each kernel that the steps launch, in order, from CUPTI."""
    from jax.experimental.mosaic.gpu import profiler

    measure: Any = profiler.Cupti(finalize=False).measure
    _, launches = measure(_AlreadyCompiled(*steps), aggregate=False)()
    return [milliseconds / 1e3 for _, milliseconds in launches or ()]


def _gpu_seconds(call: Callable[[], Any], evict: Callable[[], None]) -> float:
    # The profiler warms up with a call of its own, so the eviction has to run under it.
    launches = gpu_launches(evict, call)[len(gpu_launches(evict)) :]
    if not launches:
        raise MeasurementError("CUPTI saw no kernel launch")
    return sum(launches)


def seconds_in_programs(profile: Any) -> float:
    """The time for which TPU 0 ran XLA programs, in a `jax.profiler.ProfileData`."""
    nanoseconds = [
        event.duration_ns
        for plane in profile.planes
        if plane.name == "/device:TPU:0"
        for line in plane.lines
        if line.name == "XLA Modules"
        for event in line.events
    ]
    if not nanoseconds:
        raise MeasurementError("the profile shows no program on the TPU")
    return sum(nanoseconds) / 1e9


def _tpu_seconds(call: Callable[[], Any]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(TPU_CALLS_IN_A_TRACE):
                jax.block_until_ready(call())
        (trace,) = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(trace))
        return seconds_in_programs(profile) / TPU_CALLS_IN_A_TRACE


def on_device(call: Callable[[], Any]) -> timing.Sampler:
    devices.require_accelerator()
    jax.block_until_ready(call())
    if evict := devices.cache_evictor():
        return timing.SteadyState(lambda _: _gpu_seconds(call, evict), most_calls=1)
    return timing.SteadyState(lambda _: _tpu_seconds(call), most_calls=1)
