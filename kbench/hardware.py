"""Which device this machine has, from local files: no driver is loaded, and no host is asked.

It needs only the standard library, since the Makefile runs it to choose JAX's plugin.
"""

import dataclasses
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from .errors import KbenchError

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
# The oldest NVIDIA driver that each of JAX's CUDA plugins runs on, newest first.
CUDA_EXTRAS = ((580, "cuda13"), (525, "cuda12"))
# CUDA 13 has dropped Maxwell, Pascal and Volta.
BEFORE_TURING = re.compile(
    r"\b(G?[VP]100S?|P40?|M[46]0?|TITAN (V|Xp?)|GTX (9\d\d|10\d0)|Quadro [MP]\d+)\b"
)
ROCM_EXTRA = "rocm7-local"
WSL_SMI = "usr/lib/wsl/lib/nvidia-smi"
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


def _counted(models: list[str]) -> str:
    return ", ".join(f"{models.count(model)}x {model}" for model in sorted(set(models)))


def _tpus(root: Path) -> list[str]:
    ids = (_read(device / "device") for device in _pci_devices(root, GOOGLE))
    return [f"TPU {TPU_MODELS[id_]}" for id_ in ids if id_ in TPU_MODELS]


def _amd_gpus(root: Path) -> list[str]:
    nodes = sorted(root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"))
    versions = re.findall(r"^gfx_target_version ([1-9]\d*)", "\n".join(map(_read, nodes)), re.M)
    if not any(root.glob("opt/rocm*")):  # A desktop's graphics have such a node too.
        return []
    return [f"AMD gfx{x // 10**4}{x // 100 % 100:x}{x % 100:x}" for x in map(int, versions)]


def _under_wsl(root: Path) -> list[list[str]]:
    """Each card's name, UUID and driver. WSL2 shows none of them in its files."""
    if not ((root / "dev/dxg").exists() and (root / WSL_SMI).exists()):
        return []
    query = "--query-gpu=name,uuid,driver_version", "--format=csv,noheader"
    listed = subprocess.run([root / WSL_SMI, *query], capture_output=True, text=True).stdout
    return [line.split(", ") for line in listed.splitlines() if line.count(", ") == 2]


def _nvidia_cards(root: Path) -> list[tuple[str, str]]:
    """Each one's model and UUID."""
    texts = map(_read, sorted(root.glob("proc/driver/nvidia/gpus/*/information")))
    fields = [dict(re.findall(r"^([\w ]+):\s*(.+)$", text, re.MULTILINE)) for text in texts]
    if named := [(x["Model"], x.get("GPU UUID", "")) for x in fields if "Model" in x]:
        return named
    cards = [d for d in _pci_devices(root, NVIDIA) if _read(d / "class").startswith(DISPLAY_CLASS)]
    return (
        [(name, uuid) for name, uuid, _ in _under_wsl(root)]
        or [(f"NVIDIA {_read(card / 'device')}", "") for card in cards]
        or [("NVIDIA GPU", "") for _ in root.glob("dev/nvidia[0-9]*")]
    )


def _visible(cards: list[tuple[str, str]], listed: str | None) -> list[str]:
    """Which of several equal cards a scheduler hands out makes no difference to a result."""
    if listed is None or not cards:
        return [model for model, _ in cards]
    found = []
    for entry in map(str.strip, listed.split(",")):
        if entry.startswith("MIG-"):
            found.append(f"{cards[0][0]} (MIG)")
        elif entry.startswith("GPU-"):
            found.append(next((x for x, uuid in cards if uuid.startswith(entry)), cards[0][0]))
        elif entry.isdecimal() and int(entry) < len(cards):
            found.append(cards[int(entry)][0])
        else:
            break  # As CUDA does.
    return found


def _cuda_extra(root: Path, models: list[str]) -> str:
    text = _read(root / "proc/driver/nvidia/version") or repr(_under_wsl(root))
    found = re.search(r"[\s'](\d{3,})\.\d+", text)
    if not found:
        raise KbenchError(
            "no NVIDIA driver is loaded; install one, or name JAX's plugin with "
            f"KBENCH_JAX_EXTRA (cuda12 or cuda13), {USE_THE_CPU}"
        )
    for oldest, extra in CUDA_EXTRAS[any(map(BEFORE_TURING.search, models)) :]:
        if int(found[1]) >= oldest:
            return extra
    raise KbenchError(
        f"NVIDIA driver {found[1]} is too old for JAX; install {oldest} or newer, {USE_THE_CPU}"
    )


def _found(environ: Mapping[str, str], root: Path) -> tuple[str, list[str]]:
    platform = environ.get("KBENCH_DEVICE", "")
    if platform not in ("", *PLATFORMS):
        raise KbenchError(f"KBENCH_DEVICE is {platform!r}; it must be cpu, gpu, rocm or tpu")
    if platform == "cpu":
        return platform, []
    models = {
        "tpu": _tpus(root),
        "gpu": _visible(_nvidia_cards(root), environ.get("CUDA_VISIBLE_DEVICES")),
        "rocm": _amd_gpus(root),
    }
    platform = platform or next((kind for kind, found in models.items() if found), "cpu")
    return platform, models.get(platform, [])


def detect(environ: Mapping[str, str] = os.environ, root: Path = Path("/")) -> Device:
    """The device to measure: the one that KBENCH_DEVICE names, or else any accelerator."""
    (platform, models), extra = _found(environ, root), environ.get("KBENCH_JAX_EXTRA", "")
    if not re.fullmatch(r"[\w-]*", extra):
        raise KbenchError(f"KBENCH_JAX_EXTRA is {extra!r}; it must be one extra, such as cuda12")
    if platform == "cpu":
        return Device("cpu")
    if not models and not extra:
        raise KbenchError(
            f"KBENCH_DEVICE is {platform}, but this machine shows no {platform.upper()}; "
            "if it has one, also name JAX's plugin with KBENCH_JAX_EXTRA (cuda12, cuda13 or tpu)"
        )
    extra = extra or {"tpu": "tpu", "rocm": ROCM_EXTRA}.get(platform) or _cuda_extra(root, models)
    return Device(platform, _counted(models) or "unknown", extra)


def insist(environ: Mapping[str, str] = os.environ, root: Path = Path("/")) -> dict[str, str]:
    """For a command that takes JAX as it is installed: the variables with which it fails, and
    does not measure the CPU, if JAX cannot reach this machine's accelerator."""
    platform, models = _found(environ, root)
    if platform == "cpu":
        return {}
    wanted = Device(platform, _counted(models)).variables | {"KBENCH_DEVICE": platform}
    return {name: environ.get(name) or value for name, value in wanted.items()}


if __name__ == "__main__":
    try:
        print(f"jax[{extra}]" if (extra := detect().jax_extra) else "jax")
    except KbenchError as error:
        sys.exit(f"kbench: {error}")
