"""Which device this machine has, from local files and NVIDIA's driver. No host is asked.

It needs only the standard library, since the Makefile runs it to choose JAX's plugin.
"""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

from ..errors import KbenchError
from . import cuda_driver

PLATFORMS = ("cpu", "gpu", "rocm", "tpu")  # "gpu" is NVIDIA's.
# JAX's name for each one's back end.
BACKENDS = {"cpu": "cpu", "gpu": "cuda", "rocm": "rocm", "tpu": "tpu"}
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
TPU_CHIP_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}
TURING = 7.5  # CUDA 13 has dropped every compute capability below it.
ROCM_EXTRA = "rocm7-local"
NVIDIA_FILES = ("dev/nvidia[0-9]*", "proc/driver/nvidia/gpus/*", "usr/lib/wsl/lib/libcuda.so.1")
# The variables that choose the device and JAX's plugin.
CHOOSING = ("KBENCH_DEVICE", "KBENCH_JAX_EXTRA", "JAX_PLATFORMS", "JAX_PLATFORM_NAME")
USE_THE_CPU = "or set KBENCH_DEVICE=cpu to measure the CPU"


@dataclasses.dataclass(frozen=True)
class Device:
    platform: str
    model: str = ""
    jax_extra: str = ""

    @property
    def count(self) -> int | None:
        """Of cards or chips, if that is known."""
        return sum(map(int, re.findall(r"(?:^|, )(\d+)x ", self.model))) or None

    @property
    def variables(self) -> dict[str, str]:
        """One host of a larger TPU slice would wait for the others for ever."""
        if self.platform != "tpu" or self.count not in TPU_CHIP_BOUNDS:
            return {}
        chips = TPU_CHIP_BOUNDS[self.count]
        return {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": chips}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _pci_devices(root: Path, vendor: str) -> list[Path]:
    return sorted(d for d in root.glob("sys/bus/pci/devices/*.0") if _read(d / "vendor") == vendor)


def counted(models: list[str]) -> str:
    """The first device's model comes first, since it is the one that is measured."""
    return ", ".join(f"{models.count(model)}x {model}" for model in dict.fromkeys(models))


def _tpus(root: Path) -> list[str]:
    ids = (_read(device / "device") for device in _pci_devices(root, GOOGLE))
    return [f"TPU {TPU_MODELS[id_]}" for id_ in ids if id_ in TPU_MODELS]


def _amd_gpus(root: Path) -> list[str]:
    nodes = sorted(root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"))
    versions = re.findall(r"^gfx_target_version ([1-9]\d*)", "\n".join(map(_read, nodes)), re.M)
    if not any(root.glob("opt/rocm*")):  # A desktop's graphics have such a node too.
        return []
    return [f"AMD gfx{n // 10**4}{n // 100 % 100:x}{n % 100:x}" for n in map(int, versions)]


def _shows_an_nvidia_card(environ: Mapping[str, str], root: Path) -> bool:
    if not re.match(r"\s*(\d|GPU-|MIG-)", environ.get("CUDA_VISIBLE_DEVICES", "0")):
        return False  # Such as "" or -1, which hide them all.
    cards = (_read(d / "class").startswith(DISPLAY_CLASS) for d in _pci_devices(root, NVIDIA))
    return any(cards) or any(any(root.glob(pattern)) for pattern in NVIDIA_FILES)


def _cuda_extra(driver: cuda_driver.Answer) -> str:
    if driver.cuda < 12:
        raise KbenchError(
            f"NVIDIA's driver is too old for JAX: it runs CUDA {driver.cuda}; "
            f"install driver 525 or newer, {USE_THE_CPU}"
        )
    return "cuda13" if driver.cuda >= 13 and driver.oldest_capability >= TURING else "cuda12"


def _of_jax(environ: Mapping[str, str]) -> str:
    """The back end that JAX's own variables make its default, if they name one."""
    return environ.get("JAX_PLATFORM_NAME") or environ.get("JAX_PLATFORMS", "").partition(",")[0]


def chosen_platform(environ: Mapping[str, str], root: Path = Path("/")) -> str:
    """The one that the variables name, if they do."""
    if chosen := environ.get("KBENCH_DEVICE"):
        if chosen not in PLATFORMS:
            raise KbenchError(f"KBENCH_DEVICE is {chosen!r}; it must be cpu, gpu, rocm or tpu")
        return chosen
    if (backend := _of_jax(environ)) == "gpu":  # To JAX, that is either maker's.
        return "rocm" if _amd_gpus(root) and not _shows_an_nvidia_card(environ, root) else "gpu"
    if backend and backend not in BACKENDS.values():
        raise KbenchError(
            f"JAX_PLATFORMS or JAX_PLATFORM_NAME chooses {backend!r}, "
            "and kbench measures only cpu, cuda, rocm and tpu"
        )
    return next((platform for platform in PLATFORMS if BACKENDS[platform] == backend), "")


def _platform(environ: Mapping[str, str], root: Path) -> str:
    if chosen := chosen_platform(environ, root):
        return chosen
    shown = {
        "tpu": _tpus(root),
        "gpu": _shows_an_nvidia_card(environ, root),
        "rocm": _amd_gpus(root),
    }
    return next((platform for platform, devices in shown.items() if devices), "cpu")


def models(platform: str, environ: Mapping[str, str], root: Path = Path("/")) -> list[str]:
    if platform == "gpu":
        return cuda_driver.ask(environ).names
    return _tpus(root) if platform == "tpu" else _amd_gpus(root)


def detect(environ: Mapping[str, str], root: Path = Path("/")) -> Device:
    """Returns the device to measure: KBENCH_DEVICE's, else JAX_PLATFORMS', else any accelerator."""
    platform, extra = _platform(environ, root), environ.get("KBENCH_JAX_EXTRA", "")
    if not re.fullmatch(r"[\w-]*", extra):
        raise KbenchError(f"KBENCH_JAX_EXTRA is {extra!r}; it must be one extra, such as cuda12")
    if platform == "cpu":
        return Device("cpu")
    if not (cards := models(platform, environ, root)) and not extra:
        missing = f"{platform} was asked for, but this machine shows no {platform.upper()}"
        if platform == "gpu":
            missing = f"NVIDIA's driver gives no GPU ({cuda_driver.ask(environ).error or 'none'})"
        raise KbenchError(
            f"{missing}; mend that, name JAX's plugin with KBENCH_JAX_EXTRA "
            f"(cuda12, cuda13 or tpu), {USE_THE_CPU}"
        )
    extra = extra or {"tpu": "tpu", "rocm": ROCM_EXTRA}.get(platform, "")
    return Device(
        platform, counted(cards) or "unknown", extra or _cuda_extra(cuda_driver.ask(environ))
    )


def confining(platform: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that make that platform JAX's default, where `environ` does not yet."""
    backend = BACKENDS[platform]
    wanted = {"JAX_PLATFORM_NAME": backend} if environ.get("JAX_PLATFORM_NAME") else {}
    if environ.get("JAX_PLATFORMS", "").partition(",")[0] != backend:
        wanted["JAX_PLATFORMS"] = ",".join(dict.fromkeys([backend, "cpu"]))
    return wanted


def insist(environ: Mapping[str, str], root: Path = Path("/")) -> dict[str, str]:
    """Returns the variables with which JAX fails if it cannot reach this machine's accelerator.

    Without them, a command that takes JAX as it is installed would measure the CPU.
    """
    if (platform := _platform(environ, root)) == "cpu":
        return {}
    wanted = Device(platform, counted(_tpus(root))).variables | {"KBENCH_DEVICE": platform}
    return {name: environ.get(name) or value for name, value in wanted.items()}
