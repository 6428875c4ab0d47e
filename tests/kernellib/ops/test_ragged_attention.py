"""`paged_attention` with `query_lengths`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import kernellib as kl
from tests.kernellib.case import Case, ints
from tests.kernellib.paged_cache import POOL_DTYPES, check_drawn, jitted
from tests.kernellib.reference import assert_close, normal, ragged_attention, wide

SMALL = (
    normal((12, 8, 4)),
    normal((4, 6, 2, 4), seed=1),
    normal((4, 6, 2, 3), seed=2),
    ints([0, 5, 2], [3, 1, -1], [2, -1, -1], [0, 5, 4]),
    ints(6, 3, 2, 5),
    ints(5, 1, 0, 4),
)


def attend(*args, **options):
    return kl.paged_attention(*args[:5], query_lengths=args[5], **options)


def attend_traced(*args, **options):
    return jitted(**options)(*args[:5], query_lengths=args[5])


CASES = {
    "ragged_attention": Case(
        attend,
        ragged_attention,
        SMALL,
        {"heads": (1, 0, 0, None, None, None), "tokens": (0, None, None, None, None, None)},
        has_gradient=False,
        mosaic_declines=True,
    ),
}


@pytest.mark.parametrize("dtype", POOL_DTYPES, ids=str)
def test_drawn_calls_agree_with_float64(cpu_path, dtype):
    first = 100 * POOL_DTYPES.index(dtype)
    for seed in range(first, first + (4 if cpu_path == "xla" else 10)):
        check_drawn(cpu_path, seed, dtype, 90, is_ragged=True)


@pytest.mark.parametrize("seed", range(4))
def test_long_contexts_that_are_cut_into_parts(cpu_path, seed):
    check_drawn(cpu_path, seed, POOL_DTYPES[seed], 3000, is_ragged=True)


def test_one_program_serves_any_mix(cpu_path):
    queries, pools = normal((70, 4, 8)), normal((2, 2, 15, 16, 8), seed=1)
    args = queries, *pools, np.arange(15, dtype=np.int32).reshape(3, 5), ints(80, 70, 33)
    lowered = jitted(implementation=cpu_path).lower(*args, query_lengths=ints(1, 1, 1))
    compiled = lowered.compile()
    for mix in ([1, 1, 1], [0, 70, 0], [64, 1, 2], [1, 33, 33], [0, 0, 0], [32, 0, 1]):
        actual = compiled(*args, query_lengths=ints(*mix))
        assert_close(actual, ragged_attention(*args, mix), 1e-5)
        assert not np.asarray(actual)[sum(mix) :].any()


def test_scalars_and_one_row_of_a_table(cpu_implementation):
    queries, keys, values, table = SMALL[:4]
    for indices in ((table[0], 6, 4), (table, 2, 2), (table[:1], [5], 5)):
        actual = attend(queries, keys, values, *indices, implementation=cpu_implementation)
        assert_close(actual, ragged_attention(queries, keys, values, *indices), 1e-5)


def test_float64_takes_xla():
    with jax.enable_x64():
        args = *map(wide, SMALL[:3]), *SMALL[3:]
        assert kl.explain(attend, *args)[0].implementation == "xla"
        np.testing.assert_allclose(attend(*args), ragged_attention(*args), atol=1e-13)


def with_invalid(args, invalid, **options):
    """The reference, with NaN in the rows of the `invalid` sequences."""
    queries, keys, values, table, lengths, query_lengths = args
    ends = np.minimum(np.cumsum(np.maximum(query_lengths, 0), dtype=np.int64), len(queries))
    q_lens, lengths = np.diff(ends, prepend=0), lengths.copy()
    lengths[invalid] = 0
    expected = ragged_attention(queries, keys, values, table, lengths, q_lens, **options)
    for sequence in invalid:
        expected[ends[sequence] - q_lens[sequence] : ends[sequence]] = np.nan
    return expected


MOST = 2**31 - 1


@pytest.mark.parametrize(
    ("lengths", "query_lengths", "invalid"),
    [
        ([7, 3, 2, 5], [5, 1, 0, 4], [0]),
        ([6, 7, 2, MOST], [5, 1, 0, 4], [1, 3]),
        ([6, -1, -1, -MOST - 1], [5, 1, 0, 4], [1, 3]),
        ([4, 0, 2, 5], [5, 1, 0, 4], [0, 1]),  # More queries than tokens.
        ([6, 3, 2, 5], [6, 3, 2, 2], [3]),  # Past the rows.
        ([6, 3, 2, 5], [2, MOST, MOST, 2], [1]),
        ([6, 3, 2, 5], [2, -1, -MOST - 1, 4], []),
        ([6, 3, 99, 5], [5, 1, 0, 4], []),
    ],
)
def test_traced_lengths_out_of_range_give_nan_for_their_sequence(
    cpu_path, lengths, query_lengths, invalid
):
    args = *SMALL[:4], ints(*lengths), ints(*query_lengths)
    assert_close(attend_traced(*args, implementation=cpu_path), with_invalid(args, invalid), 1e-5)


@pytest.mark.parametrize(("window", "invalid"), [(1, [0]), (2, [0, 1])])
def test_a_traced_page_past_the_pools_gives_nan_only_if_it_is_needed(cpu_path, window, invalid):
    table = ints([9, 5, 2], [6, 1, 9], [9, 9, 9], [0, 5, 4])
    args = *SMALL[:3], table, *SMALL[4:]
    actual = attend_traced(*args, window=window, implementation=cpu_path)
    assert_close(actual, with_invalid(args, invalid, window=window), 1e-5)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shards_agree_on_which_sequences_are_invalid(cpu_implementation, axis_type):
    """The first sequence's fault lies past the rows of the first shard."""
    mesh = jax.make_mesh((4,), ("cut",), (axis_type,), devices=jax.devices("cpu")[:4])
    args = *SMALL[:4], ints(7, 3, 2, 5), SMALL[5]
    specs = jax.P("cut"), jax.P(), jax.P(), *[jax.P("cut")] * 3
    placed = jax.device_put(args, tuple(jax.NamedSharding(mesh, spec) for spec in specs))
    actual = attend_traced(*placed, window=3, implementation=cpu_implementation)
    assert_close(actual, with_invalid(args, [0], window=3), 1e-5)


def test_a_nan_in_one_sequence_or_in_the_unused_rows_reaches_no_other(cpu_path):
    queries = SMALL[0].copy()
    queries[[5, 10, 11]] = np.nan
    is_nan = np.isnan(attend(queries, *SMALL[1:], implementation=cpu_path))
    assert np.flatnonzero(is_nan.any((1, 2))).tolist() == [5]


@pytest.mark.parametrize(("tokens", "batch", "columns"), [(0, 4, 3), (12, 0, 3), (12, 4, 0)])
def test_empty_arguments(tokens, batch, columns):
    actual = attend(SMALL[0][:tokens], *SMALL[1:3], SMALL[3][:batch, :columns], 0, 0)
    np.testing.assert_array_equal(actual, np.zeros((tokens, 8, 3), np.float32), strict=True)


def test_a_table_with_no_pages_is_outgrown():
    actual = attend_traced(*SMALL[:3], SMALL[3][:, :0], *SMALL[4:])
    np.testing.assert_array_equal(actual[:, 0, 0], [np.nan] * 10 + [0] * 2)


def test_mapped_query_lengths(cpu_implementation):
    mixes = np.stack([SMALL[5], ints(1, 3, 2, 0)])
    mapped = jax.vmap(lambda mix: attend(*SMALL[:5], mix, implementation=cpu_implementation))
    expected = np.stack([ragged_attention(*SMALL[:5], mix) for mix in mixes])
    assert_close(mapped(mixes), expected, 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8])
def test_its_memory_grows_only_as_the_queries_do(cpu_implementation, dtype):
    def needed(tokens, pages):
        pool, table = jnp.ones((2, pages, 16, 64), dtype), jnp.arange(pages).reshape(2, -1)
        args = jnp.ones((tokens, 4, 64)), pool, pool, table, 8 * pages
        options = {"key_scale": 1, "value_scale": 1, "implementation": cpu_implementation}
        mix = {"query_lengths": ints(1, tokens - 1)}
        compiled, before = jitted(**options).lower(*args, **mix).compile(), kl.scratch_bytes()
        np.testing.assert_allclose(compiled(*args, **mix), 1, 1e-5)
        return compiled.memory_analysis().temp_size_in_bytes + kl.scratch_bytes() - before

    # More threads may join in, and each has a little scratch. The pools grow by 9 MB or more.
    least = needed(64, 256)
    assert needed(64, 2560) <= least + (1 << 20)
    # The queries take 1 MB. To gather one step's keys for each of them would take 134.
    assert needed(1024, 256) <= least + (4 << 20)


def test_the_tpu_kernel_declines():
    with kl.interpret(), pytest.raises(kl.UnsupportedError, match="no query_lengths"):
        attend(*SMALL, implementation="mosaic_tpu")


def test_a_gradient_is_refused():
    with pytest.raises(TypeError, match="for inference, and has no gradient"):
        jax.grad(lambda x: attend(x, *SMALL[1:]).sum())(SMALL[0])


def test_debug_checks_name_traced_query_lengths():
    with kl.debug_checks(), pytest.raises(Exception, match="query_lengths sum to 13"):
        jax.block_until_ready(jax.jit(lambda mix: attend(*SMALL[:5], mix))(ints(6, 3, 2, 2)))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"queries": normal((4, 8, 3, 4))}, ValueError, r"head_dim\] with query_lengths"),
        ({"query_lengths": None}, ValueError, r"\[batch, heads, q_len, head_dim\] without"),
        ({"queries": normal((12, 8, 5))}, ValueError, r"\[tokens, heads, 4\]"),
        ({"queries": normal((12, 6, 4))}, ValueError, "a multiple of .* kv_heads=4"),
        ({"query_lengths": [1, 1]}, ValueError, r"query_lengths must be a scalar or .* \(4,\)"),
        ({"lengths": [1, 1]}, ValueError, r"^lengths must be a scalar or have shape \(4,\)"),
        ({"page_table": SMALL[3][None]}, ValueError, "page_table must have shape"),
        ({"query_lengths": 1.0}, TypeError, "query_lengths must hold integers"),
        ({"query_lengths": [1, -1, 1, 1]}, ValueError, "must not be negative, got -1"),
        ({"query_lengths": [6, 3, 2, 2]}, ValueError, "sum to 13, but queries has only 12"),
        ({"query_lengths": 4, "lengths": 4}, ValueError, "sum to 16"),
        ({"query_lengths": [MOST] * 4}, ValueError, f"sum to {4 * MOST}"),
        ({"query_lengths": [2**32, 0, 0, 0]}, ValueError, "must fit 32-bit"),
        ({"query_lengths": 3}, ValueError, "sequence 2 has query_lengths=3 and lengths=2"),
    ],
)
def test_bad_input_is_named(changes, error, words):
    names = "queries", "key_pages", "value_pages", "page_table", "lengths", "query_lengths"
    with pytest.raises(error, match=words):
        kl.paged_attention(**dict(zip(names, SMALL, strict=True)) | changes)
