"""Writes that quantise, and pools that differ in head_dim."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernellib as kl
from tests.kernellib import reference
from tests.kernellib.case import Case, ints
from tests.kernellib.paged_writes import (
    LAYOUTS,
    assert_same_bits,
    check_table,
    expected_write,
    random_pools,
    write_copies,
)
from tests.kernellib.reference import FLOATS, QUANTISED, normal, wide

TABLE, OFFSETS = [[2, 0], [-1, 3]], [3, 6]


def operands(widths, dtype, layout="heads_first", token_dtype=np.float32):
    pools = [random_pools(2, 4, 8, width, dtype, layout)[0] for width in widths]
    return pools, [(normal((2, 2, 9, x), seed=x) * 99).astype(token_dtype) for x in widths]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pools_may_differ_in_head_dim(implementation, layout):
    pools, tokens = operands((128, 24), jnp.bfloat16, layout, jnp.bfloat16)
    check_table(implementation, pools, tokens, TABLE, OFFSETS, layout=layout)


def check_scaled(implementation, widths, dtype, layout, token_dtype):
    (pools, tokens), scales = operands(widths, dtype, layout, token_dtype), ([0.3, 0.001], 7)
    expected = [
        reference.paged_write(pool, reference.quantise(new, s, dtype), TABLE, OFFSETS, None, layout)
        for pool, new, s in zip(pools, tokens, scales, strict=True)
    ]
    options = {"key_scale": scales[0], "value_scale": scales[1], "layout": layout}
    arrays = *map(jnp.array, pools), *tokens, TABLE, OFFSETS
    assert_same_bits(kl.paged_write(*arrays, implementation=implementation, **options), expected)


WAYS = [
    ((24, 24), QUANTISED[0], LAYOUTS[0], FLOATS[1]),
    ((67, 3), QUANTISED[1], LAYOUTS[1], FLOATS[0]),
    ((16, 8), QUANTISED[2], LAYOUTS[0], FLOATS[2]),
    ((8, 8), FLOATS[1], LAYOUTS[1], FLOATS[0]),
]


@pytest.mark.parametrize("way", WAYS)
def test_pools_store_the_quotient(implementation, way):
    check_scaled(implementation, *way)


@pytest.mark.parametrize("way", WAYS[:3])
def test_every_cpu_path_stores_the_quotient(cpu_path, way):
    check_scaled(cpu_path, *way)


@pytest.mark.parametrize("dtype", QUANTISED)
def test_ties_and_their_neighbours_round_once_and_the_rest_saturates(cpu_path, dtype):
    with np.errstate(invalid="ignore"):
        stored = np.unique(np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32))
    ties = 3 * (stored[1:] + stored[:-1]) / 2
    x = np.concatenate([ties, *(np.nextafter(ties, np.float32(to)) for to in (-1e9, 1e9))])
    x = np.append(x, np.float32([np.inf, -np.inf, np.nan, 1e30, -1e30, 1e-30]))[None, None]
    pools = [jnp.zeros((1, 1, 1, x.size), dtype) for _ in range(2)]
    options = {"key_scale": 3.0, "value_scale": 3.0, "implementation": cpu_path}
    keys, _ = kl.paged_write_slots(*pools, x, x, [0], **options)
    np.testing.assert_array_equal(wide(keys[0]), wide(reference.quantise(x, 3, dtype)))


def test_one_scale_alone_and_a_prepared_write():
    pools, (keys, values) = operands((8, 4), np.int8)
    values = reference.quantise(values, 1, np.int8)
    args = *map(jnp.array, pools), keys, values, TABLE, OFFSETS
    write = kl.prepare_paged_write(*args, key_scale=1.0)
    with pytest.raises(ValueError, match="key_scale must be positive"):
        write(*args, key_scale=0.0)
    stored = zip(pools, (reference.quantise(keys, 2, np.int8), values), strict=True)
    expected = [reference.paged_write(pool, new, TABLE, OFFSETS) for pool, new in stored]
    assert_same_bits(write(*args, key_scale=2.0), expected)


@pytest.mark.parametrize(
    ("chosen", "dtype", "stored_copies"),
    [(None, jnp.float8_e4m3fn, 0), ("xla", jnp.float8_e4m3fn, 0), ("xla", np.int8, 1)],
)
def test_the_quotient_is_no_temporary(chosen, dtype, stored_copies):
    def write(*args):
        return kl.paged_write_slots(*args, key_scale=2.0, value_scale=2.0, implementation=chosen)

    spec = jax.ShapeDtypeStruct
    pools = [spec((1, 64, 16, width), dtype) for width in (512, 64)]
    tokens = [spec((512, 1, width), jnp.bfloat16) for width in (512, 64)]
    compiled = jax.jit(write, donate_argnums=(0, 1)).lower(*pools, *tokens, spec((512,), np.int32))
    allowed = stored_copies * sum(x.size for x in tokens) + (16 << 10 if chosen else 4096)
    assert compiled.compile().memory_analysis().temp_size_in_bytes < allowed


def test_what_saturates_has_no_gradient():
    def total(keys):
        pools = [jnp.zeros((1, 1, 1, 3), jnp.float8_e4m3fn) for _ in range(2)]
        stored, _ = kl.paged_write_slots(*pools, keys, keys, [0], key_scale=2, value_scale=2)
        return stored.astype(np.float32).sum()

    assert jax.grad(total)(jnp.array([[[3.0, -896.0, 999.0]]])).ravel().tolist() == [0.5, 0.5, 0]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"key_scale": None}, TypeError, "keys must have the dtype.*key_scale quantises them"),
        ({"key_scale": [1.0, -1.0]}, ValueError, "key_scale must be positive.*got -1.0"),
        ({"value_scale": np.nan}, ValueError, "value_scale must be positive and finite"),
        ({"value_scale": 1e-50}, ValueError, "finite in float32, got 1e-50"),
        ({"key_scale": [1.0] * 3}, ValueError, r"a scalar or have shape \(2,\), got \(3,\)"),
        ({"keys": np.ones((2, 2, 9, 8), np.int8)}, TypeError, "with a scale, keys must be float"),
        ({"values": np.ones((2, 2, 9, 8))}, ValueError, "with the head_dim of value_pages"),
    ],
)
def test_bad_input_donates_nothing(changes, error, message):
    pools, (keys, values) = operands((8, 4), np.int8)
    pools = [*map(jnp.array, pools)]
    given = {"keys": keys, "values": values, "key_scale": 1, "value_scale": 1} | changes
    with pytest.raises(error, match=message):
        kl.paged_write(*pools, page_table=TABLE, offsets=OFFSETS, **given)
    assert not any(pool.is_deleted() for pool in pools)


def scaled_write(*args, **options):
    *rest, root, offsets = args
    return write_copies(*rest, offsets, key_scale=1 + root * root, value_scale=4, **options)


def expected_scaled_write(key_pages, value_pages, keys, values, table, root, offsets):
    stored = keys / (1 + root * root)[:, None, None], values / 4
    return expected_write(key_pages, value_pages, *stored, table, offsets)


CASES = {
    "scaled_write": Case(
        scaled_write,
        expected_scaled_write,
        (
            *(normal((4, 4, 2, width), seed=width) for width in (3, 2)),
            *(normal((2, 4, 3, width), seed=width + 2) for width in (3, 2)),
            ints([2, 0], [-1, 3]),
            normal(4),
            ints(1, 0),
        ),
        {"heads": (0, 0, 1, 1, None, 0, None), "pages": (1, 1, *[None] * 5)},
    ),
}
