"""What the Mosaic TPU kernels share: memory layout, block shapes and the call itself."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from kernellib.backends.errors import UnsupportedError
from kernellib.backends.options import KernelOptions
from kernellib.backends.tpu import interpreter

# A vector register, and a tile of memory, is SUBLANES x LANES.
LANES = 128
SUBLANES = 8
MIB = 2**20

# Mosaic takes no other floating-point operands: float16, above all, is missing.
FLOATS = tuple(map(np.dtype, (np.float32, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2)))

Ref = Any  # A kernel's view of a buffer; its class differs between JAX versions.


def require_dtype(name: str, dtype: DTypeLike, served: Sequence[DTypeLike]) -> None:
    names = [np.dtype(each).name for each in served]
    if np.dtype(dtype).name not in names:
        raise UnsupportedError(
            f"{name} is {np.dtype(dtype).name}, and the TPU kernel takes {', '.join(names)}"
        )


def vmem_capacity() -> int:
    """The target core's on-chip memory in bytes; the smallest chip's if the target is unknown."""
    return pltpu.get_tpu_info().vmem_capacity_bytes if pltpu.is_tpu_device() else 16 * MIB


def padded_size(shape: Sequence[int], itemsize: int = 4) -> int:
    """The elements that an array takes up once its last two axes are padded to whole tiles."""
    *major, rows, columns = shape
    tile_rows = min(max(pl.next_power_of_2(rows), 4 // itemsize), SUBLANES)
    return math.prod(major) * pl.align_to(rows, tile_rows) * pl.align_to(columns, LANES)


def storage_order(shape: Sequence[int], dtype: DTypeLike) -> tuple[int, ...]:
    """The axes from major to minor as XLA stores such an array: with the least padding.

    Mosaic takes its operands row-major, so transposing to this order is free and any other order
    costs a pass over the array.
    """
    axes = range(len(shape))
    orders = [
        (*(axis for axis in axes if axis not in (rows, columns)), rows, columns)
        for columns, rows in itertools.permutations(reversed(axes), 2)
    ]
    itemsize = np.dtype(dtype).itemsize
    return min(orders, key=lambda order: padded_size([shape[axis] for axis in order], itemsize))


def block_shape(
    shape: Sequence[int], elements: int, *, steps: Mapping[int, int], grow: Sequence[int]
) -> tuple[int, ...]:
    """A block of at most `elements` padded elements, or else the smallest that `steps` allows.

    Each axis is whole or a multiple of its step. The axes grow in the order given, and each is cut
    into pieces of nearly equal length.
    """
    block = [min(size, steps.get(axis, 1)) for axis, size in enumerate(shape)]

    def footprint() -> int:
        return padded_size([*block[:-2], max(block[-2], SUBLANES), block[-1]])

    for axis in grow:
        step, size = block[axis], shape[axis]
        pieces = pl.cdiv(size, step * max(1, elements // footprint()))
        block[axis] = min(size, pl.align_to(pl.cdiv(size, pieces), step))
    return tuple(block)


def pad_to_multiples(x: jax.Array, multiples: Mapping[int, int], value: int = 0) -> jax.Array:
    """`x` with each given axis lengthened to a multiple; `x` itself where all of them are."""
    extra = [-size % multiples.get(axis, 1) for axis, size in enumerate(x.shape)]
    if not any(extra):
        return x
    return lax.pad(x, np.array(value, x.dtype), [(0, count, 0) for count in extra])


def iota(shape: Sequence[int], axis: int) -> jax.Array:
    return lax.broadcasted_iota(np.int32, shape, axis)


def call(
    kernel: Callable[..., None],
    *operands: jax.Array,
    name: str,
    out_shape: Any,
    semantics: Sequence[str],
    options: KernelOptions,
    prefetch: Sequence[jax.Array] = (),
    aliases: Mapping[int, int] | None = None,
    fuse_inputs: bool = False,
    vmem_limit: int | None = None,
    dynamic_limit: int = 1,
    cost: pl.CostEstimate | None = None,
    **grid_spec: Any,
) -> Any:
    """Runs `kernel(*prefetch, *operands, *outputs, *scratch)`, compiled or interpreted.

    `grid_spec` is the rest of a `PrefetchScalarGridSpec`. `fuse_inputs` lets XLA compute the
    operands block by block, which saves a pass over them on the chips where it does so.
    `dynamic_limit` is the most that a run-time length in the grid can be.
    """
    spec = pltpu.PrefetchScalarGridSpec(num_scalar_prefetch=len(prefetch), **grid_spec)
    arguments = (*prefetch, *operands)
    steps = math.prod(size if isinstance(size, int) else dynamic_limit for size in spec.grid)
    parameters = pltpu.CompilerParams(
        dimension_semantics=semantics,  # type: ignore[arg-type]
        vmem_limit_bytes=vmem_limit,
        allow_input_fusion=[True] * len(arguments) if fuse_inputs else None,
    )

    def run(interpret: pltpu.InterpretParams | bool) -> Any:
        # Mosaic has no 64-bit types, which Python's numbers would otherwise become.
        with jax.enable_x64(False):
            return pl.pallas_call(
                kernel,
                out_shape,
                grid_spec=spec,
                input_output_aliases=aliases or {},
                compiler_params=parameters,
                cost_estimate=cost,
                interpret=interpret,
                name=name,
                metadata={"grid_steps": str(steps)},  # Shows in the compiled program's text.
            )(*arguments)

    return interpreter.checked(run, name) if options.interpret else run(False)
