"""Matrix products over consecutive segments whose sizes are known only at run time."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from kernellib.backends import checks, primitive, segments
from kernellib.backends.op import Request
from kernellib.backends.selection import Implementation
from kernellib.ops.segmented_matmul import quantised
from kernellib.ops.segmented_matmul.precision import Precision, as_precision, resolve
from kernellib.ops.segmented_matmul.rules import GroupedMatmul, Product, SegmentedMatmul


def segmented_matmul(
    lhs: ArrayLike,
    rhs: ArrayLike,
    segment_sizes: ArrayLike | Sequence[int],
    *,
    precision: Precision | str = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: Implementation | None = None,
    tiles: Mapping[str, int] | None = None,
) -> jax.Array:
    """Cuts the contracted axis of `lhs @ rhs` into segments, and returns one product for each.

    An empty segment gives zeros, and what lies past the last is ignored. Nothing in one segment,
    NaN included, reaches another's result or gradient. Sums are float32 or wider.

    Args:
      lhs: floats, `[m, k]`.
      rhs: floats, `[k, n]`.
      segment_sizes: integers, `[segments]`, that sum to at most `k`.
      precision: as in `jnp.matmul`. The native kernel always has full precision, so a dot
        algorithm that rounds the operands takes XLA.
      preferred_element_type: the result's dtype, by default the operands'.
      implementation: `None` takes a tuning table's choice, or else native on a CPU, or else XLA.
      tiles: tile sizes by name, for a Mosaic kernel that `implementation` names.

    Returns:
      `[segments, m, n]`.

    >>> import jax.numpy as jnp, kernellib as kl
    >>> print(kl.segmented_matmul(jnp.ones((1, 3)), jnp.ones((3, 1)), [2, 0, 1]).ravel())
    [2. 0. 1.]
    """
    options = precision, preferred_element_type, implementation, tiles
    return _product(SegmentedMatmul, lhs, rhs, segment_sizes, None, None, None, False, *options)


def grouped_matmul(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike | Sequence[int],
    *,
    transpose_rhs: bool = False,
    group_offset: ArrayLike | None = None,
    rhs_scales: ArrayLike | None = None,
    rhs_block_size: int | None = None,
    quantize_lhs: bool = False,
    precision: Precision | str = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: Implementation | None = None,
    tiles: Mapping[str, int] | None = None,
) -> jax.Array:
    """Multiplies each group of consecutive rows by its own matrix, as `lax.ragged_dot` does.

    Rows past the last group are zeros. The other keywords are those of `segmented_matmul`.

    Args:
      lhs: floats, `[m, k]`.
      rhs: floats, `[groups, k, n]`.
      group_sizes: integers, `[groups]`, that sum to at most `m`.
      transpose_rhs: `rhs` is `[groups, n, k]`, as checkpoints store it.
      group_offset: an integer, which may be known only at run time. `rhs` then holds only some of
        the groups, from this one on, and the rows of the others are zeros.
      rhs_scales: finite floats, `[groups, k_blocks, n]` in either layout, for an int8, int4 or
        float8 `rhs`. The weights are `rhs * scale`, over blocks of `k`. The result has the dtype of
        `lhs`, and is differentiable in `lhs` alone.
      rhs_block_size: the length of a block of `k`; the last may be shorter. Without it the blocks
        are equal, and it is an error if there are several and their length is not a power of two.
      quantize_lhs: for an int8 or int4 `rhs`. Each 32 elements of a row of `lhs` are first rounded
        to int8, so that the products can be taken in integers. An element moves by at most 1/254
        of the largest of its 32. There is no gradient.

    Returns:
      `[m, n]`.

    >>> import jax.numpy as jnp, kernellib as kl
    >>> print(kl.grouped_matmul(jnp.ones((3, 1)), jnp.array([[[5.0]], [[7.0]]]), [1, 1]).ravel())
    [5. 7. 0.]
    """
    options = precision, preferred_element_type, implementation, tiles
    transposed = checks.as_flag("transpose_rhs", transpose_rhs)
    offset = None if group_offset is None else checks.as_indices("group_offset", group_offset)
    scales = None if rhs_scales is None else checks.as_array("rhs_scales", rhs_scales)
    block = None if rhs_block_size is None else checks.as_integer("rhs_block_size", rhs_block_size)
    if scales is not None:
        checks.check_once(quantised.check_finite, "rhs_scales", scales)
    elif block is not None:
        raise ValueError("rhs_block_size is the length of the blocks of rhs_scales, which is None")
    is_rounded = checks.as_flag("quantize_lhs", quantize_lhs)
    if is_rounded and scales is None:
        raise ValueError(
            "quantize_lhs needs an int8 or int4 rhs with its rhs_scales, which is None"
        )
    operands = lhs, rhs, group_sizes, offset, scales
    kind = quantised.RoundedMatmul if is_rounded else GroupedMatmul
    return _product(kind, *operands, block, transposed, *options)


@dataclasses.dataclass(frozen=True)
class _Sizes:
    """The sizes argument of one call: its name, and the axis of `lhs` that it cuts."""

    name: str
    axis: int

    def check(self, lhs_shape: tuple[int, ...], sizes: np.ndarray) -> None:
        if (least := checks.extremes(sizes)[0]) < 0:
            raise ValueError(f"{self.name} must not be negative, got {least}")
        if (total := sum(sizes.ravel().tolist())) > lhs_shape[self.axis]:
            raise ValueError(
                f"{self.name} sum to {total}, but lhs of shape {lhs_shape} has only "
                f"{lhs_shape[self.axis]} {('rows', 'columns')[self.axis]}"
            )


_SIZES: dict[type[Product], _Sizes] = {
    SegmentedMatmul: _Sizes("segment_sizes", 1),
    GroupedMatmul: _Sizes("group_sizes", 0),
    quantised.RoundedMatmul: _Sizes("group_sizes", 0),
}


def _product(
    kind: type[Product],
    lhs: Any,
    rhs: Any,
    sizes: Any,
    offset: checks.Operand | None,
    scales: checks.Operand | None,
    block_size: int | None,
    transposed: bool,
    precision: Any,
    out_dtype: Any,
    implementation: Any,
    tiles: Any,
) -> jax.Array:
    about = _SIZES[kind]
    lhs, rhs = checks.as_array("lhs", lhs), checks.as_array("rhs", rhs)
    sizes = checks.as_indices(about.name, sizes)
    checks.require_rank("lhs", lhs.shape, "m", "k")
    checks.require_rank(about.name, sizes.shape, "segments")
    checks.check_once(about.check, lhs.shape, sizes)
    if offset is not None:
        if offset.ndim:
            raise ValueError(f"group_offset must be a scalar, got shape {offset.shape}")
        checks.require_rank("rhs", rhs.shape, "groups", *("nk" if transposed else "kn"))
        checks.check_values(functools.partial(_check_offset, len(rhs), len(sizes)), offset)
    if out_dtype is not None:
        is_named = out_dtype is not float
        out_dtype = checks.as_dtype("preferred_element_type", out_dtype)
        if is_named and out_dtype == np.float64 != jax.dtypes.canonicalize_dtype(out_dtype):
            raise ValueError("preferred_element_type is float64, which needs 64-bit mode")
    options = as_precision(precision), out_dtype, implementation, checks.as_tiles(tiles)
    return _jitted(lhs, rhs, sizes, offset, scales, block_size, kind, transposed, *options)


def _check_offset(held: int, groups: int, offset: np.ndarray) -> None:
    if not 0 <= offset.item() <= groups - held:
        raise ValueError(
            f"group_offset is {offset}, so the {held} groups of rhs do not lie "
            f"among the {groups} of group_sizes"
        )


@functools.partial(jax.jit, static_argnums=range(5, 12), inline=True)
def _jitted(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    offset: jax.Array | None,
    scales: jax.Array | None,
    block_size: int | None,
    kind: type[Product],
    transposed: bool,
    precision: Precision,
    out_dtype: np.dtype | None,
    implementation: str | None,
    tiles: checks.Tiles,
) -> jax.Array:
    request, about = Request(implementation, tiles), _SIZES[kind]
    checks.require_float("lhs", lhs.dtype)
    if scales is None:
        hint = "; quantised weights need rhs_scales" if kind is GroupedMatmul else ""
        checks.require_float("rhs", rhs.dtype, hint)
    groups = len(sizes) if offset is None else min(len(rhs), len(sizes))
    leading = (lhs.shape[1],) if kind is SegmentedMatmul else (groups, lhs.shape[1])
    if (rhs.shape[:1] + rhs.shape[2:] if transposed else rhs.shape[:-1]) != leading:
        axes = [leading[0], "n", leading[-1]] if transposed else [*leading, "n"]
        raise ValueError(
            f"rhs must have shape ({', '.join(map(str, axes))}) for lhs of shape "
            f"{lhs.shape} and {len(sizes)} {about.name}, got {rhs.shape}"
        )
    if lhs.shape[about.axis] > checks.INT32_MAX:
        raise ValueError(f"lhs must be shorter than 2**31 along the cut axis, got {lhs.shape}")
    dtype = jnp.result_type(lhs, rhs) if scales is None else lhs.dtype
    out_dtype = dtype if out_dtype is None else jax.dtypes.canonicalize_dtype(out_dtype)
    checks.require_float("preferred_element_type", out_dtype)
    if out_dtype == np.float64:
        dtype = out_dtype
    bounds = segments.bounds(sizes, lhs.shape[about.axis])
    if offset is not None:
        bounds = _bounds_from(offset, groups, bounds)
    lhs, fields = lhs.astype(dtype), (resolve(precision, dtype), out_dtype, transposed)
    if scales is None:
        # Widening 16-bit weights would copy every group's, used or not.
        stays_narrow = kind is GroupedMatmul and dtype == np.float32 and rhs.itemsize == 2
        rhs = rhs if stays_narrow else rhs.astype(dtype)
        return primitive.apply(kind(*fields), request, lhs, rhs, bounds)[0]
    block_size = quantised.block_size(rhs, scales, transposed, block_size)
    scaled = quantised.ScaledMatmul if kind is GroupedMatmul else quantised.RoundedMatmul
    if kind is quantised.RoundedMatmul and rhs.dtype not in quantised.INTEGERS:
        raise TypeError(f"with quantize_lhs, rhs must be int8 or int4, got {rhs.dtype}")
    op = scaled(*fields, block_size=block_size)
    scales = (
        scales if scales.itemsize == 2 and dtype != np.float64 else quantised.widened(scales, lhs)
    )
    return primitive.apply(op, request, lhs, rhs, bounds, scales)[0]


def _bounds_from(offset: jax.Array, groups: int, bounds: jax.Array) -> jax.Array:
    """The bounds of `groups` groups from `offset` on. One that does not exist has no rows."""
    first = jnp.clip(checks.saturate_int32(offset), -groups, len(bounds))
    return bounds[jnp.clip(first + jnp.arange(groups + 1, dtype=np.int32), 0, len(bounds) - 1)]
