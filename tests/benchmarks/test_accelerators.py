"""What the harness does on a GPU or a TPU, against stand-ins for the device and its profiler."""

from types import SimpleNamespace

import jax
import pytest
from jax.experimental.mosaic.gpu import profiler

from kbench.harness import Skip, device_time, devices, memory
from kbench.harness.errors import MeasurementError


@pytest.fixture(autouse=True)
def started(monkeypatch):
    """With the back end up, a label cannot make JAX look for a driver."""
    if jax.devices()[0].platform != "cpu":
        pytest.skip("these tests take the CPU for a mislabelled device")
    monkeypatch.delenv("KBENCH_LARGE", raising=False)
    monkeypatch.setattr(devices, "EVICTION_BYTES", 1024)
    devices.cache_evictor.cache_clear()
    yield
    devices.cache_evictor.cache_clear()


@pytest.mark.parametrize("label", ["gpu", "tpu"])
def test_the_cpu_is_never_measured_under_an_accelerators_name(monkeypatch, label):
    monkeypatch.setenv("KBENCH_DEVICE", label)
    with pytest.raises(MeasurementError, match=f"would say {label}, but JAX started on cpu"):
        devices.start()


def test_another_jax_than_the_recorded_one_fails(monkeypatch):
    monkeypatch.setenv("KBENCH_PINNED_JAX", "0.7.0")
    with pytest.raises(MeasurementError, match=r"would say JAX 0\.7\.0"):
        devices.start()


def test_too_few_devices_skip():
    with pytest.raises(Skip, match="needs 9 devices, and this machine has 8"):
        devices.start(9)


@pytest.mark.parametrize(
    ("label", "switch", "enabled"),
    [("cpu", "", False), ("cpu", "1", True), ("gpu", "", True), ("tpu", "0", False)],
)
def test_large_cases(monkeypatch, label, switch, enabled):
    monkeypatch.setenv("KBENCH_DEVICE", label)
    monkeypatch.setenv("KBENCH_LARGE", switch)
    assert devices.large_enabled() is enabled


def test_only_a_gpu_has_its_cache_evicted(monkeypatch):
    monkeypatch.setenv("KBENCH_DEVICE", "tpu")
    assert devices.cache_evictor() is None


def test_gpu_time_is_the_calls_own_launches(monkeypatch):
    """JAX's own profiler class runs here, over a stand-in for CUPTI."""
    launches = []
    cupti = SimpleNamespace(_cupti_init=launches.clear, _cupti_get_timings=lambda _: launches[:])
    monkeypatch.setattr(profiler, "mosaic_gpu_lib", SimpleNamespace(_mosaic_gpu_ext=cupti))
    monkeypatch.setenv("KBENCH_DEVICE", "gpu")
    evict = devices.cache_evictor()
    order = []

    def evictor():
        evict()
        order.append("evict")
        launches.append(("overwrite", 9.0))

    def call():
        order.append("call")
        launches.extend([("a", 0.25), ("b", 0.5)])

    with monkeypatch.context() as patch:
        patch.setattr(devices, "cache_evictor", lambda: evictor)
        assert device_time.on_device(call).sample() == pytest.approx(0.75e-3)
        assert order[:5] == ["call", "evict", "call", "evict", "call"]
        with pytest.raises(MeasurementError, match="no kernel launch"):
            device_time.on_device(lambda: None).sample()


def test_tpu_time_is_the_programs_on_the_first_chip():
    def plane(name, line, *picoseconds):
        events = " ".join(f"events {{ duration_ps: {ps} }}" for ps in picoseconds)
        return f'planes {{ name: "{name}" lines {{ name: "{line}" {events} }} }}'

    others = plane("/device:TPU:1", "XLA Modules", 10**9) + plane("/device:TPU:0", "XLA Ops", 10**9)
    ours = plane("/device:TPU:0", "XLA Modules", 2_000_000, 3_000_000)
    parse = jax.profiler.ProfileData.from_text_proto
    assert device_time.seconds_in_programs(parse(others + ours)) == pytest.approx(5e-6)
    with pytest.raises(MeasurementError, match="no program on the TPU"):
        device_time.seconds_in_programs(parse(others))


def test_a_trace_without_a_tpu_is_no_device_time(monkeypatch):
    monkeypatch.setenv("KBENCH_DEVICE", "tpu")
    with pytest.raises(MeasurementError, match="no program on the TPU"):
        device_time.on_device(lambda: None).sample()


def test_device_peak():
    gpu = SimpleNamespace(memory_stats=lambda: {"peak_bytes_in_use": 7, "bytes_in_use": 3})
    assert memory.device_peak_bytes(gpu) == 7
    with pytest.raises(Skip, match="reports no peak"):
        memory.device_peak_bytes(jax.devices()[0])
