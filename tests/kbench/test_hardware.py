import pytest

from kbench import settings
from kbench.errors import KbenchError
from kbench.hardware import Device, detect, insist

PCI = "sys/bus/pci/devices/0000:00:0{}.0/"
CARD = {PCI.format(4) + "vendor": "0x10de", PCI.format(4) + "class": "0x030200"}
TPUS = {
    PCI.format(n) + k: v for n in (4, 5) for k, v in [("vendor", "0x1ae0"), ("device", "0x0063")]
}
CLOUD_NETWORK_CARD = {PCI.format(3) + "vendor": "0x1ae0", PCI.format(3) + "device": "0x0042"}


def gpu(driver, model="NVIDIA H100"):
    return CARD | {
        "proc/driver/nvidia/gpus/0000:00:04.0/information": f"Model: \t\t {model}\nIRQ: 11",
        "proc/driver/nvidia/version": f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}",
    }


TWO_KINDS = gpu("580.65.06") | {
    "proc/driver/nvidia/gpus/0000:00:05.0/information": "Model: NVIDIA H100\nGPU UUID: GPU-5a",
    "proc/driver/nvidia/gpus/0000:00:06.0/information": "Model: NVIDIA L4\nGPU UUID: GPU-6b7",
}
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
        (gpu("580.65.06"), {}, Device("gpu", "1x NVIDIA H100", "cuda13")),
        (gpu("535.104.05"), {}, Device("gpu", "1x NVIDIA H100", "cuda12")),
        (
            gpu("580.65.06"),
            {"KBENCH_JAX_EXTRA": "cuda12"},
            Device("gpu", "1x NVIDIA H100", "cuda12"),
        ),
        (gpu("580.65.06", "Tesla V100-SXM2"), {}, Device("gpu", "1x Tesla V100-SXM2", "cuda12")),
        (TWO_KINDS, {"CUDA_VISIBLE_DEVICES": "0"}, Device("gpu", "1x NVIDIA H100", "cuda13")),
        (TWO_KINDS, {"CUDA_VISIBLE_DEVICES": "1"}, Device("gpu", "1x NVIDIA H100", "cuda13")),
        (TWO_KINDS, {"CUDA_VISIBLE_DEVICES": "GPU-6b"}, Device("gpu", "1x NVIDIA L4", "cuda13")),
        (TWO_KINDS, {"CUDA_VISIBLE_DEVICES": "-1"}, Device("cpu")),
        (AMD | {"opt/rocm/lib": ""}, {}, Device("rocm", "1x AMD gfx90a", "rocm7-local")),
        (AMD, {}, Device("cpu")),
        (CARD, {"KBENCH_DEVICE": "cpu"}, Device("cpu")),
        (
            {},
            {"KBENCH_DEVICE": "gpu", "KBENCH_JAX_EXTRA": "cuda12"},
            Device("gpu", "unknown", "cuda12"),
        ),
    ],
)
def test_detection(tmp_path, files, environ, device):
    assert on(tmp_path, files, **environ) == device


@pytest.mark.parametrize(
    ("files", "environ", "message"),
    [
        (CARD, {}, "no NVIDIA driver is loaded"),
        ({"dev/nvidia0": ""}, {}, "no NVIDIA driver is loaded"),
        (gpu("470.57.02"), {}, "driver 470 is too old"),
        (TPUS, {"KBENCH_DEVICE": "gpu"}, "this machine shows no GPU"),
        ({}, {"KBENCH_DEVICE": "cuda"}, "must be cpu, gpu, rocm or tpu"),
        ({}, {"KBENCH_JAX_EXTRA": "jax[tpu]"}, "must be one extra"),
        ({}, {"KBENCH_LARGE": "yes"}, "must be 0 or 1"),
    ],
)
def test_what_is_missing_is_said(tmp_path, files, environ, message):
    with pytest.raises(KbenchError, match=message):
        settings.labels(on(tmp_path, files, **environ), environ)


def test_labels_hold_what_moves_a_number():
    environ = {"XLA_FLAGS": "--a", "JAX_COMPILATION_CACHE_DIR": "/x", "HOME": "/y", "JAX_X": ""}
    environ |= {"CUDA_VISIBLE_DEVICES": "3"}
    labels = settings.labels(Device("gpu", "1x H100"), environ)
    assert labels.pop("KBENCH_SETTINGS")
    assert labels == {"KBENCH_DEVICE": "gpu", "KBENCH_DEVICE_MODEL": "1x H100", "XLA_FLAGS": "--a"}


def test_long_settings_are_recorded_whole_in_short_pieces():
    flags = " ".join(f"--xla_flag_{i}=true" for i in range(40))
    labels = settings.labels(Device("cpu"), {"XLA_FLAGS": flags})
    assert " ".join(v for k, v in labels.items() if "XLA_FLAGS" in k) == flags
    assert max(len(f"env-{name}-{value}") for name, value in labels.items()) < 255


def test_a_gpu_under_wsl_is_found(tmp_path):
    smi = "usr/lib/wsl/lib/nvidia-smi"
    on(tmp_path, {smi: "#!/bin/sh\necho 'NVIDIA RTX 4090, GPU-1, 560.94'"})
    (tmp_path / smi).chmod(0o755)
    assert on(tmp_path, {"dev/dxg": ""}) == Device("gpu", "1x NVIDIA RTX 4090", "cuda12")


def test_one_host_of_a_tpu_slice_starts_alone(tmp_path):
    alone = {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,2,1"}
    assert on(tmp_path, TPUS).variables == alone
    assert insist({}, tmp_path) == alone | {"KBENCH_DEVICE": "tpu"}
    assert insist({"TPU_PROCESS_BOUNDS": "2,1,1"}, tmp_path)["TPU_PROCESS_BOUNDS"] == "2,1,1"
    assert insist({"KBENCH_DEVICE": "cpu"}, tmp_path) == {}
