"""Which device this machine has, from local files alone: no driver is loaded, no host is asked."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path

from .errors import KbenchError

NVIDIA, GOOGLE = "0x10de", "0x1ae0"
DISPLAY_CLASS = "0x03"
TPU_MODELS = {
    "0x0027": "v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
    "0x007c": "8t",
    "0x0083": "8i",
}
# The oldest NVIDIA driver that each of JAX's CUDA plugins runs on, newest first.
CUDA_EXTRAS = ((580, "cuda13"), (525, "cuda12"))
USE_THE_CPU = "or set KBENCH_DEVICE=cpu to measure the CPU"


@dataclasses.dataclass(frozen=True)
class Device:
    platform: str
    model: str = ""
    jax_extra: str = ""


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _pci_devices(root: Path, vendor: str) -> list[Path]:
    return sorted(d for d in root.glob("sys/bus/pci/devices/*.0") if _read(d / "vendor") == vendor)


def _counted(models: list[str]) -> str:
    return ", ".join(f"{models.count(model)}x {model}" for model in sorted(set(models)))


def _tpus(root: Path) -> list[str]:
    ids = (_read(device / "device") for device in _pci_devices(root, GOOGLE))
    return [f"TPU {TPU_MODELS[id_]}" for id_ in ids if id_ in TPU_MODELS]


def _gpus(root: Path) -> list[str]:
    files = sorted(root.glob("proc/driver/nvidia/gpus/*/information"))
    if models := re.findall(r"^Model:\s*(.+)$", "\n".join(map(_read, files)), re.MULTILINE):
        return models
    cards = [d for d in _pci_devices(root, NVIDIA) if _read(d / "class").startswith(DISPLAY_CLASS)]
    nodes = root.glob("dev/nvidia[0-9]*")
    return [f"NVIDIA {_read(card / 'device')}" for card in cards] or ["NVIDIA GPU" for _ in nodes]


def _cuda_extra(root: Path) -> str:
    found = re.search(r"\s(\d{3,})\.\d+", _read(root / "proc/driver/nvidia/version"))
    if not found:
        raise KbenchError(
            "no NVIDIA driver is loaded; install one, or name JAX's plugin with "
            f"KBENCH_JAX_EXTRA (cuda12 or cuda13), {USE_THE_CPU}"
        )
    for oldest, extra in CUDA_EXTRAS:
        if int(found[1]) >= oldest:
            return extra
    raise KbenchError(
        f"NVIDIA driver {found[1]} is too old for JAX; install {oldest} or newer, {USE_THE_CPU}"
    )


def detect(environ: Mapping[str, str] = os.environ, root: Path = Path("/")) -> Device:
    """The device to measure: the one that KBENCH_DEVICE names, or else any accelerator."""
    platform, extra = environ.get("KBENCH_DEVICE", ""), environ.get("KBENCH_JAX_EXTRA", "")
    if platform not in ("", "cpu", "gpu", "tpu"):
        raise KbenchError(f"KBENCH_DEVICE is {platform!r}; it must be cpu, gpu or tpu")
    if not re.fullmatch(r"[\w-]*", extra):
        raise KbenchError(f"KBENCH_JAX_EXTRA is {extra!r}; it must be one extra, such as cuda12")
    models = {"tpu": _tpus(root), "gpu": _gpus(root)}
    platform = platform or next((kind for kind, found in models.items() if found), "cpu")
    if platform == "cpu":
        return Device("cpu")
    if not models[platform] and not extra:
        raise KbenchError(
            f"KBENCH_DEVICE is {platform}, but this machine shows no {platform.upper()}; "
            "if it has one, also name JAX's plugin with KBENCH_JAX_EXTRA (cuda12, cuda13 or tpu)"
        )
    extra = extra or ("tpu" if platform == "tpu" else _cuda_extra(root))
    return Device(platform, _counted(models[platform]) or "unknown", extra)
