"""Interleaves, in one process, the samples of libraries that each keep a pool of threads."""

import functools
import time
from collections.abc import Mapping

from ...harness import Sampler
from ...stats.rounds import alternate

LEAST_ROUNDS, MOST_ROUNDS = 5, 41
_IDLE_PROBE_SECONDS = 0.002
_LONGEST_SPIN_SECONDS = 0.5
# A call this long brings its data into the cache and wakes its threads in a small part of its time.
_SELF_WARMING_SECONDS = 0.1


def _wait_until_idle() -> None:
    """OpenBLAS and OpenMP threads spin on after a call, which would slow whoever is next."""
    deadline = time.perf_counter() + _LONGEST_SPIN_SECONDS
    quiet_probes = 0
    # Another thread's CPU time is counted only at each tick of the kernel's clock, up to 10 ms.
    while quiet_probes < 6 and time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(_IDLE_PROBE_SECONDS)
        is_quiet = time.process_time() - before < _IDLE_PROBE_SECONDS / 4
        quiet_probes = quiet_probes + 1 if is_quiet else 0


def _warm_sample(sampler: Sampler) -> float:
    _wait_until_idle()
    first = sampler.sample()
    return first if first >= _SELF_WARMING_SECONDS else sampler.sample()


def sample(
    samplers: Mapping[str, Sampler], seconds: float, least_rounds: int = LEAST_ROUNDS
) -> dict[str, list[float]]:
    """Returns each contender's seconds for one call, by round."""
    warm = {name: functools.partial(_warm_sample, sampler) for name, sampler in samplers.items()}
    return alternate(warm, (least_rounds, MOST_ROUNDS, seconds))
