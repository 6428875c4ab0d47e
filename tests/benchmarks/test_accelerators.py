"""What the harness does on a GPU or a TPU, against stand-ins for the device and its profiler."""

from types import SimpleNamespace

import jax
import pytest

from benchmarks.harness import Workload
from benchmarks.kernels.argreduce import Argmax
from kbench.harness import Skip, device_time, devices, memory
from kbench.harness.errors import MeasurementError
from kbench.peers.worker import contenders
from kbench.worker import evidence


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


def gpu_profile(**streams):
    """As XLA's tracer lays it out: a line for each stream. Events are (start, length) in µs."""
    lines = "".join(
        f'lines {{ name: "Stream #1({name})" '
        + " ".join(f"events {{ offset_ps: {a * 10**6} duration_ps: {n * 10**6} }}" for a, n in own)
        + "}"
        for name, own in streams.items()
    )
    host = 'planes { name: "/host:CPU" lines { events { duration_ps: 99000000 } } }'
    return jax.profiler.ProfileData.from_text_proto(
        f'{host} planes {{ name: "/device:GPU:0" {lines} }}'
    )


def test_gpu_time_spans_gaps_copies_and_memsets_in_any_order():
    profile = gpu_profile(Compute=[(20, 3), (12, 2)], MemcpyD2D=[(25, 5)], Memset=[(10, 1)])
    assert device_time.seconds_on_the_gpu(profile) == pytest.approx(20e-6)


def test_the_cache_is_emptied_before_the_trace_begins(monkeypatch):
    order = []
    monkeypatch.setenv("KBENCH_DEVICE", "gpu")
    monkeypatch.setattr(devices, "cache_evictor", lambda: lambda: order.append("evict"))
    monkeypatch.setattr(devices.cache_evictor, "cache_clear", bool, raising=False)
    with pytest.raises(MeasurementError, match="no work on the GPU"):  # JAX's real profiler.
        device_time.on_device(lambda: None).sample()
    monkeypatch.setattr(
        device_time, "_trace", lambda *_: order.append("trace") or gpu_profile(Compute=[(1, 7)])
    )
    order.clear()
    assert contenders.timed(lambda: None).sample() == pytest.approx(7e-6), "peers use it too"
    assert order == ["evict", "trace"]


def test_emptying_the_cache_writes_nothing(monkeypatch):
    monkeypatch.setenv("KBENCH_DEVICE", "gpu")
    with evidence.executables() as compiled:
        jax.clear_caches()
        devices.cache_evictor()
    memory = compiled[-1].get_compiled_memory_stats()
    assert (memory.argument_size_in_bytes, memory.output_size_in_bytes) == (1024, 4)


def test_nothing_starts_only_to_find_too_few_devices(monkeypatch):
    monkeypatch.setenv("KBENCH_DEVICE", "gpu")
    monkeypatch.setenv("KBENCH_DEVICE_MODEL", "1x NVIDIA H100")
    monkeypatch.setattr(jax, "devices", pytest.fail)
    with pytest.raises(Skip, match="needs 2 devices, and this machine has 1"):
        devices.start(2)


def test_rocm_has_its_own_name_and_no_mosaic(monkeypatch):
    client = SimpleNamespace(platform="gpu", platform_version="rocm 70000")
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(client=client)])
    monkeypatch.setenv("KBENCH_DEVICE", "rocm")
    assert (len(devices.start()), Workload.runnable("rocm")) == (1, ["xla"])
    monkeypatch.setenv("KBENCH_DEVICE", "gpu")
    with pytest.raises(MeasurementError, match="would say gpu, but JAX started on rocm"):
        devices.start()


def test_a_compile_time_holds_no_import():
    """The first compilation, which imports Pallas, is never a sample."""
    (workload,) = (x for x in Argmax.workloads if x.startswith("vocabulary_f32"))
    benchmark = Argmax()
    assert benchmark.sampler("time_compile", workload, "xla").is_warm
    assert "compiled" in vars(benchmark)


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
