"""What `kbench check` finds of NVIDIA's software before it starts JAX, with each remedy."""

import subprocess
import sys
from collections.abc import Mapping

from ..system import cuda_driver, cuda_toolkit, hardware

INSTALL_A_TOOLKIT = (
    "run `pip install nvidia-cuda-nvcc` (for CUDA 12, nvidia-cuda-nvcc-cu12), "
    "or set CUDA_ROOT to the folder above a toolkit's bin"
)


def _driver(environ: Mapping[str, str]) -> str:
    driver = cuda_driver.ask(environ)
    if not driver.names:
        return (
            f"MISSING ({driver.error or 'it gives no GPU'}); install NVIDIA's driver, "
            "and start a container with its GPUs, as by `docker run --gpus all`"
        )
    found = f"runs CUDA {driver.cuda}, on {hardware.counted(driver.names)}"
    return found if driver.cuda >= 12 else f"TOO OLD: it {found}; install driver 525 or newer"


def _release(ptxas: str) -> str:
    try:
        about = subprocess.check_output([ptxas, "--version"], text=True, timeout=30)
    except (OSError, subprocess.SubprocessError) as error:
        return f"MISSING ({error}); {INSTALL_A_TOOLKIT}"
    return next((line for line in about.splitlines() if "release" in line), ptxas)


def of_nvidia(environ: Mapping[str, str]) -> dict[str, str]:
    root = cuda_toolkit.root(environ, sys.path)
    return {
        "Driver": _driver(environ),
        "CUDA root": str(root or f"MISSING; {INSTALL_A_TOOLKIT}"),
        "ptxas": _release(str(root / cuda_toolkit.PTXAS)) if root else "MISSING, with the toolkit",
    }
