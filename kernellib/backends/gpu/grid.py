"""Launches a kernel over a grid of tiles."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellib.backends.errors import UnsupportedError
from kernellib.backends.gpu.target import IS_OLDEST, plgpu
from kernellib.backends.options import KernelOptions

WARPGROUP = "warpgroup"  # The axis of a block that has several.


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
    warpgroups: int = 1,
    **compiler_params: Any,
) -> Callable[..., Any]:
    """A kernel that calls `body(starts, *refs)` for every tile of `grid`, last axis fastest.

    Plain loads and stores have no mask, so a ragged last tile overlaps the one before it. One block
    takes both, and no two blocks write the same place. In the interpreter, a race or an access out
    of bounds raises an exception.
    """
    # Each warpgroup takes a thread of XLA's pool, which has at least one for each device.
    if options.interpret and warpgroups > 1 and jax.local_device_count("cpu") <= warpgroups:
        raise UnsupportedError(
            f"interpreting {warpgroups} warpgroups needs JAX_NUM_CPU_DEVICES={warpgroups + 1}"
        )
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

    on_race = {} if IS_OLDEST else {"on_race": "raise"}  # The oldest only prints a race.
    checked = plgpu.InterpretGPUParams(detect_races=True, **on_race)
    return plgpu.kernel(
        kernel,
        out_type=out_type,
        grid=(math.prod(blocks),),
        grid_names=("block",),
        kernel_name=name,
        **({"num_threads": warpgroups, "thread_name": WARPGROUP} if warpgroups > 1 else {}),
        interpret=checked if options.interpret else None,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup, **compiler_params
        ),
    )
