"""Runs an ordinary asv benchmark by asv's own rules, a few samples at a time.

Between `setup` and `teardown` a benchmark may own a file or a port. So each request does both, and
nothing is held while another commit is sampled.
"""

import abc
import contextlib
import dataclasses
import json
import math
import statistics
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from asv_runner.benchmarks.mark import SkipNotImplemented
from asv_runner.benchmarks.time import TimeBenchmark, wall_timer

from ..model.endings import Refusal
from ..model.sampling import CallSampler
from ..system import clocks
from .protocol import Sampled

# A turn is as long as one of asv's own samples, whose `sample_time` this is.
TURN_SECONDS = 0.01


def run_setups(benchmark: Any, setups: Any) -> None:
    """asv's own `do_setup` would drop the reason for a skip."""
    try:
        for setup in setups:
            setup(*benchmark._build_params())
    except NotImplementedError as skip:
        raise Refusal("skipped", str(skip) or "it gave no reason") from None


@contextlib.contextmanager
def set_up(benchmark: Any) -> Iterator[None]:
    """As in asv, `teardown` follows a skip and a failed call, but not a failed `setup`."""
    try:
        run_setups(benchmark, benchmark._setups)
    except Refusal:
        benchmark.do_teardown()
        raise
    benchmark._redo_setup_next = False
    try:
        yield
    except SkipNotImplemented as skip:
        raise Refusal("skipped", str(skip)) from None
    finally:
        benchmark.do_teardown()


@dataclasses.dataclass
class _Rule:
    """The arguments of asv's sampling loop, as it derives them from the attributes."""

    timer: Any
    min_repeat: int
    max_repeat: int
    max_time: float
    warmup_time: float
    number: int
    min_run_count: int


class _CountingTimer:
    """asv counts the calls of the warm-up towards `min_run_count`."""

    def __init__(self, timer: Any) -> None:
        self._timer, self.calls = timer, 0

    def timeit(self, number: int) -> float:
        self.calls += number
        return float(self._timer.timeit(number))


class OrdinarySampler(CallSampler):
    """It sets its benchmark up for each turn, and counts its own samples."""

    @abc.abstractmethod
    def take_turn(self) -> Sampled: ...


class AsvSampler(OrdinarySampler):
    """Takes the samples that asv would take. If `repeat` is not set, it can then go on."""

    _rule: _Rule

    def __init__(self, benchmark: Any) -> None:
        self._benchmark = benchmark
        self._is_warm = self._was_too_slow = False
        self._samples = 0
        # Its own time, without the other commits' samples: in all, and after the warm-up.
        self._seconds = self._sampled = 0.0

    def _note_rule(self, timer: Any, *args: Any, **options: Any) -> tuple[list[float], int]:
        self._rule = _Rule(_CountingTimer(timer), *args, **options)
        return [], 1

    def _warm_up(self) -> list[float]:
        """Lets asv warm up and choose `number`. If time is then up, that was the one sample."""
        if self._is_warm:
            return []
        benchmark, timing_loop = self._benchmark, self._benchmark.benchmark_timing
        benchmark._load_vars()  # asv's -a, and whatever `setup` has set.
        benchmark.benchmark_timing = self._note_rule
        benchmark.do_run()
        timings, self.calls = timing_loop(**vars(self._rule) | {"max_repeat": 0})
        self._is_warm, self._was_too_slow = True, bool(timings)
        return list(timings)

    def _owes_samples(self, seconds: float) -> bool:
        rule = self._rule
        has_least = rule.timer.calls >= rule.min_run_count and self._samples >= rule.min_repeat
        is_late = has_least and seconds > rule.warmup_time + rule.max_time
        return not (self._was_too_slow or is_late or self._samples >= rule.max_repeat)

    def _is_done(self, seconds: float) -> bool:
        is_limited = self._benchmark.repeat or self._was_too_slow
        return bool(is_limited) and not self._owes_samples(seconds)

    def _add_timings(self, timings: list[float], origin: float) -> float:
        """Samples for about TURN_SECONDS, and returns the share of the time that was lost.

        Had the benchmark run without a pause, it would have begun at `origin`.
        """
        spent = timed = 0.0
        with clocks.Watch() as watch:
            while not (
                timings and (spent > TURN_SECONDS or self._is_done(perf_counter() - origin))
            ):
                timings.append(self._rule.timer.timeit(self.calls))
                self._samples += 1
                timed += timings[-1]
                spent = max(watch.seconds, timed)  # As asv counts it.
        self._sampled += spent
        return watch.lost

    def take_turn(self) -> Sampled:
        """Returns the mean of the turn's samples. Once it is done, it takes none."""
        timings, lost = list[float](), 0.0
        if not (self._is_warm and self._is_done(self._seconds)):
            origin = perf_counter() - self._seconds
            with set_up(self._benchmark):
                timings = self._warm_up()
                lost = self._add_timings(timings, origin)
            self._seconds = perf_counter() - origin
        # A clock of the benchmark's own may not have counted what was lost.
        is_by_the_wall = getattr(self._benchmark, "timer", None) is wall_timer
        return Sampled(
            seconds=statistics.fmean(timings or [0.0]) / self.calls,
            calls=self.calls * len(timings),
            lost=lost if is_by_the_wall and not self._was_too_slow else 0.0,
            calls_of_a_sample=self.calls,
            seconds_so_far=self._sampled,
            owes_samples=self._owes_samples(self._seconds),
            is_done=self._is_done(self._seconds),
        )

    def sample(self) -> float:
        """Returns one sample, past any limit on their number. A profile needs that."""
        with set_up(self._benchmark):
            self._warm_up()
            return float(self._rule.timer.timeit(self.calls) / self.calls)


class SelfTimed(OrdinarySampler):
    """A benchmark of another kind whose `type` says that it is a time. asv runs it once."""

    def __init__(self, benchmark: Any) -> None:
        self._benchmark = benchmark

    def sample(self) -> float:
        with set_up(self._benchmark):
            return float(value_of(self._benchmark.do_run()))

    def take_turn(self) -> Sampled:
        return Sampled(self.sample(), calls=1, is_done=True)


def sampler(benchmark: Any) -> OrdinarySampler:
    return AsvSampler(benchmark) if isinstance(benchmark, TimeBenchmark) else SelfTimed(benchmark)


def value_of(returned: Any) -> Any:
    """Returns what asv would store for what a benchmark has returned."""
    if isinstance(returned, dict) and {"samples", "number"} <= returned.keys():
        returned = statistics.median(returned["samples"])
    value = returned.item() if hasattr(returned, "item") else returned
    if value is None:
        raise Refusal("failed", "ValueError: it returned None")
    if isinstance(value, float) and math.isnan(value):
        raise Refusal("skipped", "its value is NaN")
    return json.loads(json.dumps(value))
