"""Which JAX and GPU the kernels need, and what they decline."""

import importlib
import re
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_default_device
from jax.typing import DTypeLike

from kernellib.backends.errors import UnsupportedError
from kernellib.backends.options import KernelOptions

OLDEST_JAX = (0, 11, 2)
IS_OLDEST = jax.__version_info__ < (0, 12)
AMPERE, HOPPER, BLACKWELL = 8, 9, 10
BUSY_BLOCKS = 4 * 132  # Enough to hide memory latency on each of an H100's cores.
_SMALL_ARRAY = 2**16  # Up to this many elements, a launch costs more than any poor tiling.
_HOPPER_NAMES = r"\b(G?H[128]00|H20)\b"

# Older releases cannot even import it without packages that JAX does not install.
plgpu: Any = None
if jax.__version_info__ >= OLDEST_JAX:
    plgpu = importlib.import_module("jax.experimental.pallas.mosaic_gpu")


def generation() -> int:
    """The major compute capability of the GPU that the program being traced is meant for."""
    default = get_default_device()
    target = jax.sharding.get_abstract_mesh().abstract_device or default
    if target.platform == "cpu":
        try:
            target = jax.local_devices(backend="cuda")[0]
        except RuntimeError:
            return HOPPER  # An export, with no GPU named: Mosaic GPU assumes the same.
    if target.device_kind != default.device_kind:
        # Mosaic GPU takes any GPU but the default one for a Hopper, whose code others cannot run.
        if re.search(_HOPPER_NAMES, target.device_kind):
            return HOPPER
        raise UnsupportedError(f"{target.device_kind} is neither a Hopper nor the default device")
    capability = re.fullmatch(r"(\d+)\.\d+", str(getattr(default, "compute_capability", "")))
    if capability is None:
        raise UnsupportedError(f"{default.device_kind} is not an NVIDIA GPU")
    return int(capability[1])


def require(
    options: KernelOptions,
    *arrays: jax.Array,
    generations: tuple[int, ...] = (AMPERE, HOPPER, BLACKWELL),
) -> None:
    """Declines unless this JAX and the target GPU can run a kernel on these arrays."""
    if jax.__version_info__ < OLDEST_JAX:
        oldest = ".".join(map(str, OLDEST_JAX))
        raise UnsupportedError(f"it needs JAX {oldest} or newer, and this is {jax.__version__}")
    if not options.interpret and (found := generation()) not in generations:
        needed = " or ".join(f"{major}.x" for major in generations)
        raise UnsupportedError(f"it needs compute capability {needed}, and the GPU has {found}.x")
    # Mosaic GPU computes the offsets within a tile in 32 bits.
    if any(array.size >= 2**31 for array in arrays):
        raise UnsupportedError("an array has 2**31 elements or more")


def require_dtype(name: str, dtype: DTypeLike, served: tuple[str, ...]) -> None:
    if np.dtype(dtype).name not in served:
        raise UnsupportedError(f"{name} is {np.dtype(dtype)}, and it serves {', '.join(served)}")


def require_small(array: jax.Array, drawback: str) -> None:
    """Leaves to XLA a call that the kernel does badly, unless it is too small for that to show."""
    if array.size > _SMALL_ARRAY:
        raise UnsupportedError(drawback)


def tile_sizes(options: KernelOptions, **defaults: int) -> dict[str, int]:
    sizes = options.tile_sizes(**defaults)
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"tiles[{name!r}] is {size}, but it must be positive")
    return sizes
