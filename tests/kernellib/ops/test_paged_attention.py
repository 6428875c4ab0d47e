import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernellib as kl
from tests.kernellib.case import Case, ints
from tests.kernellib.paged_cache import POOL_DTYPES, check_drawn, jitted
from tests.kernellib.reference import assert_close, normal, wide
from tests.kernellib.reference import paged_attention as reference

SMALL = (
    normal((4, 8, 2, 4)),
    normal((4, 6, 2, 4), seed=1),
    normal((4, 6, 2, 3), seed=2),
    ints([0, 5, 2], [3, 1, -1], [0, 5, 4], [2, -1, -1]),
    ints(6, 3, 5, 0),
)
CASES = {
    "paged_attention": Case(
        kl.paged_attention,
        reference,
        SMALL,
        {"heads": (1, 0, 0, None, None), "batch": (0, None, None, 0, 0)},
        has_gradient=False,
        mosaic_declines=True,
    ),
}


@pytest.mark.parametrize("dtype", POOL_DTYPES, ids=str)
def test_drawn_calls_agree_with_float64(cpu_path, dtype):
    first = 100 * POOL_DTYPES.index(dtype)
    for seed in range(first, first + (3 if cpu_path == "xla" else 10)):
        check_drawn(cpu_path, seed, dtype, 90)


@pytest.mark.parametrize("seed", range(6))
def test_long_contexts_that_are_cut_into_parts(cpu_path, seed):
    check_drawn(cpu_path, seed, POOL_DTYPES[seed], 5000)


@pytest.mark.parametrize(("head_dim", "scale"), [(3, 0.0), (41, -0.11), (64, 2e-38), (130, 0.09)])
def test_a_bfloat16_prefill_loses_nothing_to_its_products(cpu_path, head_dim, scale):
    size = 1e19 if scale == 2e-38 else 1  # Then a product overflows unless it is scaled first.
    queries = (size * normal((1, 4, 23, head_dim))).astype(jnp.bfloat16)
    keys = (size * normal((2, 9, 7, head_dim), seed=1)).astype(jnp.bfloat16)
    args = queries, keys, normal((2, 9, 7, 20), jnp.bfloat16, 2), ints(range(9)), ints(61)
    actual = kl.paged_attention(*args, scale=scale, implementation=cpu_path)
    assert_close(actual, reference(*args, scale=scale), 2e-5)


def test_it_reads_what_a_quantising_write_stored(cpu_implementation):
    new = [normal((2, 2, 9, 8), seed=seed) for seed in (1, 2)]
    queries, table = normal((2, 4, 9, 8)), ints([4, 0, 2], [1, 5, 3])
    scales = {"key_scale": np.float32([1 / 32, 1 / 40]), "value_scale": 1 / 32}
    empty = [jnp.zeros((2, 6, 4, 8), np.int8) for _ in new]
    pools = kl.paged_write(*empty, *new, table, 0, **scales)
    actual = kl.paged_attention(
        queries, *pools, table, 9, implementation=cpu_implementation, **scales
    )
    by_token = (x.swapaxes(1, 2) for x in (queries, *new))
    expected = jax.nn.dot_product_attention(*by_token, is_causal=True).swapaxes(1, 2)
    np.testing.assert_allclose(actual, expected, atol=0.05)


@pytest.mark.parametrize(
    ("pages", "length", "window", "is_nan"),
    [
        ([3, 1], 8, 99, False),
        ([3, 1], 9, 99, True),
        ([3, 1], 12, 99, True),
        ([3, 1], 12, 1, True),
        ([3, 1], 2**31 - 1, 99, True),
        ([3, 1], -1, 99, True),
        ([3, 1], -(2**31), 99, True),
        ([3, 9], 8, 99, True),
        ([3, 4], 5, 99, True),
        ([2**31 - 1, 1], 8, 99, True),
        ([-(2**31), 1], 8, 99, False),  # Padding.
        ([3, 9], 4, 99, False),  # Past the length.
        ([9, 1], 8, 3, False),  # The first of the two queries sees from position 4 on.
        ([9, 1], 8, 4, True),
    ],
)
def test_a_traced_index_out_of_range_gives_nan_for_its_sequence(
    cpu_path, pages, length, window, is_nan
):
    queries, pools = normal((3, 4, 2, 5)), normal((2, 2, 4, 4, 5), seed=1)
    table, lengths = ints([0, 2], pages, [1, 0]), ints(7, length, 8)
    actual = jitted(window=window, implementation=cpu_path)(queries, *pools, table, lengths)
    expected = reference(queries, *pools, table, [7, 0 if is_nan else length, 8], window=window)
    expected[1] += np.nan if is_nan else 0
    assert_close(actual, expected, 1e-5)


def test_no_sequence_is_valid_or_the_cache_is_empty(cpu_implementation):
    attend, queries = jitted(implementation=cpu_implementation), normal((2, 1, 1, 3))
    pool, table = normal((1, 2, 4, 3)), ints([0], [1])
    assert np.isnan(attend(queries, pool, pool, table, ints(5, -1))).all()
    for pages, columns in ((pool[:, :0], table), (pool, table[:, :0]), (pool[:, :, :0], table)):
        actual = attend(queries, pages, pages, columns, ints(0, 1))
        np.testing.assert_array_equal(actual[:, 0, 0], [[0] * 3, [np.nan] * 3])


def test_judging_traced_indices_calls_nothing_on_the_host(cpu_implementation):
    assert "callback" not in jitted(implementation=cpu_implementation).lower(*SMALL).as_text()


def test_huge_logits_and_sinks_do_not_overflow(cpu_path):
    for options in ({"scale": 1e4}, {"scale": 1e4, "soft_cap": 5.0}, {"sinks": np.full(8, 1e4)}):
        actual = kl.paged_attention(*SMALL, implementation=cpu_path, **options)
        assert_close(actual, reference(*SMALL, **options), 1e-5)


def weight_of_the_second(logits, **options):
    keys, values = (np.float32(x).reshape(1, 1, 2, 1) for x in (logits, [0, 1]))
    query = np.ones((1, 1, 1, 1), np.float32)
    return kl.paged_attention(query, keys, values, [0], 2, **options).item()


LARGEST, LEAST = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)


@pytest.mark.parametrize("cap", [LARGEST, 1e38, 1e36, 2e4, 1e4, 3.0, 1e-3, 1e-30, LEAST])
def test_a_soft_cap_of_any_size(cpu_path, cap):
    for logits in ([0, 3], [0, -0.01], [-2, 1]):
        first, second = cap * np.tanh(wide(logits) / cap)
        actual = weight_of_the_second(logits, soft_cap=cap, implementation=cpu_path)
        assert actual == pytest.approx(1 / (1 + np.exp(first - second)), abs=1e-6)


def test_the_largest_soft_cap_tells_huge_logits_apart(cpu_path):
    assert weight_of_the_second([1e37, 2e37], soft_cap=LARGEST, implementation=cpu_path) == 1


def test_a_tiny_value_scale_is_not_lost_in_a_long_sum(cpu_path):
    pool, scales = np.full((1, 32, 16, 1), 100, np.int8), {"key_scale": 1, "value_scale": 1e-36}
    args = np.zeros((1, 1, 1, 1), np.float32), pool, pool, np.arange(32), 512
    actual = kl.paged_attention(*args, implementation=cpu_path, **scales)
    np.testing.assert_allclose(actual, 1e-34, rtol=1e-6)


@pytest.mark.parametrize("poisoned", range(3))
def test_a_nan_that_is_seen_reaches_its_sequence_and_no_other(cpu_path, poisoned):
    args = [x.copy() for x in SMALL]
    args[poisoned][1 if poisoned == 0 else np.s_[:, 3]] = np.nan
    is_nan = np.isnan(kl.paged_attention(*args, implementation=cpu_path))
    assert is_nan[1].all()
    assert not is_nan[[0, 2, 3]].any()


def test_float64_takes_xla():
    with jax.enable_x64():
        args = *(wide(x) for x in SMALL[:3]), *SMALL[3:]
        assert kl.explain(kl.paged_attention, *args)[0].implementation == "xla"
        np.testing.assert_allclose(kl.paged_attention(*args), reference(*args), atol=1e-13)


@pytest.mark.parametrize(("batch", "q_len", "columns"), [(0, 2, 3), (4, 0, 3), (4, 2, 0)])
def test_empty_arguments(batch, q_len, columns):
    queries, table = SMALL[0][:batch, :, :q_len], SMALL[3][:batch, :columns]
    actual = kl.paged_attention(queries, *SMALL[1:3], table, 0)
    np.testing.assert_array_equal(actual, np.zeros((batch, 8, q_len, 3), np.float32), strict=True)


def test_mapped_queries_share_the_pools_in_one_call():
    queries = np.stack([SMALL[0], -SMALL[0]])
    mapped = jax.jit(jax.vmap(lambda x: kl.paged_attention(x, *SMALL[1:])))
    assert "stablehlo.while" not in mapped.lower(queries).as_text()
    assert_close(mapped(queries)[1], reference(queries[1], *SMALL[1:]), 1e-5)


@pytest.mark.parametrize("dtype", POOL_DTYPES, ids=str)
@pytest.mark.parametrize("layout", ["heads_first", "pages_first"])
def test_its_memory_does_not_grow_with_the_cache(cpu_implementation, dtype, layout):
    def needed(pages):
        shape = (2, pages, 16, 64) if layout == "heads_first" else (pages, 16, 2, 64)
        args = jnp.ones((1, 4, 1, 64)), *[jnp.ones(shape, dtype)] * 2, jnp.arange(pages), 16 * pages
        options = {"key_scale": 1, "value_scale": 1, "implementation": cpu_implementation}
        attend = jax.jit(functools.partial(kl.paged_attention, layout=layout, **options))
        compiled, before = attend.lower(*args).compile(), kl.scratch_bytes()
        np.testing.assert_allclose(compiled(*args), 1, 1e-5)
        return compiled.memory_analysis().temp_size_in_bytes + kl.scratch_bytes() - before

    # More threads may join in, and each has a little scratch. The pools grow by 9 MB or more.
    assert needed(2560) <= needed(256) + (1 << 20)


def test_a_gradient_is_refused():
    with pytest.raises(TypeError, match="for inference, and has no gradient"):
        jax.grad(lambda x: kl.paged_attention(x, *SMALL[1:]).sum())(SMALL[0])


INT8 = dict.fromkeys(("key_pages", "value_pages"), np.zeros((4, 6, 2, 4), np.int8))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"queries": normal((4, 6, 2, 4))}, ValueError, "a multiple of .* kv_heads=4"),
        ({"queries": normal((4, 8, 2, 5))}, ValueError, r"\[batch, heads, q_len, 4\]"),
        ({"queries": normal((4, 8, 4))}, ValueError, "queries must have shape"),
        ({"queries": np.ones((4, 8, 2, 4), np.int32)}, TypeError, "queries must be float32"),
        ({"value_pages": normal((4, 5, 2, 3))}, ValueError, "the shape of key_pages"),
        ({"value_pages": normal((4, 6, 2, 3), np.float16)}, TypeError, "the dtype of key_pages"),
        (INT8 | {"key_scale": 1}, TypeError, "int8 pools need the key_scale and value_scale"),
        ({"page_table": SMALL[3][:3]}, ValueError, r"page_table must have shape \(4,"),
        ({"page_table": SMALL[3] + 1}, ValueError, "below the pools' 6 pages, got 6"),
        ({"lengths": 7}, ValueError, "from 0 to the 6 positions .* got 7"),
        ({"lengths": [1, -1, 1, 1]}, ValueError, "got -1"),
        ({"lengths": [1, 2]}, ValueError, r"lengths must be a scalar or have shape \(4,\)"),
        ({"lengths": 1.0}, TypeError, "lengths must hold integers"),
        ({"window": 0}, ValueError, "must be positive, got 0"),
        ({"soft_cap": 0}, ValueError, "soft_cap must be positive"),
        ({"soft_cap": 1e-60}, ValueError, "soft_cap must be positive"),
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"sinks": np.zeros(4)}, ValueError, r"sinks must have shape \(8,\)"),
        ({"key_scale": 0}, ValueError, "key_scale must be positive"),
        (
            {"value_scale": np.ones(8)},
            ValueError,
            r"value_scale must be a scalar or have shape \(4,",
        ),
        ({"layout": "flat"}, ValueError, "layout must be one of"),
    ],
)
def test_bad_input_is_named(changes, error, words):
    names = "queries", "key_pages", "value_pages", "page_table", "lengths"
    with pytest.raises(error, match=words):
        kl.paged_attention(**dict(zip(names, SMALL, strict=True)) | changes)
