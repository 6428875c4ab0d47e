import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernellib as kl
from kernellib.ops.paged_kv import addressing
from tests.kernellib import reference
from tests.kernellib.case import Case, ints
from tests.kernellib.paged_writes import (
    LAYOUTS,
    assert_same_bits,
    check_table,
    expected_write,
    random_pair,
    random_pools,
    write_copies,
)
from tests.kernellib.reference import FLOATS, examples, normal, wide

DTYPES = [*FLOATS, *map(np.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8))]


def check_slots(implementation, pools, tokens, slots, layout="heads_first", traced=False):
    expected = [
        reference.write_slots(pool, new, np.asarray(slots), layout)
        for pool, new in zip(pools, tokens, strict=True)
    ]
    arrays = *map(jnp.array, pools), *tokens, slots
    write = functools.partial(kl.paged_write_slots, layout=layout, implementation=implementation)
    actual = (jax.jit(write) if traced else write)(*arrays)
    assert_same_bits(actual, expected)


def test_negative_slot_does_not_wrap(implementation):
    new = jnp.array([5.0, 9.0]).reshape(2, 1, 1)
    pools = jnp.zeros((1, 2, 2, 1)), jnp.zeros((1, 2, 2, 1))
    for pool in kl.paged_write_slots(*pools, new, new, [1, -1], implementation=implementation):
        assert pool.ravel().tolist() == [0, 5, 0, 0]


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_consecutive_tokens_in_one_page_are_both_stored(implementation, dtype):
    pools = random_pools(1, 3, 16, 128, dtype)
    check_table(implementation, pools, random_pair((1, 1, 2, 128), dtype), [2, 0], 3)
    check_slots(implementation, pools, random_pair((2, 1, 128), dtype), [19, 20])


@st.composite
def pools_and_rng(draw, implementation):
    heads, page_size = draw(st.integers(1, 3)), draw(st.sampled_from([1, 4, 16]))
    head_dim = draw(st.sampled_from([3, 64, 128]))
    dtype = draw(st.sampled_from(reference.served(implementation, DTYPES)))
    layout = draw(st.sampled_from(LAYOUTS))
    pools = random_pools(heads, 9, page_size, head_dim, dtype, layout)
    return pools, layout, heads, page_size, np.random.default_rng(draw(st.integers(0, 99)))


@examples(10)
@given(st.data(), st.integers(1, 2), st.booleans())
def test_table_form_matches_numpy(implementation, data, batch, has_lengths):
    pools, layout, heads, page_size, rng = data.draw(pools_and_rng(implementation))
    seq = rng.integers(1, 2 * page_size + 1)
    table = (rng.permutation(9) - 1)[: 4 * batch].reshape(batch, 4)
    tokens = random_pair((batch, heads, seq, pools[0].shape[-1]), pools[0].dtype)
    offsets = rng.integers(0, 4 * page_size - seq + 1, batch)
    lengths = rng.integers(0, seq + 1, batch) if has_lengths else None
    check_table(implementation, pools, tokens, table, offsets, lengths=lengths, layout=layout)


@examples(8)
@given(st.data(), st.integers(1, 7))
def test_slots_form_matches_numpy(implementation, data, count):
    pools, layout, heads, page_size, rng = data.draw(pools_and_rng(implementation))
    tokens = random_pair((count, heads, pools[0].shape[-1]), pools[0].dtype)
    check_slots(implementation, pools, tokens, rng.permutation(9 * page_size)[:count] - 2, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_write_large_enough_for_threads(cpu_implementation, layout):
    pools, table = random_pools(3, 70, 16, 96, layout=layout), np.arange(70)[::-1] // 2 * 2
    table[1::2] += 1
    check_table(cpu_implementation, pools, random_pair((1, 3, 1001, 96)), table, 7, layout=layout)


@pytest.mark.parametrize("dtype", DTYPES[:5])
def test_native_stores_every_bit_pattern_as_it_came(dtype):
    bits = np.random.default_rng(0).integers(0, 256, (4, 1, 4096), np.uint8).view(dtype)
    pools = [np.repeat(bits[None, ::-1], 2, axis=2)] * 2
    check_slots("native", pools, [bits[:2], bits[2:]], [5, 2])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("slot", [5, -1])
def test_one_bfloat16_token(implementation, layout, slot):
    pools = random_pools(2, 2, 4, 8, jnp.bfloat16, layout)
    check_slots(implementation, pools, random_pair((1, 2, 8), jnp.bfloat16), [slot], layout)


def test_wild_traced_slots_are_skipped(implementation):
    slots = jnp.array([8, 2**31 - 1, -(2**31), 3, -8])
    check_slots(
        implementation, random_pools(2, 2, 4, 8), random_pair((5, 2, 8)), slots, traced=True
    )


def test_the_later_of_two_tokens_with_one_slot_stays(implementation):
    pools = random_pools(2, 2, 4, 8)
    check_slots(implementation, pools, random_pair((6, 2, 8)), [3, 5, 3, -1, 3, 5])
    check_table(implementation, pools, random_pair((2, 2, 3, 8)), np.array([[1], [1]]), ints(0, 1))


@pytest.mark.parametrize("tokens", [1, 7, 2500])
def test_where_writes_run_in_any_order_each_slot_has_one_token(tokens):
    slots = np.random.default_rng(0).integers(-1, tokens, 2 * tokens, np.int32)
    last = {slot: token for token, slot in enumerate(slots)}
    expected = [slot if last[slot] == token else -1 for token, slot in enumerate(slots)]
    assert addressing.last_only(jnp.array(slots).reshape(2, -1)).ravel().tolist() == expected


@pytest.mark.parametrize("dtype", DTYPES[:5])
def test_subnormals_zeros_and_infinities_are_stored_as_they_came(implementation, dtype):
    if not reference.served(implementation, [dtype]):
        pytest.skip("the kernel declines this dtype")
    limits = jnp.finfo(dtype)
    tiny, largest = float(limits.smallest_subnormal), float(limits.max)
    row = np.array([tiny, -tiny, 3 * tiny, 0.0, -0.0, largest, -np.inf, 1]).astype(dtype)
    pools = [np.tile(row[::-1], (1, 2, 4, 1))] * 2
    check_slots(implementation, pools, [np.tile(row, (2, 1, 1))] * 2, [5, 2])


def test_64_bit_slots_do_not_wrap_into_range(implementation):
    with jax.enable_x64():
        slots = jnp.array([2**32 + 1, 2, -(2**32) + 3])
        check_slots(
            implementation, random_pools(1, 2, 4, 8), random_pair((3, 1, 8)), slots, traced=True
        )


def test_wild_traced_tables_store_only_what_is_in_range(implementation):
    pools, tokens = random_pools(1, 4, 2, 8), random_pair((5, 1, 2, 8))
    table = jnp.array([[4, 2**31 - 1], [2**30, 0], [1, 2], [3, 3], [3, 3]])
    offsets = jnp.array([1, 1, 3, 2**31 - 1, -1])
    lengths = jnp.array([2, 2**31 - 1, 9, 2, 2])
    arrays = *map(jnp.array, pools), *tokens, table, offsets
    write = jax.jit(functools.partial(kl.paged_write, implementation=implementation))
    actual = write(*arrays, lengths=lengths)
    expected = [
        reference.write_slots(pool, [new[1, :, 1], new[2, :, 0]], [0, 5])
        for pool, new in zip(pools, tokens, strict=True)
    ]
    assert_same_bits(actual, expected)


@pytest.mark.parametrize(("batch", "seq", "pages"), [(0, 2, 3), (1, 0, 3), (1, 2, 0)])
def test_zero_sized(implementation, batch, seq, pages):
    pools, tokens = random_pools(2, pages, 4, 8), random_pair((batch, 2, seq, 8))
    table = np.full((batch, 1), pages - 1)
    actual = kl.paged_write(*pools, *tokens, table, 0, implementation=implementation)
    assert [np.array_equal(ours, pool) for ours, pool in zip(actual, pools, strict=True)] == [
        True
    ] * 2


def test_eager_write_is_in_place(cpu_implementation):
    pools = [jnp.array(pool) for pool in random_pools(2, 8, 4, 8)]
    addresses = [pool.unsafe_buffer_pointer() for pool in pools]
    new = kl.paged_write(
        *pools, *random_pair((1, 2, 1, 8)), [3], 0, implementation=cpu_implementation
    )
    assert [pool.unsafe_buffer_pointer() for pool in new] == addresses
    assert all(pool.is_deleted() for pool in pools)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_compiled_write_aliases_the_pools_and_needs_no_copy(cpu_implementation, dtype, layout):
    shape = (2, 256, 16, 256) if layout == "heads_first" else (256, 16, 2, 256)
    pool, token = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct((1, 2, 1, 256), dtype)
    options = {"layout": layout, "implementation": cpu_implementation}
    write = kl.prepare_paged_write(pool, pool, token, token, np.arange(256), 0, **options)
    memory = write.memory_analysis()
    assert memory.alias_size_in_bytes == 2 * pool.size * dtype.itemsize
    assert memory.temp_size_in_bytes < 64 * 1024


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, jnp.float8_e4m3fn])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_prefill_copies_neither_the_pools_nor_the_tokens(cpu_implementation, dtype, layout):
    shape = (2, 256, 16, 512) if layout == "heads_first" else (256, 16, 2, 512)
    pool, tokens = (jax.ShapeDtypeStruct(each, dtype) for each in (shape, (1, 2, 2048, 512)))
    options = {"layout": layout, "implementation": cpu_implementation}
    write = kl.prepare_paged_write(pool, pool, tokens, tokens, np.arange(256), 0, **options)
    assert write.memory_analysis().temp_size_in_bytes < tokens.size / 8


def test_prepared_write_takes_new_values_and_lengths(cpu_implementation):
    expected, tokens = random_pools(2, 6, 4, 8), random_pair((2, 2, 3, 8))
    pools, table = [jnp.array(pool) for pool in expected], np.array([[4, 1], [0, 5]])
    write = kl.prepare_paged_write(
        *pools, *tokens, table, 0, lengths=[3, 3], implementation=cpu_implementation
    )
    for offset, lengths in ((0, [3, 1]), (jnp.int32(3), [2, 0]), (np.int32(5), [1, 3])):
        pools = write(*pools, *tokens, table, offset, lengths=np.array(lengths))
        expected = [
            reference.paged_write(pool, new, table, int(offset), lengths)
            for pool, new in zip(expected, tokens, strict=True)
        ]
    assert_same_bits(pools, expected)


def test_jax_paged_attention_reads_back_what_was_written(implementation):
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

    keys, values = normal((2, 2, 7, 8), seed=1), normal((2, 2, 7, 8), seed=2)
    queries, lengths, table = normal((2, 2, 8)), np.array([7, 5]), np.array([[3, 0], [1, 4]])
    pools = [jnp.full((5, 4, 2, 8), 99.0) for _ in range(2)]
    options = {"lengths": lengths, "layout": "pages_first", "implementation": implementation}
    pools = kl.paged_write(*pools, keys, values, table, 0, **options)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        indices = [jnp.array(x, np.int32) for x in (lengths, table, [0, 1, 2], [2])]
        merged = jnp.stack(pools, axis=3).reshape(5, 4, 4, 8)
        actual = ref_ragged_paged_attention(jnp.array(queries), merged, *indices)
    for b, length in enumerate(lengths):
        weights = np.exp(np.einsum("hd,htd->ht", wide(queries[b]), keys[b, :, :length]))
        weights /= weights.sum(axis=1, keepdims=True)
        expected = np.einsum("ht,htd->hd", weights, values[b, :, :length])
        np.testing.assert_allclose(actual[b], expected, atol=1e-5)


ONES = np.ones((1, 2, 3, 8), np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"page_table": [0, 4]}, ValueError, "page_table must be below the pools' 4 pages, got 4"),
        ({"page_table": [[0, 1], [2, 3]]}, ValueError, r"page_table must have shape \(1, "),
        ({"page_table": [0.0, 1.0]}, TypeError, "page_table must hold integers"),
        ({"offsets": 6}, ValueError, "position 8, but page_table covers only 8"),
        ({"offsets": -1}, ValueError, "offsets must not be negative"),
        ({"offsets": 2**32}, ValueError, "offsets must fit 32-bit"),
        ({"offsets": [0, 0]}, ValueError, r"offsets must be a scalar or have shape \(1,\)"),
        ({"lengths": [4]}, ValueError, "lengths must be from 0 to seq=3, got 4"),
        ({"keys": ONES[0]}, ValueError, r"keys must have shape \[batch, kv_heads, seq, head_dim\]"),
        ({"keys": ONES[..., :4]}, ValueError, "head_dim=8 of the heads_first pools"),
        ({"values": ONES[:, :, :1]}, ValueError, "values must have the shape of keys"),
        ({"values": ONES.astype("f2")}, TypeError, "values must have the dtype of key_pages"),
        ({"value_pages": ONES}, ValueError, "value_pages must have the shape of key_pages"),
        ({"layout": "NHD"}, ValueError, "layout must be one of"),
        ({"implementation": "mosaic_tpu"}, kl.UnsupportedError, "it runs on tpu"),
    ],
)
def test_bad_input_leaves_the_pools_intact(changes, error, message):
    before = random_pools(2, 4, 4, 8)
    pools = dict(zip(("key_pages", "value_pages"), map(jnp.array, before), strict=True))
    good = pools | {"keys": ONES, "values": ONES, "page_table": [0, 1], "offsets": 0}
    with pytest.raises(error, match=message):
        kl.paged_write(**good | changes)
    assert_same_bits(pools.values(), before)


def test_bad_slots_and_shared_pools_leave_the_pools_intact():
    pool, other, new = jnp.zeros((2, 4, 4, 8)), jnp.zeros((2, 4, 4, 8)), jnp.ones((1, 2, 8))
    with pytest.raises(ValueError, match="slots must be below the pools' 16 slots, got 16"):
        kl.paged_write_slots(pool, other, new, new, [16])
    with pytest.raises(ValueError, match=r"slots must have shape \(1,\)"):
        kl.paged_write_slots(pool, other, new, new, [1, 2])
    with pytest.raises(ValueError, match="are one array"):
        kl.paged_write_slots(pool, pool, new, new, [1])
    with pytest.raises(ValueError, match="16 slots, got 99"):
        kl.paged_write_slots(pool, other, new, new, jnp.array([99]))
    assert not pool.any()
    assert not other.any()


def test_debug_checks_report_from_inside_jit():
    @jax.jit
    def write(table):
        pools = jnp.zeros((2, 4, 4, 8)), jnp.zeros((2, 4, 4, 8))
        return kl.paged_write(*pools, ONES, ONES, table, 0)

    assert not write(jnp.array([7]))[0].any()
    with kl.debug_checks():
        assert write(jnp.array([3]))[0].any()
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="4 pages, got 7"):
            jax.block_until_ready(write(jnp.array([7])))
    # The failure would otherwise be raised again at exit.
    jax._src.dispatch.runtime_tokens.clear()


CASES = {
    "paged_write": Case(
        write_copies,
        expected_write,
        (
            *(normal((4, 4, 2, 3), seed=seed) for seed in (0, 1)),
            *(normal((2, 4, 3, 3), seed=seed) for seed in (2, 3)),
            ints([2, 0], [-1, 3]),
            ints(1, 0),
        ),
        {"heads": (0, 0, 1, 1, None, None), "pages": (1, 1, None, None, None, None)},
    ),
}
