"""Seeded calls of `paged_attention`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import kernellib as kl
from tests.kernellib import reference
from tests.kernellib.reference import FLOATS, assert_close, normal

POOL_DTYPES = [*FLOATS, *map(np.dtype, (np.int8, jnp.float8_e4m3fn, jnp.float8_e5m2))]


@functools.cache
def jitted(**options):
    return jax.jit(functools.partial(kl.paged_attention, **options))


def drawn(seed, dtype, longest, is_ragged):
    """Shuffled, shared and missing pages, uneven lengths, and NaN wherever nothing may be read."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    batch, kv_heads, group = (
        pick(1, 3, 6) if is_ragged else pick(1, 3),
        pick(1, 2),
        pick(1, 2, 3, 4, 9),
    )
    q_len, page_size = pick(1, 1, 2, 5, 19), pick(1, 5, 16, 48)
    head_dim, value_dim = pick((3, 1), (16, 72), (41, 32), (128, 128))
    columns = longest // page_size + 1
    table = rng.permutation(batch * columns + 2)[2:].reshape(batch, columns).astype(np.int32)
    table[:, 0] = table[0, 0]
    table[rng.random(table.shape) < 0.1] = -1
    lengths = [longest, pick(0, 1, page_size), rng.integers(longest)]
    lengths = np.int32([*lengths, *rng.integers(longest, size=max(batch - 3, 0))][:batch])
    q_lens = np.full(batch, q_len)
    if is_ragged:
        q_lens = np.int32([min(pick(0, 1, 1, 2, 5, 33, 64, 70), length) for length in lengths])
    every = {
        "scale": -0.11,
        "window": pick(1, 7, longest // 2),
        "soft_cap": pick(0.5, 30.0, 1e6),
        "sinks": 3 * normal(kv_heads * group, seed=seed),
    }
    options = {name: value for name, value in every.items() if pick(False, True)}
    if dtype.itemsize == 1:
        options |= {"key_scale": 1 / 16, "value_scale": np.float32([0.1, 0.05][:kv_heads])}

    is_read = np.zeros((table.size + 2, page_size), bool)
    for pages, length, count in zip(table, lengths, q_lens, strict=True):
        first = max(length - count + 1 - options.get("window", longest + 1), 0)
        seen = np.arange(first if count else length, length)
        seen = seen[pages[seen // page_size] >= 0]
        is_read[pages[seen // page_size], seen % page_size] = True
    pools = []
    for width in (head_dim, value_dim):
        pool = rng.standard_normal((kv_heads, *is_read.shape, width)) * (
            16 if dtype.itemsize == 1 else 1
        )
        pool[:, ~is_read] = 127 if dtype == np.int8 else np.nan
        pools.append(pool.astype(dtype))
    if pick(False, True):
        pools, options["layout"] = [np.moveaxis(x, 0, 2) for x in pools], "pages_first"
    if is_ragged:
        tokens = q_lens.sum() + pick(0, 1, 40)
        queries = normal((tokens, kv_heads * group, head_dim), pick(*FLOATS, FLOATS[0]), seed)
        queries[q_lens.sum() :] = np.nan
        return (queries, *pools, table, lengths, q_lens), options
    queries = normal((batch, kv_heads * group, q_len, head_dim), pick(*FLOATS, FLOATS[0]), seed)
    return (queries, *pools, table, lengths), options


@functools.cache
def drawn_with_reference(seed, dtype, longest, is_ragged):
    args, options = drawn(seed, dtype, longest, is_ragged)
    if not is_ragged:
        return args, options, reference.paged_attention(*args, **options)
    expected = reference.ragged_attention(*args, **options)
    return args[:5], options | {"query_lengths": args[5]}, expected


def check_drawn(implementation, seed, dtype, longest, is_ragged=False):
    args, options, expected = drawn_with_reference(seed, dtype, longest, is_ragged)
    actual = kl.paged_attention(*args, implementation=implementation, **options)
    assert actual.dtype == args[0].dtype
    assert_close(actual, expected, 2e-5)
