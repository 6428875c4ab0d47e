"""How a block's threads lie over a tile, and move it to and from memory."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from kernellib.backends.gpu.target import IS_OLDEST, plgpu, require_small

THREADS = 128  # In a block: one warpgroup.
_WARP = 32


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
    if IS_OLDEST:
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
