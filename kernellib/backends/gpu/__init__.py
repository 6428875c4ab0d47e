"""What the Mosaic GPU kernels share: which JAX and GPU they need, their launch, and their tiles.

Mosaic GPU's names change with each JAX release. Take `plgpu` from here, and touch none of its names
before `require` has passed.
"""

from kernellib.backends.gpu.grid import WARPGROUP, Tiled, launch, repeat, window
from kernellib.backends.gpu.target import (
    BUSY_BLOCKS,
    HOPPER,
    OLDEST_JAX,
    generation,
    plgpu,
    require,
    require_dtype,
    require_small,
    tile_sizes,
)
from kernellib.backends.gpu.threads import (
    THREADS,
    Threads,
    floor_power_of_two,
    iota,
    load,
    spread,
    store,
    vector_length,
)

__all__ = [
    "BUSY_BLOCKS",
    "HOPPER",
    "OLDEST_JAX",
    "THREADS",
    "WARPGROUP",
    "Threads",
    "Tiled",
    "floor_power_of_two",
    "generation",
    "iota",
    "launch",
    "load",
    "plgpu",
    "repeat",
    "require",
    "require_dtype",
    "require_small",
    "spread",
    "store",
    "tile_sizes",
    "vector_length",
    "window",
]
