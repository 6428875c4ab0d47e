"""Samplers: objects whose `sample()` returns the seconds that one call takes.

asv would time one cold call for each sample. A sampler warms up, spans many calls with one
sample, and refuses a sample in which XLA compiled.
"""

import itertools
from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol, runtime_checkable

import jax

from ..model.sampling import SAMPLE_SECONDS, CallSampler, MeasuredBy, calls_to_fill_a_sample
from ..system import garbage
from . import jax_internals
from .errors import MeasurementError

# Part of every benchmark's version, so raising it ends all history: see model.results.METHOD.
METHOD_VERSION = 1

MOST_WARM_UP_COMPILES = 2

Check = Callable[[Any], None] | None


@runtime_checkable
class Sampler(Protocol):
    """What a `time_*` method may return: `sample()` gives the seconds of one call."""

    def sample(self) -> float: ...


class _CompileCounter:
    def __init__(self) -> None:
        self.count = 0
        self._event = jax_internals.BACKEND_COMPILE_EVENT
        jax.monitoring.register_event_duration_secs_listener(self._listen)

    def _listen(self, event: str, duration_secs: float, **_: Any) -> None:
        self.count += event == self._event


compiles = _CompileCounter()


class SteadyState(CallSampler):
    """Samples `run(calls)`, which makes that many calls and returns the seconds that count."""

    spans_calls = True

    def __init__(
        self, run: Callable[[int], float], most_calls: int = 10_000, is_by_the_wall: bool = True
    ) -> None:
        self.is_by_the_wall = is_by_the_wall  # Otherwise they are by a clock such as a device's.
        self._run = run
        self._most_calls = most_calls
        self.calls = 0
        self.may_grow = True

    def sample(self) -> float:
        with garbage.uncollected():
            if not self.calls:
                return self._calibrate()
            before, calls = compiles.count, self.calls
            seconds = self._run(calls)
        if compiles.count != before:
            raise MeasurementError("XLA compiled inside a steady-state timing")
        if self.may_grow and seconds < SAMPLE_SECONDS / 2:  # A slow early call sized the batch.
            self.calls = self._grown(calls, seconds)
        return seconds / calls

    def resume(self, calls: int, warm_up: int) -> None:
        """Before a sample of `calls` calls, makes `warm_up` calls that do not count."""
        self.calls, self.may_grow = min(calls, self._most_calls), False
        if warm_up:
            self._run(min(warm_up, self._most_calls))

    def _grown(self, calls: int, seconds: float) -> int:
        return min(self._most_calls, calls_to_fill_a_sample(calls, seconds))

    def _calibrate(self) -> float:
        """Grows the batch until it fills a sample. That last batch is the first sample."""
        calls, compiling_batches = 1, 0
        while True:
            before = compiles.count
            seconds = self._run(calls)
            if compiles.count != before:
                compiling_batches += 1
                if compiling_batches > MOST_WARM_UP_COMPILES:
                    raise MeasurementError("XLA compiled inside a steady-state timing")
            elif seconds >= SAMPLE_SECONDS or calls == self._most_calls:
                self.calls = calls
                return seconds / calls
            else:
                calls = self._grown(calls, seconds)


def _warm_up(fn: Callable[..., Any], args: tuple[Any, ...], check: Check) -> Callable[[Any], Any]:
    """Calls once, and returns the cheapest way to wait for all of such a result."""
    result = jax.block_until_ready(fn(*args))
    if check:
        check(result)
    if isinstance(result, jax.Array):
        return type(result).block_until_ready
    if isinstance(result, tuple | list) and all(isinstance(part, jax.Array) for part in result):
        return _wait_for_each if len(result) <= 8 else jax.block_until_ready
    return jax.block_until_ready if _has_arrays(result) else id


def _has_arrays(result: Any) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result))


def _wait_for_each(arrays: list[jax.Array]) -> None:
    for array in arrays:
        array.block_until_ready()


def to_completion(
    fn: Callable[..., Any],
    *args: Any,
    check: Check = None,
    before_each: Callable[[], None] | None = None,
) -> Sampler:
    """`fn(*args)` and the wait for every output.

    `check` is given the warm-up call's result. `before_each` runs outside the timed region.
    """
    wait = _warm_up(fn, args, check)

    def run(calls: int) -> float:
        start = perf_counter()
        for _ in itertools.repeat(None, calls):
            wait(fn(*args))
        return perf_counter() - start

    if before_each is None:
        return SteadyState(run)

    def run_apart(calls: int) -> float:
        seconds = 0.0
        for _ in range(calls):
            before_each()
            seconds += run(1)
        return seconds

    return SteadyState(run_apart, most_calls=50)


def dispatch_only(
    fn: Callable[..., Any], *args: Any, check: Check = None, most_calls: int = 10_000
) -> Sampler:
    """`fn(*args)` without the wait: the queue is drained after the clock stops.

    A device queues only so many calls, and then dispatch waits for it. Where the work takes longer
    than its dispatch, set `most_calls` below that depth (32 on a CPU).
    """
    wait = _warm_up(fn, args, check)

    def run(calls: int) -> float:
        start = perf_counter()
        for _ in itertools.repeat(None, calls):
            result = fn(*args)
        seconds = perf_counter() - start
        wait(result)
        return seconds

    return SteadyState(run, most_calls)


class Compilation(CallSampler):
    """Samples `build()` from empty caches. `result` is what it last returned."""

    is_by_the_wall = True

    def __init__(self, build: Callable[[], Any], is_warm: bool = False) -> None:
        self._build, self.is_warm = build, is_warm  # Warm: this process has built it before.
        self.result: Any = None

    def sample(self) -> float:
        self.result = None
        jax.clear_caches()
        before = compiles.count
        with garbage.uncollected():
            start = perf_counter()
            self.result = self._build()
            seconds = perf_counter() - start
        if compiles.count == before:
            raise MeasurementError("a compile benchmark did not compile")
        return seconds


def compilation(fn: Callable[..., Any], *args: Any, **jit_options: Any) -> Compilation:
    """Tracing, lowering and compiling `jax.jit(fn, **jit_options)` for `args`, afresh each time."""
    return Compilation(lambda: jax.jit(fn, **jit_options).lower(*args).compile())


def measured_by(sample: Callable[[], float]) -> Sampler:
    """For work that is timed elsewhere, such as in another process: `sample` gives its seconds."""
    return MeasuredBy(sample)
