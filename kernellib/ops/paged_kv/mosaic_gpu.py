"""The paged write on a GPU: a block copies one token's keys and values straight into the pools."""

from typing import Any

import jax
from jax.experimental import pallas as pl

from kernellib.backends import gpu
from kernellib.backends.options import KernelOptions

_DTYPES = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8")


def write(
    key_pages: jax.Array,
    value_pages: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    slots: jax.Array,
    *,
    layout: str,
    consecutive: bool,
    options: KernelOptions,
) -> tuple[jax.Array, jax.Array]:
    del consecutive  # A GPU stores single rows, so neighbours in a page need no care.
    gpu.require(options, key_pages, keys)
    gpu.require_dtype("key_pages", key_pages.dtype, _DTYPES)
    gpu.tile_sizes(options)
    batch, heads, seq, head_dim = keys.shape
    threads = gpu.Threads.covering(heads, head_dim, gpu.vector_length(keys.dtype, head_dim))
    tile_heads, tile_features = threads.shape
    heads_first = layout == "heads_first"

    def kernel(block: list[jax.Array], slots_ref: Any, *refs: Any) -> None:
        row, token, head, feature = block
        own_heads, features = pl.ds(head, tile_heads), pl.ds(feature, tile_features)
        # All three loads are in flight together.
        slot = slots_ref[row, token]
        source = (row, own_heads, token, features)
        tiles = [gpu.load(ref.at[source], threads.layout) for ref in refs[:2]]

        @pl.when(slot >= 0)
        def store() -> None:
            place = (own_heads, slot, features) if heads_first else (slot, own_heads, features)
            for pool_ref, tile in zip(refs[2:], tiles, strict=True):
                gpu.store(pool_ref.at[place], tile)

    run = gpu.launch(
        kernel,
        name="paged_write",
        grid=(batch, seq, gpu.Tiled(heads, tile_heads), gpu.Tiled(head_dim, tile_features)),
        options=options,
        unsafe_no_auto_barriers=True,  # Nothing is both read and written.
    )

    @pl.run_state
    def update(pool_refs: tuple[Any, Any]) -> None:
        run(slots, keys, values, *pool_refs)

    by_slot = (heads, -1, head_dim) if heads_first else (-1, heads, head_dim)
    new_keys, new_values = update((key_pages.reshape(by_slot), value_pages.reshape(by_slot)))
    return new_keys.reshape(key_pages.shape), new_values.reshape(value_pages.shape)
