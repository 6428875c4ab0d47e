"""Matrix products over consecutive segments whose sizes are known only at run time."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from kernellib.backends import checks, primitive, segments
from kernellib.backends.op import Request
from kernellib.backends.selection import Implementation
from kernellib.ops.segmented_matmul import prepared, quantised
from kernellib.ops.segmented_matmul.precision import Precision, as_precision, resolve
from kernellib.ops.segmented_matmul.prepared import Form, PreparedWeights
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
    rhs = checks.as_array("rhs", rhs)
    return _product(SegmentedMatmul, lhs, rhs, (), Form(False, None), segment_sizes, None, *options)


def grouped_matmul(
    lhs: ArrayLike,
    rhs: ArrayLike | PreparedWeights,
    group_sizes: ArrayLike | Sequence[int],
    *,
    transpose_rhs: bool = False,
    group_offset: ArrayLike | None = None,
    rhs_scales: ArrayLike | None = None,
    rhs_offsets: ArrayLike | None = None,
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
      rhs: floats, `[groups, k, n]`, or what `prepare_grouped_matmul` has made of them.
      group_sizes: integers, `[groups]`, that sum to at most `m`.
      transpose_rhs: `rhs` is `[groups, n, k]`, as checkpoints store it.
      group_offset: an integer, which may be known only at run time. `rhs` then holds only some of
        the groups, from this one on, and the rows of the others are zeros.
      rhs_scales: finite floats or `float8_e8m0fnu`, `[groups, k_blocks, n]` in either layout, for
        an `rhs` of int8, uint8, int4, uint4, float8 or `float4_e2m1fn`. The weights are
        `rhs * scale`, over blocks of `k`. The result has the dtype of `lhs`, and is differentiable
        in `lhs` alone.
      rhs_offsets: finite floats, of the scales' shape. The weights are then `rhs * scale + offset`.
      rhs_block_size: the length of a block of `k`; the last may be shorter. Without it the blocks
        are equal, and it is an error if there are several and their length is not a power of two.
      quantize_lhs: for any quantised `rhs` but float8. Each 32 elements of a row of `lhs` are first
        rounded to int8, so that the products can be taken in integers. An element moves by at most
        1/254 of the largest of its 32. There is no gradient.

    Returns:
      `[m, n]`.

    >>> import jax.numpy as jnp, kernellib as kl
    >>> print(kl.grouped_matmul(jnp.ones((3, 1)), jnp.array([[[5.0]], [[7.0]]]), [1, 1]).ravel())
    [5. 7. 0.]
    """
    options = precision, preferred_element_type, implementation, tiles
    offset = None if group_offset is None else checks.as_indices("group_offset", group_offset)
    values, factors, form = _weights(rhs, transpose_rhs, rhs_scales, rhs_offsets, rhs_block_size)
    is_rounded = checks.as_flag("quantize_lhs", quantize_lhs)
    if is_rounded and not factors:
        raise ValueError("quantize_lhs needs a quantised rhs with its rhs_scales, which is None")
    kind = quantised.RoundedMatmul if is_rounded else GroupedMatmul
    return _product(kind, lhs, values, factors, form, group_sizes, offset, *options)


def prepare_grouped_matmul(
    rhs: ArrayLike,
    *,
    transpose_rhs: bool = False,
    rhs_scales: ArrayLike | None = None,
    rhs_offsets: ArrayLike | None = None,
    rhs_block_size: int | None = None,
) -> PreparedWeights:
    """Lays weights out once, for many calls of `grouped_matmul`, whose arguments these are.

    Pass the result as `rhs`, without these keywords. It gives the same values up to the order of
    the sums, and is differentiable in `lhs` alone. On a CPU, quantised and bfloat16 weights are
    copied into the order in which `native` reads them. Any others are held as they are.

    >>> import jax.numpy as jnp, kernellib as kl
    >>> rhs, scales = jnp.array([[[5]], [[7]]], jnp.int8), jnp.full((2, 1, 1), 0.5)
    >>> weights = kl.prepare_grouped_matmul(rhs, rhs_scales=scales)
    >>> print(kl.grouped_matmul(jnp.ones((3, 1)), weights, [1, 1]).ravel())
    [2.5 3.5 0. ]
    """
    values, factors, form = _weights(rhs, transpose_rhs, rhs_scales, rhs_offsets, rhs_block_size)
    if isinstance(rhs, PreparedWeights):
        return rhs
    checks.require_rank("rhs", values.shape, "groups", *("nk" if form.transposed else "kn"))
    k, n = values.shape[:0:-1] if form.transposed else values.shape[1:]
    block_size = _block_size(GroupedMatmul, values, factors, form, k)
    if not prepared.suits_panels(values):
        return PreparedWeights(jnp.asarray(values), tuple(map(jnp.asarray, factors)), form)
    values, laid_out = prepared.into_panels(values, factors, form.transposed)
    return PreparedWeights(values, tuple(laid_out), Form(False, block_size, (k, n)))


def _weights(
    rhs: Any, transpose_rhs: Any, scales: Any, offsets: Any, block_size: Any
) -> tuple[Any, tuple[Any, ...], Form]:
    """Returns the values, their scales and offsets as far as they have any, and their form."""
    transposed = checks.as_flag("transpose_rhs", transpose_rhs)
    if isinstance(rhs, PreparedWeights):
        if transposed or not (scales is offsets is block_size is None):
            raise ValueError(
                "prepared weights hold their own transpose_rhs, rhs_scales, rhs_offsets and "
                "rhs_block_size; give those to prepare_grouped_matmul"
            )
        return rhs.values, rhs.factors, rhs.form
    block = None if block_size is None else checks.as_integer("rhs_block_size", block_size)
    if scales is None and block is not None:
        raise ValueError("rhs_block_size is the length of the blocks of rhs_scales, which is None")
    if scales is None and offsets is not None:
        raise ValueError("rhs_offsets are added after rhs_scales, which is None")
    factors = []
    for name, given in (("rhs_scales", scales), ("rhs_offsets", offsets)):
        if given is not None:
            factors.append(checks.as_array(name, given))
            checks.check_once(quantised.check_finite, name, factors[-1])
    return checks.as_array("rhs", rhs), tuple(factors), Form(transposed, block)


def _block_size(kind: type[Product], rhs: Any, factors: Sequence[Any], form: Form, k: int) -> int:
    """Checks the weights' dtype and their scales, and returns the length of a whole block."""
    if form.k_and_n:
        return form.block_size or k
    if factors:
        return quantised.block_size(rhs, factors, form.transposed, form.block_size)
    hint = "; quantised weights need rhs_scales" if kind is GroupedMatmul else ""
    checks.require_float("rhs", jax.dtypes.canonicalize_dtype(rhs.dtype), hint)
    return k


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
    rhs: checks.Operand,
    factors: tuple[checks.Operand, ...],
    form: Form,
    sizes: Any,
    offset: checks.Operand | None,
    precision: Any,
    out_dtype: Any,
    implementation: Any,
    tiles: Any,
) -> jax.Array:
    about = _SIZES[kind]
    lhs = checks.as_array("lhs", lhs)
    sizes = checks.as_indices(about.name, sizes)
    checks.require_rank("lhs", lhs.shape, "m", "k")
    checks.require_rank(about.name, sizes.shape, "segments")
    checks.check_once(about.check, lhs.shape, sizes)
    if offset is not None:
        if offset.ndim:
            raise ValueError(f"group_offset must be a scalar, got shape {offset.shape}")
        if not form.k_and_n:
            checks.require_rank("rhs", rhs.shape, "groups", *("nk" if form.transposed else "kn"))
        checks.check_values(functools.partial(_check_offset, len(rhs), len(sizes)), offset)
    if out_dtype is not None:
        is_named = out_dtype is not float
        out_dtype = checks.as_dtype("preferred_element_type", out_dtype)
        if is_named and out_dtype == np.float64 != jax.dtypes.canonicalize_dtype(out_dtype):
            raise ValueError("preferred_element_type is float64, which needs 64-bit mode")
    options = as_precision(precision), out_dtype, implementation, checks.as_tiles(tiles)
    return _jitted(lhs, rhs, factors, sizes, offset, form, kind, *options)


def _check_offset(held: int, groups: int, offset: np.ndarray) -> None:
    if not 0 <= offset.item() <= groups - held:
        raise ValueError(
            f"group_offset is {offset}, so the {held} groups of rhs do not lie "
            f"among the {groups} of group_sizes"
        )


def _check_shapes(
    kind: type[Product], lhs: jax.Array, rhs: jax.Array, form: Form, groups: int, sizes: jax.Array
) -> None:
    about, shape = _SIZES[kind], (len(rhs), *form.k_and_n) if form.k_and_n else rhs.shape
    leading = (lhs.shape[1],) if kind is SegmentedMatmul else (groups, lhs.shape[1])
    if (shape[:1] + shape[2:] if form.transposed else shape[:-1]) != leading:
        axes = [leading[0], "n", leading[-1]] if form.transposed else [*leading, "n"]
        raise ValueError(
            f"rhs must have shape ({', '.join(map(str, axes))}) for lhs of shape "
            f"{lhs.shape} and {len(sizes)} {about.name}, got {shape}"
        )
    if form.k_and_n and rhs.ndim != prepared.RANK:
        raise ValueError("each leaf of prepared weights must keep its leading axis of groups")
    if lhs.shape[about.axis] > checks.INT32_MAX:
        raise ValueError(f"lhs must be shorter than 2**31 along the cut axis, got {lhs.shape}")


@functools.partial(jax.jit, static_argnums=range(5, 11), inline=True)
def _jitted(
    lhs: jax.Array,
    rhs: jax.Array,
    factors: Sequence[jax.Array],
    sizes: jax.Array,
    offset: jax.Array | None,
    form: Form,
    kind: type[Product],
    precision: Precision,
    out_dtype: np.dtype | None,
    implementation: str | None,
    tiles: checks.Tiles,
) -> jax.Array:
    request = Request(implementation, tiles)
    checks.require_float("lhs", lhs.dtype)
    groups = len(sizes) if offset is None else min(len(rhs), len(sizes))
    _check_shapes(kind, lhs, rhs, form, groups, sizes)
    block_size = _block_size(kind, rhs, factors, form, lhs.shape[1])
    is_rounded = kind is quantised.RoundedMatmul
    if is_rounded and rhs.dtype not in quantised.ROUNDABLE:
        raise TypeError(
            "with quantize_lhs, rhs must be int8, uint8, int4, uint4 or float4_e2m1fn, "
            f"got {rhs.dtype}"
        )
    dtype = lhs.dtype if factors else jnp.result_type(lhs, rhs)
    out_dtype = dtype if out_dtype is None else jax.dtypes.canonicalize_dtype(out_dtype)
    checks.require_float("preferred_element_type", out_dtype)
    if out_dtype == np.float64:
        dtype = out_dtype
    bounds = segments.bounds(sizes, lhs.shape[_SIZES[kind].axis])
    if offset is not None:
        bounds = _bounds_from(offset, groups, bounds)
    lhs, fields = lhs.astype(dtype), (resolve(precision, dtype), out_dtype, form.transposed)
    factors = [quantised.as_factor(x, lhs) for x in factors]
    if form.k_and_n:
        of_panels = prepared.RoundedPanelMatmul if is_rounded else prepared.PanelMatmul
        op: Product = of_panels(*fields, block_size=block_size)
    elif factors:
        scaled = quantised.RoundedMatmul if is_rounded else quantised.ScaledMatmul
        op = scaled(*fields, block_size=block_size)
    else:
        op = kind(*fields)
        # Widening 16-bit weights would copy every group's, used or not.
        stays_narrow = kind is GroupedMatmul and dtype == np.float32 and rhs.itemsize == 2
        rhs = rhs if stays_narrow else rhs.astype(dtype)
    (out,) = primitive.apply(op, request, lhs, rhs, bounds, *factors)
    return lax.collapse(out, 1)[:, : form.k_and_n[1]] if form.k_and_n else out


def _bounds_from(offset: jax.Array, groups: int, bounds: jax.Array) -> jax.Array:
    """The bounds of `groups` groups from `offset` on. One that does not exist has no rows."""
    first = jnp.clip(checks.saturate_int32(offset), -groups, len(bounds))
    return bounds[jnp.clip(first + jnp.arange(groups + 1, dtype=np.int32), 0, len(bounds) - 1)]
