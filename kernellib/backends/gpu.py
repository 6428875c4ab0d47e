"""What the Mosaic GPU kernels share: which JAX and GPU they need, their launch, and their tiles.

Mosaic GPU's names change with each JAX release. Take `plgpu` from here, and touch none of its names
before `require` has passed.
"""

import dataclasses
import functools
import importlib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.backend import get_default_device
from jax.typing import DTypeLike

from kernellib.backends.errors import UnsupportedError
from kernellib.backends.options import KernelOptions

OLDEST_JAX = (0, 11, 2)
_IS_OLDEST = jax.__version_info__ < (0, 12)
AMPERE, HOPPER, BLACKWELL = 8, 9, 10
THREADS = 128  # In a block: one warpgroup.
BUSY_BLOCKS = 4 * 132  # Enough to hide memory latency on each of an H100's cores.
_WARP = 32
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


class Tiled(NamedTuple):
    """An axis of a grid that covers `extent` in tiles of `size`, which is no larger."""

    extent: int
    size: int


def window(index: jax.Array, size: int, extent: int) -> jax.Array:
    """Where tile `index` starts. One that would overrun steps back over its neighbour instead."""
    return lax.min(index * size, np.int32(extent - size))


def repeat(count: int | jax.Array, step: Callable[[jax.Array], None]) -> None:
    if isinstance(count, int) and count == 1:
        step(jnp.int32(0))
    else:
        lax.fori_loop(jnp.int32(0), jnp.int32(count), lambda index, _: step(index), None)


def _unravel(index: jax.Array, sizes: Sequence[Any]) -> list[jax.Array]:
    indices = []
    for size in reversed(sizes):
        indices.append(lax.rem(index, jnp.int32(size)))
        index = lax.div(index, jnp.int32(size))
    return indices[::-1]


def launch(
    body: Callable[..., None],
    *,
    name: str,
    grid: tuple[int | Tiled, ...],
    options: KernelOptions,
    out_type: Any = (),
    **compiler_params: Any,
) -> Callable[..., Any]:
    """A kernel that calls `body(starts, *refs)` for every tile of `grid`, last axis fastest.

    Plain loads and stores have no mask, so a ragged last tile overlaps the one before it. One block
    takes both, and no two blocks write the same place. In the interpreter, a race or an access out
    of bounds raises an exception.
    """
    axes = [axis if isinstance(axis, Tiled) else Tiled(axis, 1) for axis in grid]
    blocks = [extent // size for extent, size in axes]

    def kernel(*refs: Any) -> None:
        # The launch is flat, because CUDA allows only 65,535 blocks along its other axes.
        block = _unravel(lax.axis_index("block"), blocks)
        shares: list[Any] = [
            1 + (index == count - 1).astype(np.int32) if extent % size else 1
            for index, count, (extent, size) in zip(block, blocks, axes, strict=True)
        ]

        def visit(turn: jax.Array) -> None:
            places = zip(block, _unravel(turn, shares), axes, strict=True)
            body([window(index + extra, a.size, a.extent) for index, extra, a in places], *refs)

        repeat(math.prod(shares), visit)

    on_race = {} if _IS_OLDEST else {"on_race": "raise"}  # The oldest only prints a race.
    checked = plgpu.InterpretGPUParams(detect_races=True, **on_race)
    return plgpu.kernel(
        kernel,
        out_type=out_type,
        grid=(math.prod(blocks),),
        grid_names=("block",),
        kernel_name=name,
        interpret=checked if options.interpret else None,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup, **compiler_params
        ),
    )


def floor_power_of_two(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)


def vector_length(dtype: DTypeLike, *extents: int) -> int:
    """The most elements, up to 16 bytes, that stay aligned at every multiple of the extents."""
    return math.gcd(16 // np.dtype(dtype).itemsize, *extents)


@dataclasses.dataclass(frozen=True)
class Threads:
    """A block's threads spread over a matrix, each holding `vector` neighbours in one row.

    Where `rows * columns` is less than the block, the spare threads repeat the others' work.
    """

    rows: int
    columns: int
    vector: int

    @classmethod
    def covering(cls, rows: int, columns: int, vector: int, widest: int = THREADS) -> "Threads":
        """As many threads as fit in the matrix; more than `widest` across only for want of rows."""
        across = floor_power_of_two(columns // vector)
        down = min(floor_power_of_two(rows), THREADS // min(across, widest))
        return cls(down, min(across, THREADS // down), vector)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns * self.vector

    def require_busy(self, array: jax.Array) -> None:
        if self.rows * self.columns < _WARP:
            require_small(array, f"the shape {array.shape} would leave most threads idle")

    @functools.cached_property
    def layout(self) -> Any:
        """For tiles of shape `[rows, columns * vector]`, or multiples of it."""
        return self._layout(lambda down, across: (down, across * self.vector), (-5, -4), (-3, -2))

    @functools.cached_property
    def split_layout(self) -> Any:
        """For tiles of shape `[rows, columns, vector]`, whose last axis lies within a thread."""
        return self._layout(lambda down, across: (down, across, self.vector), (-7, -6), (-4, -3))

    def _layout(
        self,
        tile: Callable[[int, int], tuple[int, ...]],
        warp_dims: tuple[int, int],
        lane_dims: tuple[int, int],
    ) -> Any:
        from jax.experimental.mosaic.gpu import TiledLayout

        across = min(self.columns, _WARP)
        down = min(self.rows, _WARP // across)
        warps = self.rows * self.columns // (down * across)

        def spare(times: int) -> tuple[Any, ...]:
            return (plgpu.Replicated(times),) if times > 1 else ()

        # Only the canonical form is accepted, and only Mosaic GPU knows its rules.
        tiled = TiledLayout(
            plgpu.Tiling((tile(self.rows, self.columns), tile(down, across), (self.vector,))),
            warp_dims=(*spare(THREADS // _WARP // warps), *warp_dims),
            lane_dims=(*spare(_WARP // (down * across)), *lane_dims),
            vector_dim=-1,
            _check_canonical=False,
        ).canonicalize()
        return plgpu.Layout.TILED(tiled.tiling, tiled.warp_dims, tiled.lane_dims, tiled.vector_dim)


def load(ref: Any, layout: Any) -> jax.Array:
    # `optimized` asks for a proof about shared memory's banks, which global memory lacks.
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Any, value: jax.Array) -> None:
    if _IS_OLDEST:
        ref[...] = value
    else:
        plgpu.store(ref, value, optimized=False)


def spread(
    part: jax.Array, shape: tuple[int, ...], axes: tuple[int, ...], layout: Any
) -> jax.Array:
    """Repeats `part`, which lies along `axes`, until it fills `shape`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(part, shape, axes), layout)


def iota(shape: tuple[int, ...], axis: int, layout: Any) -> jax.Array:
    return plgpu.layout_cast(lax.broadcasted_iota(np.int32, shape, axis), layout)
