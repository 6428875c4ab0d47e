"""An index, a size or a scale that a CPU holds is checked as host data is, before any donation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO, BCSR

import kernellib as kl
from kernellib.backends import checks, compat

TOKENS = np.arange(1, 5, dtype=np.float32).reshape(1, 1, 4, 1)
GOOD = {"page_table": [1, 0], "offsets": 0, "lengths": 4, "key_scale": 1.0, "value_scale": 1.0}
FORMS = pytest.mark.parametrize("form", [lambda x: x, np.array, jnp.array], ids=["py", "np", "jnp"])


def pools():
    return jnp.zeros((1, 2, 2, 1), np.int8), jnp.zeros((1, 2, 2, 1), np.int8)


def call(write, pools, page_table, offsets, **keywords):
    return write(*pools, TOKENS, TOKENS, page_table, offsets, **keywords)


@FORMS
@pytest.mark.parametrize("is_prepared", [False, True], ids=["eager", "prepared"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offsets": 2}, "position 5, but page_table covers only 4"),
        ({"offsets": 2, "lengths": None}, "position 5, but page_table covers only 4"),
        ({"offsets": -1}, "offsets must not be negative"),
        ({"lengths": 5}, "lengths must be from 0 to seq=4, got 5"),
        ({"lengths": -1}, "lengths must be from 0 to seq=4, got -1"),
        ({"page_table": [1, 2]}, "below the pools' 2 pages, got 2"),
        ({"key_scale": 0.0}, "key_scale must be positive and finite"),
        ({"value_scale": np.nan}, "value_scale must be positive and finite"),
    ],
)
def test_a_bad_write_is_refused_and_donates_nothing(form, is_prepared, changes, message):
    bad = {name: form(x) for name, x in (GOOD | changes).items() if x is not None}
    good = {name: form(GOOD[name]) for name in bad}
    write = call(kl.prepare_paged_write, pools(), **good) if is_prepared else kl.paged_write
    written = call(write, pools(), **good)
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            call(write, written, **bad)
    assert [pool.ravel().tolist() for pool in written] == [[3, 4, 1, 2]] * 2


@FORMS
def test_a_negative_page_or_slot_is_padding_and_one_past_the_end_is_not(form):
    stored, _ = call(kl.paged_write, pools(), **GOOD | {"page_table": form([-1, 0])})
    assert stored.ravel().tolist() == [3, 4, 0, 0]
    given, new = pools(), np.ones((2, 1, 1), np.int8)
    with pytest.raises(ValueError, match="below the pools' 4 slots, got 4"):
        kl.paged_write_slots(*given, new, new, form([0, 4]))
    stored, _ = kl.paged_write_slots(*given, new, new, form([-1, 2]))
    assert stored.ravel().tolist() == [0, 0, 1, 0]


def test_a_traced_write_past_the_table_is_skipped():
    write = jax.jit(lambda offsets: call(kl.paged_write, pools(), **GOOD | {"offsets": offsets}))
    assert write(2)[0].ravel().tolist() == [1, 2, 0, 0]


@FORMS
@pytest.mark.parametrize(("sizes", "message"), [([3, 3], "sum to 6"), ([-1, 3], "not be negative")])
def test_bad_sizes_are_refused(form, sizes, message):
    with pytest.raises(ValueError, match=f"group_sizes.*{message}"):
        kl.grouped_matmul(jnp.ones((4, 2)), jnp.ones((2, 2, 2)), form(sizes))
    with pytest.raises(ValueError, match=f"segment_sizes.*{message}"):
        kl.segmented_matmul(jnp.ones((2, 4)), jnp.ones((4, 2)), form(sizes))


@FORMS
def test_a_position_past_seq_len_is_refused(form):
    scaling = {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 4}
    with pytest.raises(ValueError, match="last position plus one, 10, got 4"):
        kl.rope(jnp.ones((2, 4)), form([0, 9]), scaling=scaling, seq_len=4, interleaved=False)


@FORMS
@pytest.mark.parametrize("scale", [np.inf, np.nan])
def test_weights_need_finite_scales(form, scale):
    weights = np.ones((1, 2, 1), np.int8)
    with pytest.raises(ValueError, match=f"rhs_scales must be finite, got {scale}"):
        kl.grouped_matmul(jnp.ones((1, 2)), weights, [1], rhs_scales=form([[[scale]]]))


def test_sizes_spread_over_several_cpus_are_checked():
    mesh = jax.make_mesh((2,), ("cut",), devices=jax.devices("cpu")[:2])
    sizes = jax.device_put(np.int32([3, 3]), jax.NamedSharding(mesh, jax.P("cut")))
    with pytest.raises(ValueError, match="sum to 6"):
        kl.grouped_matmul(np.ones((4, 2), "f4"), np.ones((2, 2, 2), "f4"), sizes)


@pytest.mark.parametrize(
    ("form", "structure", "message"),
    [
        (BCOO, [[[0, 4]]], r"within the shape \(2, 3\), got 4"),
        (BCOO, [[[-3, 0]]], r"within the shape \(2, 3\), got -3"),
        (BCSR, [[4], [0, 1, 1]], r"within the shape \(2, 3\), got 4"),
        (BCSR, [[0], [0, 1, 0]], "indptr must rise"),
    ],
)
def test_a_malformed_sparse_matrix_is_refused(form, structure, message):
    m = form((jnp.ones(1), *map(jnp.array, structure)), shape=(2, 3))
    for use in (kl.sparse.todense, lambda m: kl.sparse.matvec(m, jnp.ones(3))):
        with pytest.raises(ValueError, match=message):
            use(m)


def test_an_array_on_an_accelerator_is_read_only_under_debug_checks(monkeypatch):
    monkeypatch.setattr(compat, "_is_in_host_memory", lambda sharding: False)
    operands = jnp.ones((4, 1)), jnp.ones((2, 1, 1)), jnp.array([3, 3])
    assert kl.grouped_matmul(*operands).ravel().tolist() == [1] * 4
    with kl.debug_checks(), pytest.raises(ValueError, match="sum to 6"):
        kl.grouped_matmul(*operands)


def test_an_array_is_read_once_for_each_limit_and_then_forgotten():
    seen, array = [], jnp.arange(3)

    def check(limit, values):
        seen.append((limit, values.tolist()))

    for limit in (5, 5, 6):
        checks.check_once(check, limit, array)
    assert seen == [(5, [0, 1, 2]), (6, [0, 1, 2])]
    del array
    assert not [key for key in checks._passed if key[0] is check]
