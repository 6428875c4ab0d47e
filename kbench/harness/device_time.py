"""The time that an accelerator itself spends on a call, without the host's dispatch and wait."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from . import devices, timing
from .errors import MeasurementError

TPU_CALLS_IN_A_TRACE = 5


def _trace(call: Callable[[], Any], times: int) -> Any:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # It would slow the host, and so widen the gaps.
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(times):
                jax.block_until_ready(call())
        (trace,) = Path(folder).rglob("*.xplane.pb")
        return jax.profiler.ProfileData.from_file(str(trace))


def _lines(profile: Any, device: str) -> list[Any]:
    return [line for plane in profile.planes if plane.name == device for line in plane.lines]


def seconds_on_the_gpu(profile: Any) -> float:
    """From the start of GPU 0's first kernel, copy or memset to the end of its last."""
    events = [event for line in _lines(profile, "/device:GPU:0") for event in line.events]
    if not events:
        raise MeasurementError("the profile shows no work on the GPU; is CUPTI allowed to run?")
    ends = (event.start_ns + event.duration_ns for event in events)
    return float((max(ends) - min(event.start_ns for event in events)) / 1e9)


def seconds_in_programs(profile: Any) -> float:
    """The time for which TPU 0 ran XLA programs."""
    lines = (line for line in _lines(profile, "/device:TPU:0") if line.name == "XLA Modules")
    if not (nanoseconds := [event.duration_ns for line in lines for event in line.events]):
        raise MeasurementError("the profile shows no program on the TPU")
    return sum(nanoseconds) / 1e9


def on_device(call: Callable[[], Any]) -> timing.Sampler:
    devices.require_accelerator()
    jax.block_until_ready(call())

    def seconds(_: int) -> float:
        if evict := devices.cache_evictor():
            evict()  # Before the trace, so that all in it is the call's.
            return seconds_on_the_gpu(_trace(call, 1))
        return seconds_in_programs(_trace(call, TPU_CALLS_IN_A_TRACE)) / TPU_CALLS_IN_A_TRACE

    return timing.SteadyState(seconds, most_calls=1, is_by_the_wall=False)


def by_the_devices_clock(call: Callable[[], Any], check: timing.Check = None) -> timing.Sampler:
    """On a CPU, that is the time to completion."""
    if devices.platform() == "cpu":
        return timing.to_completion(call, check=check)
    if check:
        check(jax.block_until_ready(call()))
    return on_device(call)
