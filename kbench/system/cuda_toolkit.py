"""Where CUDA's assembler is, without which no kernel compiles for an NVIDIA GPU."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

VARIABLE, PTXAS = "CUDA_ROOT", "bin/ptxas"
OF_WHEELS = "nvidia/cu13", "nvidia/cuda_nvcc"
USUAL = "/usr/local/cuda"


def root(environ: Mapping[str, str], package_folders: Sequence[str]) -> Path | None:
    """Returns CUDA_ROOT, or else the first toolkit that has the assembler.

    Left to itself, JAX takes the text "None" for it where NVIDIA's library wheels are installed
    without nvidia-cuda-nvcc.
    """
    if chosen := environ.get(VARIABLE):
        return Path(chosen)
    places = [Path(folder, wheel) for wheel in OF_WHEELS for folder in package_folders]
    places += [Path(environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if environ.get(name)]
    if on_the_path := shutil.which("ptxas", path=environ.get("PATH")):
        places.append(Path(on_the_path).resolve().parents[1])
    return next((x.absolute() for x in (*places, Path(USUAL)) if (x / PTXAS).exists()), None)


def variables(environ: Mapping[str, str], package_folders: Sequence[str]) -> dict[str, str]:
    """Returns those that lead JAX to the toolkit. It reads them as it is imported."""
    found = root(environ, package_folders)
    return {VARIABLE: str(found)} if found else {}
