"""The paged write on the CPU: rows are copied into the pools where they lie."""

import jax

from kernellib.backends import checks
from kernellib.backends.errors import UnsupportedError
from kernellib.backends.native import ffi

TAKES_STACKS = True


def write_unchecked(*operands: jax.Array, layout: str, consecutive: bool) -> list[jax.Array]:
    if jax.dtypes.itemsize_bits(dtype := operands[0].dtype) < 8:
        raise UnsupportedError(f"it copies whole bytes, and {dtype} is narrower")
    return _call("paged_write", operands, layout)


def can_scale(key_pages: jax.Array, value_pages: jax.Array, *tokens: jax.Array) -> bool:
    return key_pages.dtype in checks.QUANTISED and all(x.dtype in checks.FLOATS[:3] for x in tokens)


def write_scaled(*operands: jax.Array, layout: str) -> list[jax.Array]:
    return _call("scaled_write", operands[:-2], layout, *operands[-2:])


def _call(
    handler: str, operands: tuple[jax.Array, ...], layout: str, *scales: jax.Array
) -> list[jax.Array]:
    pools, tokens, indices = operands[:2], operands[2:4], operands[4:]
    if len(indices) == 1 and tokens[0].shape[2] == 1:
        # Back to the caller's shape, since XLA may copy bfloat16 to reshape it.
        tokens = tuple(x.squeeze(2) for x in tokens)
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in pools]
    arrays, heads_first = (*pools, *tokens, *scales, *indices), layout == "heads_first"
    return ffi.call(handler, results, arrays, {0: 0, 1: 1}, heads_first=heads_first)
