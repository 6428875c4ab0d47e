"""Records the timed calls with Python's profiler and with JAX's."""

import collections
import cProfile
import gzip
import json
import marshal
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..model.sampling import CallSampler

PROFILE_SECONDS = 0.2
# A trace is for reading, and Python's tracer makes many events of each call.
TRACED_SAMPLES, MOST_CALLS_OF_A_SAMPLE = 5, 4


def python_profile(sampler: CallSampler) -> bytes:
    """Returns what `pstats` reads."""
    deadline = time.monotonic() + PROFILE_SECONDS
    with cProfile.Profile() as profile:
        while time.monotonic() < deadline:
            sampler.sample()
    profile.create_stats()
    return marshal.dumps(profile.stats)


def trace(sampler: CallSampler, with_python: bool) -> tuple[bytes, int]:
    """Returns a trace for Perfetto and the number of calls in it. Without JAX it is empty."""
    jax: Any = sys.modules.get("jax")
    if not jax:
        return b"", 0
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = int(with_python)
    sampler.resume(min(sampler.calls or 1, MOST_CALLS_OF_A_SAMPLE), 1)
    calls = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(TRACED_SAMPLES):
                sampler.sample()
                calls += sampler.calls or 1
        return next(Path(folder).rglob("*.trace.json.gz")).read_bytes(), calls


def handler_seconds(
    sampler: CallSampler, targets: Mapping[tuple[str, str], str]
) -> dict[str, float]:
    """Returns each handler's time in a call. `targets` has them by program and instruction."""
    packed, calls = trace(sampler, with_python=False)
    microseconds = collections.defaultdict(list)
    for event in json.loads(gzip.decompress(packed))["traceEvents"]:
        place = event.get("args", {}).get("hlo_module"), event.get("name")
        if place in targets and "dur" in event:
            microseconds[place].append(event["dur"])
    seconds: dict[str, float] = collections.defaultdict(float)
    for place, durations in microseconds.items():
        seconds[targets[place]] += 1e-6 * statistics.median(durations) * len(durations) / calls
    return dict(seconds)
