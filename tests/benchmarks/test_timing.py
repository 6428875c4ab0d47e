import itertools
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from kbench.harness import Benchmark, timing
from kbench.harness.errors import MeasurementError


class Machine:
    """A clock and a device on which the first call is slow, and later ones cost what we say."""

    def __init__(self, dispatch, work):
        self.now, self.calls, self.dispatch, self.work = 0.0, 0, dispatch, work

    def call(self):
        self.now += self.dispatch if self.calls else 1.0
        self.calls += 1

    def wait(self, _):
        self.now += self.work


@pytest.fixture
def machine(monkeypatch):
    machine = Machine(dispatch=5e-6, work=20e-6)
    monkeypatch.setattr(timing, "perf_counter", lambda: machine.now)
    monkeypatch.setattr(timing, "_warm_up", lambda fn, args, check: fn(*args) or machine.wait)
    return machine


def test_a_batch_that_a_slow_call_sized_grows_later(machine):
    sampler = timing.to_completion(machine.call)
    machine.work = 7e-3
    sampler.sample()
    machine.work = 5e-4
    for _ in range(3):
        sampler.sample()
    assert sampler.calls * machine.work >= timing.SAMPLE_SECONDS


PAGE_FAULTS = """
import resource, numpy as np
from kbench.harness import devices
devices.configure()
for _ in range(5):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [np.ones(1 << 20, np.uint8) for _ in range(24)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc's malloc that is pinned")
@pytest.mark.parametrize("tuning", [{}, {"MALLOC_TRIM_THRESHOLD_": "0"}])
def test_freed_memory_is_reused_unless_the_user_tunes_malloc(tuning):
    untuned = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    options = {"cwd": Path(__file__).parents[2], "env": untuned | tuning}
    faults = int(subprocess.check_output([sys.executable, "-c", PAGE_FAULTS], **options))
    assert (faults > 100) == bool(tuning)


def test_dispatch_only_leaves_out_the_first_call_and_the_wait(machine):
    sampler = timing.dispatch_only(machine.call)
    assert [sampler.sample() for _ in range(3)] == pytest.approx([5e-6] * 3)
    assert sampler.calls * 5e-6 >= timing.SAMPLE_SECONDS


def test_to_completion_waits_for_each_call(machine):
    assert timing.to_completion(machine.call).sample() == pytest.approx(25e-6)


def test_a_sample_stays_within_the_queue(machine):
    sampler = timing.dispatch_only(machine.call, most_calls=24)
    sampler.sample()
    assert sampler.calls == 24


def test_eviction_precedes_each_call_and_is_not_timed(machine):
    evictions = []

    def evict():
        machine.now += 0.5
        evictions.append(machine.calls)

    assert timing.to_completion(machine.call, before_each=evict).sample() == pytest.approx(25e-6)
    assert evictions == list(range(1, machine.calls))


@pytest.mark.parametrize("pack", [lambda a, b: (a, b), lambda a, b: {"a": a, "b": [b, 1]}])
def test_every_output_is_waited_for(pack):
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 30, lambda _, y: y @ x, x))
    x = jax.device_put(np.eye(200, dtype=np.float32))
    results = []

    def call():
        results.append(slow(x))
        return pack(x, results[-1])

    timing.to_completion(call).sample()
    assert results[-1].is_ready()


def test_compiling_in_a_steady_state_fails():
    fresh = itertools.count()

    def recompile():
        constant = float(next(fresh))
        return jax.jit(lambda: jax.numpy.float32(constant))()

    with pytest.raises(MeasurementError, match="compiled inside a steady-state"):
        timing.to_completion(recompile).sample()


def test_a_compile_after_calibration_fails():
    late = []
    sampler = timing.to_completion(lambda: jax.jit(lambda x: x - 3)(late.pop()) if late else None)
    sampler.sample()
    late.append(1.0)
    with pytest.raises(MeasurementError, match="compiled inside a steady-state"):
        sampler.sample()


def test_a_compile_benchmark_compiles_each_time():
    sampler = timing.compilation(jax.numpy.sin, np.float32(1))
    before = timing.compiles.count
    assert min(sampler.sample(), sampler.sample()) > 0
    assert timing.compiles.count == before + 2
    with pytest.raises(MeasurementError, match="did not compile"):
        timing.Compilation(time.time).sample()


class Constant(Benchmark):
    repeat = (4, 4, 0)
    setups = 0

    def setup(self):
        Constant.setups += 1

    def time_a(self):
        return timing.measured_by(lambda: 1e-6)

    def time_b(self):
        return timing.measured_by(lambda: 2e-6)

    def time_body(self):
        time.sleep(0.005)

    def track_count(self):
        return np.int64(3)


def through_asv(name):
    from asv_runner.discovery import _get_benchmark

    case = _get_benchmark(name, timing, Constant, getattr(Constant, name))
    assert not case.do_setup()
    return case.do_run()


def test_without_the_plugin_asv_gets_the_samples():
    assert through_asv("time_a")["samples"] == pytest.approx([1e-6] * 4)
    assert through_asv("time_b")["samples"] == pytest.approx([2e-6] * 4)
    assert Constant.setups == 2
    assert type(through_asv("track_count")) is int


def test_a_body_that_returns_no_sampler_is_what_is_timed():
    assert 0.005 <= Constant().timed_sampler("time_body").sample() < 1


class Holding(Benchmark):
    def device_count(self):
        return 0

    def setup(self):
        self.held = [2.0]

    def teardown(self):
        self.held.clear()

    def time_held(self):
        return timing.measured_by(self.held.pop)


def test_plain_asv_may_tear_a_case_down_between_its_samples():
    case = Holding()
    for _ in range(3):
        case.setup(), case.time_held(), case.teardown()
    assert case.timer() == 6
