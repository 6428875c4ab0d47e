"""The paged write on a TPU, in place: the pools stay in HBM and only touched tiles are copied.

Tokens are written in *waves*, one for each grid step. All of a wave's copies are in flight at once,
no two of them have the same target, and all are awaited before the next wave begins. Each wave's
plan is fetched into scalar memory by itself, so the number of tokens has no limit.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kernellib.backends import tpu
from kernellib.backends.errors import UnsupportedError
from kernellib.backends.options import KernelOptions

Pools = Sequence[jax.Array]

_ROWS = tpu.SUBLANES  # A *slab* is this many neighbouring slots: the least that a copy can address.
_WAVE_BYTES = 2 * tpu.MIB  # On chip, for each pool.
_SMALL_POOL = tpu.MIB


def write(
    pools: Sequence[jax.Array],
    news: Sequence[jax.Array],
    slots: jax.Array,
    *,
    layout: str,
    consecutive: bool,
    options: KernelOptions,
) -> Pools:
    shape, dtype = pools[0].shape, pools[0].dtype
    tpu.require_dtype("key_pages", dtype, (*tpu.FLOATS, np.int8))
    _, heads, seq, head_dim = news[0].shape
    page_size = shape[2 if layout == "heads_first" else 1]
    slab_bytes = heads * _ROWS * pl.align_to(head_dim, tpu.LANES) * dtype.itemsize
    if slab_bytes > _WAVE_BYTES // 2:
        raise UnsupportedError(f"{heads} heads of {head_dim} do not fit the TPU kernel's buffers")
    copies = options.tile_sizes(copies=min(128, _WAVE_BYTES // slab_bytes))["copies"]

    # See the pools as [groups, heads, slots, head_dim], or as [slots, heads, head_dim] where whole
    # tiles hold nothing but one token's heads. Either is free where it is how XLA stores them.
    stored = tpu.storage_order(shape, dtype)
    fills_tiles = heads % _ROWS == 0 or (heads in (2, 4) and heads * dtype.itemsize >= 4)
    by_token = layout == "pages_first" and fills_tiles
    order = (0, 2, 1, 3) if layout == "pages_first" and not by_token else (0, 1, 2, 3)
    view: tuple[int, ...]
    if by_token:
        view, multiples = (-1, heads, head_dim), {2: tpu.LANES}
    else:
        groups = 1 if layout == "heads_first" else shape[0]
        view, multiples = (groups, heads, -1, head_dim), {2: _ROWS, 3: tpu.LANES}
    # Where head_dim is not innermost, XLA's own scatter copies the pools too.
    is_free = head_dim % tpu.LANES == 0 and (by_token or page_size % _ROWS == 0)
    if not is_free and stored[-1] == 3 and pools[0].size * dtype.itemsize > _SMALL_POOL:
        raise UnsupportedError(
            f"pages of {page_size} x {head_dim} are not whole {_ROWS} x {tpu.LANES} tiles, so the "
            "TPU kernel would copy the pools"
        )
    viewed = [pool.transpose(order).reshape(view) for pool in pools]
    pools = [tpu.pad_to_multiples(pool, multiples) for pool in viewed]
    news = [tpu.pad_to_multiples(new, {3: tpu.LANES}) for new in news]

    if by_token:
        written = _write_tokens(pools, news, slots, copies, options)
    else:
        # Count the slots as they lie in the padded pools.
        per_group, padded = viewed[0].shape[2], pools[0].shape[2]
        if padded != per_group:
            slots = jnp.where(slots < 0, -1, slots // per_group * padded + slots % per_group)
        in_runs = consecutive and seq > 1 and page_size % _ROWS == 0
        written = (_merge_runs if in_runs else _merge_tokens)(pools, news, slots, copies, options)
    return [
        lax.slice(pool, [0] * pool.ndim, viewed[0].shape)
        .reshape([shape[axis] for axis in order])
        .transpose(order)
        for pool in written
    ]


def _token_waves(
    news: Sequence[jax.Array], slots: jax.Array, copies: int
) -> tuple[list[jax.Array], pl.BlockSpec, jax.Array]:
    """The tokens as [tokens, heads, head_dim], a wave's block of them, and each wave's slots."""
    size, (_, heads, _, head_dim) = min(copies, slots.size), news[0].shape
    tokens = [new.swapaxes(1, 2).reshape(-1, heads, head_dim) for new in news]
    spec = pl.BlockSpec((size, heads, head_dim), lambda wave: (wave, 0, 0))
    return tokens, spec, tpu.pad_to_multiples(slots.ravel(), {0: size}, -1).reshape(-1, size)


def _write_tokens(
    pools: Sequence[jax.Array],
    news: Sequence[jax.Array],
    slots: jax.Array,
    copies: int,
    options: KernelOptions,
) -> Pools:
    tokens, spec, slots = _token_waves(news, slots, copies)
    # Of the tokens that name one slot, only the last is copied.
    is_overwritten = jnp.triu(slots[:, :, None] == slots[:, None, :], 1).any(2)
    plan = jnp.where(is_overwritten, -1, slots)[:, None]
    return _call(_token_kernel, plan, tokens, spec, pools, [], options)


def _merge_tokens(
    pools: Sequence[jax.Array],
    news: Sequence[jax.Array],
    slots: jax.Array,
    copies: int,
    options: KernelOptions,
) -> Pools:
    """Each token is one edit of a slab."""
    tokens, spec, slots = _token_waves(news, slots, copies)

    def rows(new: tpu.Ref, edit: jax.Array, plan: tpu.Ref) -> jax.Array:
        return _widen(new[edit])[:, None, :]

    # Dividing by a shift keeps -1 as it is, in one instruction.
    edits = [slots >> _ROWS.bit_length() - 1, 1 << (slots & _ROWS - 1)]
    return _merge(rows, edits, tokens, spec, pools, options)


def _merge_runs(
    pools: Sequence[jax.Array],
    news: Sequence[jax.Array],
    slots: jax.Array,
    copies: int,
    options: KernelOptions,
) -> Pools:
    """Each run of eight tokens, rolled into line with the slabs, is two edits: one for each."""
    batch, heads, seq, head_dim = news[0].shape
    runs = min(pl.cdiv(seq, _ROWS), max(1, copies // 2))
    sequences = min(batch, max(1, copies // 2 // runs))
    steps = pl.cdiv(seq, runs * _ROWS)
    spec = pl.BlockSpec(
        (sequences, heads, runs * _ROWS, head_dim),
        lambda wave: (lax.div(wave, steps), 0, lax.rem(wave, steps), 0),
    )
    slots = tpu.pad_to_multiples(slots, {0: sequences, 1: runs * _ROWS}, -1)
    # Split the runs while the waves are innermost: an innermost axis of 8 is padded to 128.
    by_place = slots.reshape(-1, sequences * runs * _ROWS).T
    slots = by_place.reshape(sequences * runs, _ROWS, -1).transpose(2, 0, 1)
    slots = jnp.repeat(slots, 2, axis=1)
    token, half = tpu.iota(slots.shape, 2), tpu.iota(slots.shape, 1) % 2
    shift = jnp.where(slots < 0, 0, (slots - token) % _ROWS)
    is_member = (slots >= 0) & ((token + shift) // _ROWS == half)
    slab = jnp.where(is_member, slots // _ROWS, -1).max(2)
    mask = jnp.where(is_member, 1 << slots % _ROWS, 0).sum(2, dtype=np.int32)

    def rows(new: tpu.Ref, edit: jax.Array, plan: tpu.Ref) -> jax.Array:
        run = lax.div(edit, 2)
        first = pl.multiple_of(lax.rem(run, runs) * _ROWS, _ROWS)
        return pltpu.roll(_widen(new[lax.div(run, runs), :, pl.ds(first, _ROWS)]), plan[2, edit], 1)

    return _merge(rows, [slab, mask, shift.max(2)], news, spec, pools, options)


def _merge(
    rows: Callable[..., jax.Array],
    edits: Sequence[jax.Array],
    news: Sequence[jax.Array],
    spec: pl.BlockSpec,
    pools: Sequence[jax.Array],
    options: KernelOptions,
) -> Pools:
    """Applies edits, given as [waves, edits] arrays: the slab or -1, its rows as bits, and more."""
    slab, (_, heads, _, head_dim) = edits[0], pools[0].shape
    # A slab's edits all go to the buffer of the first, which alone copies it in and out.
    is_same = slab[:, :, None] == slab[:, None, :]
    size = slab.shape[1]
    buffer = jnp.where(is_same, tpu.iota(is_same.shape, 2), size).min(2)
    plan = jnp.stack([*edits, jnp.where(slab < 0, -1, buffer)], axis=1)
    buffers = [pltpu.VMEM((size, heads, _ROWS, head_dim), pools[0].dtype)] * len(pools)
    kernel = functools.partial(_merge_kernel, rows=rows)
    return _call(kernel, plan, news, spec, pools, buffers, options)


def _call(
    kernel: Callable[..., None],
    plan: jax.Array,
    news: Sequence[jax.Array],
    spec: pl.BlockSpec,
    pools: Sequence[jax.Array],
    buffers: Sequence[Any],
    options: KernelOptions,
) -> Pools:
    plan_spec = pl.BlockSpec(
        (None, *plan.shape[1:]), lambda wave: (wave, 0, 0), memory_space=pltpu.SMEM
    )
    count = len(pools)
    in_place = [pl.BlockSpec(memory_space=pl.ANY)] * len(pools)

    def grouped(plan: tpu.Ref, *refs: tpu.Ref) -> None:
        news, _, pools, *buffers = (refs[i : i + count] for i in range(0, len(refs) - 1, count))
        kernel(plan, news, pools, *buffers, refs[-1])

    return tpu.call(
        grouped,
        plan,
        *news,
        *pools,
        name="paged_write",
        out_shape=[jax.ShapeDtypeStruct(pool.shape, pool.dtype) for pool in pools],
        grid=(plan.shape[0],),
        in_specs=[plan_spec, *[spec] * len(news), *in_place],
        out_specs=in_place,
        scratch_shapes=[*buffers, pltpu.SemaphoreType.DMA],
        aliases={1 + len(news) + i: i for i in range(len(pools))},
        semantics=["arbitrary"],
        options=options,
    )


def _copy_all(
    count: int, is_wanted: Callable[[Any], Any], ends: Callable[[Any], Any], semaphore: tpu.Ref
) -> None:
    """Starts the copies between `ends(i)` for each wanted `i`, then awaits the very same ones."""

    def each(action: Callable[[Any], None]) -> None:
        @pl.loop(0, count)
        def _(index: jax.Array) -> None:
            @pl.when(is_wanted(index))
            def _() -> None:
                for source, target in ends(index):
                    action(pltpu.make_async_copy(source, target, semaphore))

    each(lambda copy: copy.start())
    each(lambda copy: copy.wait())


def _token_kernel(
    plan: tpu.Ref, news: Sequence[tpu.Ref], pools: Sequence[tpu.Ref], semaphore: tpu.Ref
) -> None:
    def ends(token: jax.Array) -> list[tuple[tpu.Ref, tpu.Ref]]:
        slot = plan[0, token]
        return [(new.at[token], pool.at[slot]) for new, pool in zip(news, pools, strict=True)]

    _copy_all(plan.shape[1], lambda token: plan[0, token] >= 0, ends, semaphore)


def _merge_kernel(
    plan: tpu.Ref,
    news: Sequence[tpu.Ref],
    pools: Sequence[tpu.Ref],
    buffers: Sequence[tpu.Ref],
    semaphore: tpu.Ref,
    rows: Callable[..., jax.Array],
) -> None:
    fields, count = plan.shape
    slabs_per_group = pools[0].shape[2] // _ROWS

    def owns_buffer(edit: jax.Array) -> jax.Array:
        return plan[fields - 1, edit] == edit

    def inward(edit: jax.Array) -> list[tuple[tpu.Ref, tpu.Ref]]:
        slab = plan[0, edit]
        group, slab = lax.div(slab, slabs_per_group), lax.rem(slab, slabs_per_group)
        place = group, slice(None), pl.ds(pl.multiple_of(slab * _ROWS, _ROWS), _ROWS)
        return [(pool.at[place], kept.at[edit]) for pool, kept in zip(pools, buffers, strict=True)]

    def keeps_old_rows(edit: jax.Array) -> jax.Array:
        return owns_buffer(edit) & (plan[1, edit] != 2**_ROWS - 1)

    _copy_all(count, keeps_old_rows, inward, semaphore)

    @pl.loop(0, count)
    def _(edit: jax.Array) -> None:
        buffer = plan[fields - 1, edit]

        @pl.when(buffer >= 0)
        def _() -> None:
            is_new = plan[1, edit] >> tpu.iota(buffers[0].shape[1:], 1) & 1 == 1
            for new, kept in zip(news, buffers, strict=True):
                merged = jnp.where(is_new, rows(new, edit, plan), _widen(kept[buffer]))
                kept[buffer] = _narrow(merged, kept.dtype)

    _copy_all(count, owns_buffer, lambda edit: [ends[::-1] for ends in inward(edit)], semaphore)


def _widen(x: jax.Array) -> jax.Array:
    """The bits of `x` in int32, where every chip can select and roll them, and none is changed."""
    return lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}")).astype(np.int32)


def _narrow(bits: jax.Array, dtype: np.dtype) -> jax.Array:
    return lax.bitcast_convert_type(bits.astype(f"i{dtype.itemsize}"), dtype)
