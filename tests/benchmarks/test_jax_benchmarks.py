"""The benchmarks of JAX itself measure what they say. The quick pass runs all of their cases."""

import sys

import jax
import numpy as np
import pytest

from benchmarks import calls, dispatch, sharding, tracing
from kbench.harness import Skip, WrongResultError, jax_internals


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("KBENCH_DEVICE", "cpu")
    monkeypatch.delenv("KBENCH_LARGE", raising=False)
    if jax.default_backend() != "cpu":
        pytest.skip("needs the virtual CPU devices")


def prepared(cls, *params):
    benchmark = cls()
    benchmark.prepare(*params)
    return benchmark


def python_calls(fn, *args):
    """The name of each Python function that `fn(*args)` enters."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        fn(*args)
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.parametrize(
    ("cls", "params", "attribute"),
    [
        (dispatch.JitCall, ("swap",), "fn"),
        (dispatch.JitCall, ("add",), "fn"),
        (dispatch.ManyArguments, (10, "all"), "fn"),
        (dispatch.ManyArguments, (10, "one"), "fn"),
        (sharding.ShardedJit, (10, 4), "traced"),
        (sharding.ShardedJit, (10, 4), "compiled"),
        (sharding.Pmap, ("add_subtract", 2), "fn"),
    ],
)
def test_a_call_takes_the_fast_path_and_moves_no_argument(cls, params, attribute):
    benchmark = prepared(cls, *params)
    fn = getattr(benchmark, attribute)
    fn(*benchmark.args)
    with jax.transfer_guard("disallow_explicit"):
        entered = python_calls(fn, *benchmark.args)
    assert not [name for name in entered if "cache_miss" in name or "shard_arg" in name]


def test_the_slow_path_is_recognised():
    assert "cache_miss" in python_calls(jax.jit(calls.swap), 1, 2)


@pytest.mark.parametrize(("used", "kept"), [("all", 10), ("one", 1)])
def test_only_unused_arguments_leave_the_program(used, kept):
    benchmark = prepared(dispatch.ManyArguments, 10, used)
    assert benchmark.fn.lower(*benchmark.args).as_text("hlo").count(" parameter(") == kept


def test_the_host_array_is_copied_and_not_borrowed():
    (x,) = prepared(dispatch.Transfer, "host").args
    assert x.flags.c_contiguous
    assert jax.device_put(x).unsafe_buffer_pointer() != x.ctypes.data


@pytest.mark.parametrize("result", [[1.0], [1.0, 3.0], [1.0, np.nan], [1.0, np.full(2, 2.0)]])
def test_a_wrong_result_is_not_timed(result):
    benchmark = prepared(dispatch.JitCall, "swap")
    benchmark.fn, benchmark.expected = lambda *_: result, [1.0, 2.0]
    for series in benchmark.together:
        with pytest.raises(WrongResultError):
            benchmark.sampler(series, "swap")


@pytest.mark.parametrize("static_argument", [False, True])
def test_remat_goes_through_128_sines(monkeypatch, static_argument):
    monkeypatch.setattr(tracing, "to_completion", lambda fn, *args: fn(*args))
    value, _ = tracing.Remat().sampler("time_to_completion", static_argument)
    expected = 1.0
    for _ in range(128):
        expected = np.sin(expected)
    np.testing.assert_allclose(value, expected, rtol=1e-4)


def test_every_sample_of_a_lowering_lowers(monkeypatch):
    monkeypatch.setenv("KBENCH_LARGE", "1")
    sampler = sharding.ShardedLowering().sampler("time_lower", 1, 4)
    entered = python_calls(sampler.sample)
    assert "add_one_to_each" in entered
    assert "lower_jaxpr_to_module" in entered


def test_tilings_are_compared_to_the_last_device():
    order = list(range(12_288))
    other = [*order[:-2], order[-1], order[-2]]
    assert sharding.tiling(order).num_devices() == 12_288
    assert not jax_internals.are_hlo_shardings_equal(sharding.tiling(order), sharding.tiling(other))


def test_all_100_shardings_are_checked_for_divisibility(monkeypatch):
    monkeypatch.setattr(sharding, "to_completion", lambda *call: call)
    check, shardings, avals, *rest = sharding.ShardingCheck().sampler("time_to_completion")
    check(shardings, avals, *rest)
    with pytest.raises(ValueError, match=r"size is 7|equal to 7"):
        check(shardings, [*avals[:99], jax.typeof(np.zeros((7, 2), np.float32))], *rest)


def test_large_cases_skip_before_their_devices_start(monkeypatch):
    for cls, devices in [(sharding.ShardedJit, 2048), (sharding.ShardedLowering, 4000)]:
        with pytest.raises(Skip, match="large"):
            cls().device_count(1, devices)
    monkeypatch.setenv("KBENCH_LARGE", "1")
    assert sharding.ShardedJit().device_count(1, 2048) == 2048
    with pytest.raises(Skip, match="2048 devices at most"):
        sharding.ShardedJit().device_count(1, 4000)
