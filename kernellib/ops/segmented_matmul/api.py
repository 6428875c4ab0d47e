"""Matrix products over consecutive segments whose sizes are known only at run time."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from kernellib.backends import checks, primitive
from kernellib.backends.op import Request
from kernellib.backends.selection import Implementation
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
      implementation: `None` takes the tuned kernel where it serves, and XLA elsewhere.
      tiles: tile sizes by name, for a Mosaic kernel.

    Returns:
      `[segments, m, n]`.

    >>> import jax.numpy as jnp, kernellib as kl
    >>> print(kl.segmented_matmul(jnp.ones((1, 3)), jnp.ones((3, 1)), [2, 0, 1]).ravel())
    [2. 0. 1.]
    """
    options = precision, preferred_element_type, implementation, tiles
    return _product(SegmentedMatmul, lhs, rhs, segment_sizes, False, *options)


def grouped_matmul(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike | Sequence[int],
    *,
    transpose_rhs: bool = False,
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

    Returns:
      `[m, n]`.

    >>> import jax.numpy as jnp, kernellib as kl
    >>> print(kl.grouped_matmul(jnp.ones((3, 1)), jnp.array([[[5.0]], [[7.0]]]), [1, 1]).ravel())
    [5. 7. 0.]
    """
    options = precision, preferred_element_type, implementation, tiles
    transposed = checks.as_flag("transpose_rhs", transpose_rhs)
    return _product(GroupedMatmul, lhs, rhs, group_sizes, transposed, *options)


@dataclasses.dataclass(frozen=True)
class _Sizes:
    """The sizes argument of one call: its name, and the axis of `lhs` that it cuts."""

    name: str
    axis: int

    def check(self, lhs_shape: tuple[int, ...], sizes: np.ndarray) -> None:
        if sizes.size and sizes.min() < 0:
            raise ValueError(f"{self.name} must not be negative, got {sizes.min()}")
        if (total := sum(sizes.ravel().tolist())) > lhs_shape[self.axis]:
            raise ValueError(
                f"{self.name} sum to {total}, but lhs of shape {lhs_shape} has only "
                f"{lhs_shape[self.axis]} {('rows', 'columns')[self.axis]}"
            )


_SIZES = {SegmentedMatmul: _Sizes("segment_sizes", 1), GroupedMatmul: _Sizes("group_sizes", 0)}


def _product(
    kind: type[Product],
    lhs: Any,
    rhs: Any,
    sizes: Any,
    transposed: bool,
    precision: Any,
    out_dtype: Any,
    implementation: Any,
    tiles: Any,
) -> jax.Array:
    about = _SIZES[kind]
    lhs, rhs = checks.as_array("lhs", lhs), checks.as_array("rhs", rhs)
    sizes = checks.as_indices(about.name, sizes)
    checks.require_rank("lhs", lhs, "m", "k")
    checks.require_rank(about.name, sizes, "segments")
    checks.check_values(functools.partial(about.check, lhs.shape), sizes)
    if out_dtype is not None:
        is_named = out_dtype is not float
        out_dtype = checks.as_dtype("preferred_element_type", out_dtype)
        if is_named and out_dtype == np.float64 != jax.dtypes.canonicalize_dtype(out_dtype):
            warnings.warn("the result is float32, since float64 needs 64-bit mode", stacklevel=3)
    options = as_precision(precision), out_dtype, implementation, checks.as_tiles(tiles)
    return _jitted(lhs, rhs, sizes, kind, transposed, *options)


@functools.partial(jax.jit, static_argnums=range(3, 9), inline=True)
def _jitted(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    kind: type[Product],
    transposed: bool,
    precision: Precision,
    out_dtype: np.dtype | None,
    implementation: str | None,
    tiles: checks.Tiles,
) -> jax.Array:
    request, about = Request(implementation, tiles), _SIZES[kind]
    checks.require_float("lhs", lhs.dtype)
    checks.require_float("rhs", rhs.dtype)
    leading = (len(sizes), lhs.shape[1]) if kind is GroupedMatmul else (lhs.shape[1],)
    if (rhs.shape[:1] + rhs.shape[2:] if transposed else rhs.shape[:-1]) != leading:
        axes = [leading[0], "n", leading[-1]] if transposed else [*leading, "n"]
        raise ValueError(
            f"rhs must have shape ({', '.join(map(str, axes))}) for lhs of shape "
            f"{lhs.shape} and {len(sizes)} {about.name}, got {rhs.shape}"
        )
    if lhs.shape[about.axis] > checks.INT32_MAX:
        raise ValueError(f"lhs must be shorter than 2**31 along the cut axis, got {lhs.shape}")
    dtype = jnp.result_type(lhs, rhs)
    out_dtype = dtype if out_dtype is None else jax.dtypes.canonicalize_dtype(out_dtype)
    checks.require_float("preferred_element_type", out_dtype)
    if out_dtype == np.float64:
        dtype = out_dtype
    bounds = _bounds(sizes, lhs.shape[about.axis])
    op = kind(resolve(precision, dtype), out_dtype, transposed)
    return primitive.apply(op, request, lhs.astype(dtype), rhs.astype(dtype), bounds)[0]


def _bounds(sizes: jax.Array, length: int) -> jax.Array:
    """Where each segment starts, and the last ends. Whatever the sizes, they rise to `length`."""
    sizes = jnp.clip(checks.saturate_int32(sizes), 0, length)
    sizes = jnp.concatenate([jnp.zeros(1, np.int32), sizes])
    if len(sizes) * length <= checks.INT32_MAX:
        return jnp.minimum(jnp.cumsum(sizes, dtype=np.int32), length)
    return lax.associative_scan(lambda a, b: a + jnp.minimum(b, length - a), sizes)
