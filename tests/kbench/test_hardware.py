import pytest

from kbench.errors import KbenchError
from kbench.system.hardware import Device, detect, insist
from kbench.system.labels import LabelRules
from tests.kbench.cuda import H100, L4, V100, driver

PCI = "sys/bus/pci/devices/0000:00:0{}.0/"
CARD = {PCI.format(4) + "vendor": "0x10de", PCI.format(4) + "class": "0x030200"}
TPUS = {
    PCI.format(n) + k: v for n in (4, 5) for k, v in [("vendor", "0x1ae0"), ("device", "0x0063")]
}
CLOUD_NETWORK_CARD = {PCI.format(3) + "vendor": "0x1ae0", PCI.format(3) + "device": "0x0042"}
AMD = {
    "sys/class/kfd/kfd/topology/nodes/0/properties": "gfx_target_version 0",
    "sys/class/kfd/kfd/topology/nodes/1/properties": "simd_count 4\ngfx_target_version 90010",
}


def on(root, files, **environ):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return detect(environ, root)


@pytest.mark.parametrize(
    ("files", "environ", "device"),
    [
        ({}, {}, Device("cpu")),
        (CLOUD_NETWORK_CARD, {}, Device("cpu")),
        (TPUS, {}, Device("tpu", "2x TPU v5e", "tpu")),
        (CARD, {"CUDA_VISIBLE_DEVICES": "-1"}, Device("cpu")),
        (CARD, {"CUDA_VISIBLE_DEVICES": ""}, Device("cpu")),
        (CARD, {"JAX_PLATFORMS": "cpu"}, Device("cpu")),
        (CARD, {"JAX_PLATFORMS": "cpu,cuda"}, Device("cpu")),
        (TPUS, {"JAX_PLATFORM_NAME": "cpu"}, Device("cpu")),
        (TPUS, {"JAX_PLATFORMS": "tpu,cpu"}, Device("tpu", "2x TPU v5e", "tpu")),
        (
            TPUS,
            {"JAX_PLATFORMS": "cpu", "KBENCH_DEVICE": "tpu"},
            Device("tpu", "2x TPU v5e", "tpu"),
        ),
        (AMD | {"opt/rocm/lib": ""}, {}, Device("rocm", "1x AMD gfx90a", "rocm7-local")),
        (AMD, {}, Device("cpu")),
        (CARD, {"KBENCH_DEVICE": "cpu"}, Device("cpu")),
    ],
)
def test_detection(tmp_path, files, environ, device):
    assert on(tmp_path, files, **environ) == device


@pytest.mark.parametrize(
    ("files", "environ", "message"),
    [
        (CARD, {"KBENCH_DEVICE": "tpu"}, "this machine shows no TPU"),
        ({}, {"JAX_PLATFORMS": "rocm"}, "this machine shows no ROCM"),
        ({}, {"JAX_PLATFORMS": "METAL"}, "chooses 'METAL'"),
        ({}, {"KBENCH_DEVICE": "cuda"}, "must be cpu, gpu, rocm or tpu"),
        ({}, {"KBENCH_JAX_EXTRA": "jax[tpu]"}, "must be one extra"),
        ({}, {"KBENCH_LARGE": "yes"}, "must be 0 or 1"),
    ],
)
def test_what_is_missing_is_said(tmp_path, files, environ, message):
    with pytest.raises(KbenchError, match=message):
        LabelRules().labels(on(tmp_path, files, **environ), environ)


@pytest.mark.parametrize(
    ("cards", "version", "extra"),
    [([H100], 13000, "cuda13"), ([H100], 12020, "cuda12"), ([H100, V100], 13000, "cuda12")],
)
def test_the_plugin_suits_the_driver_and_the_oldest_card(tmp_path, cards, version, extra):
    environ = driver(tmp_path, *cards, version=version)
    assert on(tmp_path, CARD, **environ).jax_extra == extra
    assert on(tmp_path, CARD, **environ, KBENCH_JAX_EXTRA="mine").jax_extra == "mine"


def test_cards_are_named_in_cudas_order_and_not_the_buses(tmp_path):
    environ = driver(tmp_path, H100, H100, L4)
    slowest_first = {"proc/driver/nvidia/gpus/0000:00:01.0/information": "Model: NVIDIA L4"}

    def model(visible):
        return on(tmp_path, slowest_first, **environ, CUDA_VISIBLE_DEVICES=visible).model

    assert model("0") == model("1") == "1x NVIDIA H100"
    assert model("2") == "1x NVIDIA L4"
    assert model("0,1,2") == "2x NVIDIA H100, 1x NVIDIA L4"
    assert model("2,0,1") == "1x NVIDIA L4, 2x NVIDIA H100"


def test_each_mig_profile_has_its_own_name(tmp_path):
    names = [f"NVIDIA A100-SXM4-40GB MIG {profile}" for profile in ("1g.5gb", "3g.20gb")]
    environ = driver(tmp_path, *((name, 8, 0) for name in names))
    found = [on(tmp_path, CARD, **environ, CUDA_VISIBLE_DEVICES=f"MIG-{i}") for i in (0, 1)]
    assert [(x.model, x.count) for x in found] == [(f"1x {name}", 1) for name in names]


@pytest.mark.parametrize(
    ("files", "environ"),
    [
        ({"dev/nvidia0": ""}, {}),
        ({"usr/lib/wsl/lib/libcuda.so.1": ""}, {}),
        ({}, {"KBENCH_DEVICE": "gpu"}),
        ({}, {"JAX_PLATFORMS": "cuda"}),
    ],
)
def test_a_gpu_is_found_in_a_container_and_under_wsl(tmp_path, files, environ):
    found = on(tmp_path, files, **environ, **driver(tmp_path, L4))
    assert found == Device("gpu", "1x NVIDIA L4", "cuda13")


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"status": 803}, "SYSTEM_DRIVER_MISMATCH"), ({"version": 11040}, "too old for JAX")],
)
def test_a_driver_that_cannot_serve_stops_the_run(tmp_path, fault, message):
    with pytest.raises(KbenchError, match=message):
        on(tmp_path, CARD, **driver(tmp_path, H100, **fault))


def test_a_driver_that_does_not_load(tmp_path):
    (tmp_path / "libcuda.so.1").write_text("not a library")
    environ = {"LD_LIBRARY_PATH": str(tmp_path)}
    with pytest.raises(KbenchError, match=r"gives no GPU \(OSError: .*libcuda"):
        on(tmp_path, CARD, **environ)
    named = on(tmp_path, CARD, **environ, KBENCH_JAX_EXTRA="cuda12")
    assert named == Device("gpu", "unknown", "cuda12")


def test_labels_hold_what_moves_a_number():
    moving = {"XLA_FLAGS": "--a", "JAX_NUM_CPU_DEVICES": "8", "NVIDIA_TF32_OVERRIDE": "0"}
    moving |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "OMP_PROC_BIND": "true"}
    idle = {"HOME": "/y", "JAX_X": "", "CUDA_VISIBLE_DEVICES": "3", "JAX_PLATFORMS": "cuda"}
    labels = LabelRules().labels(Device("gpu", "1x H100"), moving | idle)
    assert labels.pop("KBENCH_SETTINGS")
    assert labels == {"KBENCH_DEVICE": "gpu", "KBENCH_DEVICE_MODEL": "1x H100", **moving}


def test_long_settings_are_recorded_whole_in_short_pieces():
    flags = " ".join(f"--xla_flag_{i}=true" for i in range(40))
    labels = LabelRules().labels(Device("cpu"), {"XLA_FLAGS": flags})
    assert " ".join(v for k, v in labels.items() if "XLA_FLAGS" in k) == flags
    assert max(len(f"env-{name}-{value}") for name, value in labels.items()) < 255


def test_one_host_of_a_tpu_slice_starts_alone(tmp_path):
    alone = {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,2,1"}
    assert on(tmp_path, TPUS).variables == alone
    assert insist({}, tmp_path) == alone | {"KBENCH_DEVICE": "tpu"}
    assert insist({"TPU_PROCESS_BOUNDS": "2,1,1"}, tmp_path)["TPU_PROCESS_BOUNDS"] == "2,1,1"
    assert insist({"KBENCH_DEVICE": "cpu"}, tmp_path) == {}
