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

from kernellib.backends import checks, primitive
from kernellib.backends.op import Request
from kernellib.backends.selection import Implementation
from kernellib.ops.segmented_matmul.rules import GroupedMatmul, Product, SegmentedMatmul

_NAMED_PRECISIONS = ("high", "highest", "tensorfloat32", "float32")


def segmented_matmul(
    lhs: ArrayLike,
    rhs: ArrayLike,
    segment_sizes: ArrayLike | Sequence[int],
    *,
    precision: lax.Precision | str | None = None,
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
      precision: as in `jnp.matmul`. The native kernel always has full precision.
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
    return _product(SegmentedMatmul, lhs, rhs, segment_sizes, *options)


def grouped_matmul(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike | Sequence[int],
    *,
    precision: lax.Precision | str | None = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: Implementation | None = None,
    tiles: Mapping[str, int] | None = None,
) -> jax.Array:
    """Multiplies each group of consecutive rows by its own matrix, as `lax.ragged_dot` does.

    Rows past the last group are zeros. The keywords are those of `segmented_matmul`.

    Args:
      lhs: floats, `[m, k]`.
      rhs: floats, `[groups, k, n]`.
      group_sizes: integers, `[groups]`, that sum to at most `m`.

    Returns:
      `[m, n]`.

    >>> import jax.numpy as jnp, kernellib as kl
    >>> print(kl.grouped_matmul(jnp.ones((3, 1)), jnp.array([[[5.0]], [[7.0]]]), [1, 1]).ravel())
    [5. 7. 0.]
    """
    options = precision, preferred_element_type, implementation, tiles
    return _product(GroupedMatmul, lhs, rhs, group_sizes, *options)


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
        out_dtype = checks.as_dtype("preferred_element_type", out_dtype)
    options = _as_precision(precision), out_dtype, implementation, checks.as_tiles(tiles)
    return _jitted(lhs, rhs, sizes, kind, *options)


def _as_precision(precision: Any) -> lax.Precision | None:
    if precision is None:
        return None
    # A pair has one entry for each operand; the higher serves both.
    entries = precision if isinstance(precision, tuple) else (precision,)
    try:
        return max(map(lax.Precision, entries), key=lambda entry: entry.value)
    except (TypeError, ValueError):
        raise ValueError(
            f"precision must be None, 'default', 'high', 'highest' or a lax.Precision, "
            f"got {precision!r}"
        ) from None


@functools.partial(jax.jit, static_argnums=range(3, 8), inline=True)
def _jitted(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    kind: type[Product],
    precision: lax.Precision | None,
    out_dtype: np.dtype | None,
    implementation: str | None,
    tiles: checks.Tiles,
) -> jax.Array:
    request, about = Request(implementation, tiles), _SIZES[kind]
    checks.require_float("lhs", lhs.dtype)
    checks.require_float("rhs", rhs.dtype)
    leading = (len(sizes), lhs.shape[1]) if kind is GroupedMatmul else (lhs.shape[1],)
    if rhs.shape[:-1] != leading:
        raise ValueError(
            f"rhs must have shape ({', '.join(map(str, leading))}, n) for lhs of shape "
            f"{lhs.shape} and {len(sizes)} {about.name}, got {rhs.shape}"
        )
    if lhs.shape[about.axis] > checks.INT32_MAX:
        raise ValueError(f"lhs must be shorter than 2**31 along the cut axis, got {lhs.shape}")
    dtype = jnp.result_type(lhs, rhs)
    out_dtype = dtype if out_dtype is None else jax.dtypes.canonicalize_dtype(out_dtype)
    checks.require_float("preferred_element_type", out_dtype)
    if out_dtype == np.float64:
        dtype = out_dtype
    default_precision = jax.config.values["jax_default_matmul_precision"]
    if precision is None and default_precision in _NAMED_PRECISIONS:
        precision = lax.Precision(default_precision)
    bounds = _bounds(sizes, lhs.shape[about.axis])
    op = kind(precision, out_dtype)
    return primitive.apply(op, request, lhs.astype(dtype), rhs.astype(dtype), bounds)[0]


def _bounds(sizes: jax.Array, length: int) -> jax.Array:
    """Where each segment starts, and the last ends. Whatever the sizes, they rise to `length`."""
    sizes = jnp.clip(checks.saturate_int32(sizes), 0, length)
    sizes = jnp.concatenate([jnp.zeros(1, np.int32), sizes])
    if len(sizes) * length <= checks.INT32_MAX:
        return jnp.minimum(jnp.cumsum(sizes, dtype=np.int32), length)
    return lax.associative_scan(lambda a, b: a + jnp.minimum(b, length - a), sizes)
