"""The geometry of a page pool, and the checks of what is written to it."""

from typing import Any, NamedTuple

import jax

from kernellib.backends import checks

AXES = {
    "heads_first": ("kv_heads", "pages", "page_size", "head_dim"),
    "pages_first": ("pages", "page_size", "kv_heads", "head_dim"),
}


class Pool(NamedTuple):
    kv_heads: int
    pages: int
    page_size: int
    head_dim: int

    @classmethod
    def of(cls, shape: tuple[int, ...], layout: str) -> "Pool":
        return cls(**dict(zip(AXES[layout], shape, strict=True)))

    @property
    def slots(self) -> int:
        return self.pages * self.page_size


def check_operands(
    key_pages: Any, value_pages: Any, keys: Any, values: Any, layout: str, *token_axes: str
) -> Pool:
    if layout not in AXES:
        raise ValueError(f"layout must be one of {tuple(AXES)}, got {layout!r}")
    checks.require_rank("key_pages", key_pages, *AXES[layout])
    checks.require_rank("keys", keys, *token_axes)
    pool = Pool.of(key_pages.shape, layout)
    if value_pages.shape != key_pages.shape:
        raise ValueError(
            f"value_pages must have the shape of key_pages, {key_pages.shape}, "
            f"got {value_pages.shape}"
        )
    if (keys.shape[1], keys.shape[-1]) != (pool.kv_heads, pool.head_dim):
        raise ValueError(
            f"keys must have shape [{', '.join(token_axes)}] with the kv_heads={pool.kv_heads} and "
            f"head_dim={pool.head_dim} of the {layout} pools, got {keys.shape}"
        )
    if values.shape != keys.shape:
        raise ValueError(f"values must have the shape of keys, {keys.shape}, got {values.shape}")
    dtype = jax.dtypes.canonicalize_dtype(key_pages.dtype)
    for name, array in (("value_pages", value_pages), ("keys", keys), ("values", values)):
        if jax.dtypes.canonicalize_dtype(array.dtype) != dtype:
            raise TypeError(f"{name} must have the dtype of key_pages, {dtype}, got {array.dtype}")
    if pool.slots > checks.INT32_MAX:
        raise ValueError(f"key_pages must have fewer than 2**31 slots, got {pool.slots}")
    return pool
