"""JAX's own TPU kernel behind `paged_attention`: interpreted, and lowered."""

import functools

import jax
import numpy as np
import pytest

import kernellib as kl
from tests.kernellib.awkward_calls import refusal
from tests.kernellib.case import ints
from tests.kernellib.reference import normal, wide
from tests.kernellib.reference import paged_attention as reference


def arguments(head_dim=128, q_len=1, dtype="bfloat16"):
    pools = [np.array(normal((2, 12, 16, head_dim), dtype, seed)) for seed in (1, 2)]
    table = np.array([[3, 1, 4, 0, 5, 9, 2, 6, 8], [3, 7, *[-1] * 7], [-1] * 9], np.int32)
    return normal((3, 4, q_len, head_dim), dtype), *pools, table, ints(139, 21, 0)


def check(args, **options):
    with kl.interpret():
        result = kl.paged_attention(*args, implementation="mosaic_tpu", **options)
    np.testing.assert_allclose(wide(result), reference(*args, **options), atol=2**-6)


@pytest.fixture
def no_second_pass(monkeypatch):
    monkeypatch.setattr("kernellib.ops.paged_attention.xla.paged_attention", lambda q, *_, **__: q)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("no_second_pass")
@pytest.mark.parametrize(
    "options", [{}, {"soft_cap": 0.5, "value_scale": 0.5}, {"soft_cap": 2.0**100}]
)
def test_the_kernel_alone_serves_a_clean_cache(options):
    check(arguments(), **options)


@pytest.mark.parametrize("fault", ["NaN past a length", "padding within a sequence"])
def test_what_the_kernel_would_get_wrong_is_done_again(fault):
    _, keys, values, table, _ = args = arguments()
    if fault == "NaN past a length":
        keys[:, 7, 5:] = values[:, 7, 5:] = np.nan
    else:
        table[0, 2] = -1
    check(args)


def check_nan_for_the_first_sequence(args):
    *cache, table, lengths = args
    with kl.interpret():
        result = jax.jit(functools.partial(kl.paged_attention, implementation="mosaic_tpu"))(*args)
    expected = reference(*cache, table, ints(0, *lengths[1:]))
    expected[0] = np.nan
    np.testing.assert_allclose(wide(result), expected, atol=2**-6)


@pytest.mark.usefixtures("no_second_pass")
@pytest.mark.parametrize(("page", "length"), [(12, 139), (4, 145), (4, -1)])
def test_a_traced_index_out_of_range_gives_nan_for_its_sequence(page, length):
    *_, table, lengths = args = arguments()
    table[0, 2], lengths[0] = page, length
    table[1, 2] = 99  # It is not needed.
    check_nan_for_the_first_sequence(args)


def test_a_second_pass_keeps_the_nan():
    *_, table, lengths = args = arguments()
    table[1, 0], lengths[0] = -1, 145
    check_nan_for_the_first_sequence(args)


@pytest.mark.parametrize(
    ("shape", "options", "need"),
    [
        ({"q_len": 2}, {}, "one query"),
        ({"dtype": "float32"}, {}, "bfloat16"),
        ({"head_dim": 24}, {}, "head_dim"),
        ({}, {"window": 9}, "no window"),
        ({}, {"sinks": np.zeros(4, np.float32)}, "no sinks"),
        ({}, {"soft_cap": 1e38}, "a soft_cap of at most"),
    ],
)
def test_what_the_kernel_lacks_is_refused(shape, options, need):
    with pytest.raises(kl.UnsupportedError, match=need):
        check(arguments(**shape), **options)


@pytest.mark.parametrize(("batch", "is_served"), [(120, True), (128, False)])
def test_a_page_table_must_fit_in_scalar_memory(batch, is_served):
    queries, *pools, _, _ = arguments()
    shapes = ((batch, *queries.shape[1:]), queries.dtype), ((batch, 2048), "i4"), ((batch,), "i4")
    queries, table, lengths = (jax.ShapeDtypeStruct(*each) for each in shapes)
    attend = functools.partial(kl.paged_attention, implementation="mosaic_tpu")
    reason = refusal(attend, queries, *pools, table, lengths, platform="tpu")
    assert reason == "" if is_served else "fits in 1 MiB of scalar memory" in reason


def test_it_lowers_for_a_tpu():
    attend = jax.jit(functools.partial(kl.paged_attention, implementation="mosaic_tpu"))
    text = attend.trace(*arguments()).lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in text
