"""What a product's `precision` asks for."""

from typing import Any, TypeAlias

import jax
import numpy as np
from jax import lax

Algorithm: TypeAlias = lax.DotAlgorithm | lax.DotAlgorithmPreset
Precision: TypeAlias = lax.Precision | Algorithm | None

# For operands of these dtypes the algorithm is exact products and wide sums, as every kernel has.
_EXACT = {
    lax.DotAlgorithmPreset.BF16_BF16_F32: ("bfloat16",),
    lax.DotAlgorithmPreset.F16_F16_F32: ("float16",),
    lax.DotAlgorithmPreset.F32_F32_F32: ("bfloat16", "float16", "float32"),
    lax.DotAlgorithmPreset.F64_F64_F64: ("float64",),
}


def as_precision(precision: Any) -> Precision:
    if precision is None or isinstance(precision, Algorithm):
        return precision
    if isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__:
        return lax.DotAlgorithmPreset[precision]
    # A pair has one entry for each operand; the higher serves both.
    entries = precision if isinstance(precision, tuple | list) else (precision,)
    try:
        return max(map(lax.Precision, entries), key=lambda entry: entry.value)
    except (TypeError, ValueError):
        raise ValueError(
            "precision must be None, 'default', 'high', 'highest', a lax.Precision or a dot "
            f"algorithm, got {precision!r}"
        ) from None


def resolve(precision: Precision, dtype: np.dtype) -> Precision:
    """With JAX's default in the place of None. An algorithm stays only if it needs XLA."""
    if precision is None:
        precision = as_precision(jax.config.values["jax_default_matmul_precision"])
    if precision is lax.DotAlgorithmPreset.DEFAULT:
        return lax.Precision.DEFAULT
    if isinstance(precision, lax.DotAlgorithmPreset) and dtype.name in _EXACT.get(precision, ()):
        return lax.Precision.HIGHEST
    return precision
