"""An integer, a mask, an option or a precision is honoured or refused."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.experimental.sparse import BCOO

import kernellib as kl
from kernellib.backends import primitive
from kernellib.backends.checks import INTEGERS
from kernellib.backends.op import Op, Request
from kernellib.backends.sharding import Dims
from tests.kernellib import reference
from tests.kernellib.case import assert_matches, ints
from tests.kernellib.cases import CASES
from tests.kernellib.reference import examples, normal, wide

Preset = lax.DotAlgorithmPreset
ROUNDING = "lhs_precision_type = bf16"


def pools():
    return jnp.zeros((1, 2, 2, 1), np.float32), jnp.zeros((1, 2, 2, 1), np.float32)


ONE = jnp.ones((1, 1, 1, 1))
ROWS, TURNED = normal((6, 6)), normal((2, 4))


def prepared(table=(1, 0), offsets=0, **lengths):
    examples = {name: np.ones_like(x) for name, x in lengths.items()}
    write = kl.prepare_paged_write(*pools(), ONE, ONE, ints(0, 0), np.int32(0), **examples)
    # An accepted call comes first, so that JAX's fast path is open.
    write(*pools(), ONE, ONE, ints(0, 0), np.int32(0), **examples)
    return write(*pools(), ONE, ONE, table, offsets, **lengths)[0]


def written(table=(1, 0), offsets=0, **lengths):
    return kl.paged_write(*pools(), ONE, ONE, table, offsets, **lengths)[0]


# Each takes two integers. All are right for (1, 0), and so would be for what wraps to that.
INDEXED = {
    "positions": lambda x: kl.rope(TURNED, x),
    "segment_sizes": lambda x: kl.segmented_matmul(ROWS, ROWS, x),
    "group_sizes": lambda x: kl.grouped_matmul(ROWS, np.stack([ROWS] * 2), x),
    "page_table": written,
    "offsets": lambda x: written(offsets=x[0]),
    "lengths": lambda x: written(lengths=x[0]),
    "slots": lambda x: kl.paged_write_slots(*pools(), *[jnp.ones((2, 1, 1), np.float32)] * 2, x)[0],
}
VALUED = {
    "argmax": lambda x: (kl.argmax(x), np.argmax(x)),
    "argmin": lambda x: (kl.argmin(x), np.argmin(x)),
    "fromdense": lambda x: (kl.sparse.todense(kl.sparse.fromdense(x, len(x))), x),
    "matvec": lambda x: (kl.sparse.matvec(kl.sparse.fromdense(np.eye(2, dtype=x.dtype)), x), x),
    "matmul": lambda x: (
        kl.sparse.matmul(kl.sparse.fromdense(np.eye(1, dtype=x.dtype)), x[None])[0],
        x,
    ),
    "paged_write": lambda x: (
        kl.paged_write_slots(*np.zeros((2, 1, 1, 1, 2), x.dtype), *[x[None, None]] * 2, [0])[
            0
        ].ravel(),
        x,
    ),
}
PAST_32_BITS = st.integers(1, 2**31 - 1).map(lambda turns: turns * 2**32 + 1)


@pytest.mark.parametrize("name", INDEXED)
@examples(12)
@given(st.sampled_from(INTEGERS), st.booleans(), st.booleans())
def test_indices_of_every_width_mean_the_same(name, dtype, on_device, x64):
    expected = INDEXED[name](ints(1, 0))
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("standard"):
        x = np.array([1, 0], dtype)
        assert_matches(INDEXED[name](jnp.asarray(x) if on_device else x), expected, 1e-6)


@pytest.mark.parametrize("name", INDEXED)
@examples(4)
@given(PAST_32_BITS, st.sampled_from([np.int64, np.uint64]))
def test_an_index_that_does_not_fit_never_wraps(name, value, dtype):
    x = np.array([value, 0], dtype)
    for host in (x, x.tolist()):
        with pytest.raises(ValueError, match=f"{name} must fit 32-bit integers"):
            INDEXED[name](host)
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        traced = jax.jit(INDEXED[name])
        assert_matches(traced(jnp.asarray(x)), traced(jnp.array([2**31 - 1, 0])))
        with pytest.raises(ValueError, match=f"{name} must fit 32-bit"):
            INDEXED[name](jnp.asarray(x))


@pytest.mark.parametrize("name", VALUED)
@examples(12)
@given(st.data(), st.sampled_from(INTEGERS), st.booleans())
def test_integer_values_are_kept_or_refused(name, data, dtype, x64):
    limits = np.iinfo(dtype)
    edges = st.sampled_from([limits.min, 0, 1, limits.max // 2 + 1, limits.max])
    x = np.array([data.draw(edges), data.draw(edges)], dtype)
    with jax.enable_x64(x64):
        if (x.astype(jax.dtypes.canonicalize_dtype(dtype)) != x).any():
            with pytest.raises(ValueError, match=r"must fit 32-bit.* outside 64-bit mode"):
                VALUED[name](x)
        else:
            actual, expected = VALUED[name](x)
            assert actual.tolist() == expected.tolist()


@examples(4)
@given(PAST_32_BITS)
def test_a_sparse_index_that_does_not_fit_is_an_error_or_if_traced_padding(value):
    with jax.enable_x64():
        m = BCOO((jnp.ones(1), jnp.array([[value, 1]])), shape=(2, 2))
        assert not jax.jit(kl.sparse.todense)(m).any()
        assert not jax.jit(kl.sparse.matvec)(m, np.ones(2)).any()
        with pytest.raises(ValueError, match="must lie within"):
            kl.sparse.todense(m)


@pytest.mark.parametrize("x", [[1, 2**32], [-1, 2**63, 2**63 + 1], [0, 2**64], 2**5000], ids=type)
def test_pythons_integers_never_wrap(x):
    with pytest.raises(ValueError, match="x must fit"):
        kl.argmax(x)


def test_a_wide_integer_beside_a_tracer():
    with pytest.raises(ValueError, match="positions must fit"):
        jax.jit(lambda first: kl.rope(TURNED, [first, np.int64(2**32)]))(0)


@pytest.mark.parametrize("name", [*INDEXED, *VALUED])
def test_a_mask_is_refused(name):
    call = INDEXED.get(name) or VALUED[name]
    call(np.ma.array([1, 0], np.int32))
    with pytest.raises(ValueError, match="has masked elements"):
        call(np.ma.array([1, 0], np.int32, mask=[1, 0]))


def test_a_mask_inside_a_list_is_refused():
    with pytest.raises(ValueError, match="has masked elements"):
        kl.argmax([np.ma.array([1, 5, 2], mask=[0, 1, 0])])


def test_a_prepared_write_takes_what_paged_write_takes():
    write = kl.prepare_paged_write(*pools(), ONE, ONE, [1, 0], 0, lengths=[1])
    assert write(*pools(), ONE, ONE, [1, 0], 1, lengths=[1])[0].ravel().tolist() == [0, 0, 0, 1]
    for wide_one in (
        {"table": np.array([2**32 + 1, 0])},
        {"offsets": 2**32},
        {"lengths": np.int64(2**32 + 1)},
    ):
        with pytest.raises(ValueError, match="must fit 32-bit"):
            prepared(**wide_one)
    with pytest.raises(ValueError, match="below the pools' 2 pages"):
        prepared(table=jnp.array([7, 0]))
    pool = pools()[0]
    with pytest.raises(ValueError, match="are one array"):
        write(pool, pool, ONE, ONE, [1, 0], 1, lengths=[1])
    assert not pool.is_deleted()


def test_a_host_index_past_the_table_is_an_error_beside_a_traced_one():
    with pytest.raises(ValueError, match="offsets has 99, but page_table covers only 4"):
        jax.jit(lambda x: written(offsets=99, lengths=x))(1)
    assert not jax.jit(lambda x: written(offsets=4, lengths=x))(0).any()
    keys = jnp.ones((1, 1, 5, 1))
    with pytest.raises(ValueError, match="lengths has 5"):
        jax.jit(lambda x: kl.paged_write(*pools(), keys, keys, [1, 0], x, lengths=5))(0)


def test_a_boolean_mask_goes_there_and_back():
    mask = normal((5, 7)) > 0
    np.testing.assert_array_equal(kl.sparse.todense(kl.sparse.fromdense(mask)), mask, strict=True)
    twice = BCOO((jnp.ones(256, bool), jnp.zeros((256, 2), np.int32)), shape=(1, 2))
    assert kl.sparse.todense(twice).tolist() == [[True, False]]
    assert kl.sparse.matvec(twice, np.array([True, True])).tolist() == [True]


def test_rope_reads_its_share_and_theta_from_the_scaling():
    scaling = {"rope_type": "default", "partial_rotary_factor": 0.5}
    out = kl.rope([[1.0, 2, 3, 4]], [1], interleaved=False, scaling=scaling)
    np.testing.assert_allclose(out, [[-1.1426, 1.9221, 3, 4]], atol=1e-4)
    x = normal((3, 8))
    out = kl.rope(x, interleaved=True, rotary_dim=4, scaling=scaling | {"rope_theta": 50})
    assert_matches(out, reference.rope(x, theta=50, rotary_dim=4))


@pytest.mark.parametrize(
    ("options", "scaling", "message"),
    [
        ({"rotary_dim": 2}, {"partial_rotary_factor": 0.5}, "agree with rotary_dim=2"),
        ({}, {"partial_rotary_factor": 0.4}, "an even part of the 8 features"),
        ({}, {"partial_rotary_factor": 2}, "an even part of the 8 features"),
        ({"theta": 10000.0}, {"rope_theta": 50}, "rope_theta=50, but theta=10000"),
        ({"theta": 10**400}, {}, "theta must fit a float"),
    ],
)
def test_rope_refuses_options_that_disagree(options, scaling, message):
    scaling = {"rope_type": "default"} | scaling
    with pytest.raises(ValueError, match=message):
        kl.rope(normal((3, 8)), scaling=scaling, interleaved=False, **options)


@pytest.mark.parametrize("name", ["segmented_matmul", "grouped_matmul"])
def test_a_dot_algorithm_is_honoured(name):
    case = CASES[name]

    def with_(precision):
        return lambda *args: case.call(*args, precision=precision)

    for precision in (Preset.BF16_BF16_F32, "BF16_BF16_F32"):
        (choice,) = kl.explain(with_(precision), *case.args)
        assert (choice.implementation, "BF16_BF16_F32" in choice.reason) == ("xla", True)
        rounded = case.cast(jnp.bfloat16)
        assert ROUNDING in jax.jit(with_(precision)).lower(*case.args).as_text()
        assert_matches(with_(precision)(*case.args), case.expected(*case.args), 0.05)
        assert kl.explain(with_(precision), *rounded)[0].implementation == "native"
    with pytest.raises(kl.UnsupportedError, match="no dot algorithm"):
        case.call(*case.args, precision=Preset.BF16_BF16_F32, implementation="native")
    with jax.default_matmul_precision("BF16_BF16_F32"):
        assert ROUNDING in jax.jit(case.call).lower(*case.args).as_text()
    with jax.default_matmul_precision("F32_F32_F32"):
        assert "precision=Precision.HIGHEST" in str(jax.make_jaxpr(case.call)(*case.args))


def test_a_float64_result_is_never_rounded_to_float32():
    with pytest.raises(ValueError, match="float64, which needs 64-bit mode"):
        kl.segmented_matmul(ROWS, ROWS, [6], preferred_element_type=np.float64)


def test_tiles_that_can_have_no_effect_get_a_warning():
    with pytest.warns(UserWarning, match="the default implementation has no tiles"):
        kl.argmax(ROWS, tiles={"rows": 8})
    with pytest.warns(UserWarning, match="native has no tiles"):
        kl.argmax(ROWS, implementation="native", tiles={"rows": 8})


@dataclasses.dataclass(frozen=True)
class Power(Op):
    package, kernel = "kernellib.ops.rope", "power"

    def results(self, x, exponent):
        return [x]

    def dims(self, x, exponent):
        return Dims((("x",), ()), (("x",),))

    def call(self, module, operands):
        return operands[0] ** operands[1]


class Mislabelled(Power):
    linear_in = ((0,),)


class WithARule(Power):
    def jvp(self, apply, operands, results, tangents):
        x, exponent = operands
        return [exponent * apply(self, x, exponent - 1)[0] * tangents[0]]


def test_a_new_op_has_its_own_derivative_or_none():
    def total(op):
        return lambda *args: primitive.apply(op, Request("xla"), *args)[0].sum()

    x, three = jnp.array([1.0, 2.0]), jnp.array(3.0)
    for op, argument in ((Power(), 0), (Mislabelled(), 1), (Mislabelled(), (0, 1))):
        with pytest.raises(TypeError, match="power is not differentiable in operand"):
            jax.grad(total(op), argument)(x, three)
    assert jax.grad(total(WithARule()))(x, three).tolist() == [3, 12]
    mapped = jax.vmap(total(WithARule()), (0, None))
    assert jax.grad(lambda x: mapped(x, three).sum())(x[None]).tolist() == [[3, 12]]


LOAD = """
import sys, jax, numpy as np, kernellib as kl
if sys.argv[1] == "native":
    kl.native_targets()
print(jax.export.deserialize(bytearray(sys.stdin.buffer.read())).call(np.float32([1, 5, 2])))
"""


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_the_recipes_for_export(implementation):
    allowed = [*map(jax.export.DisabledSafetyCheck.custom_call, kl.native_targets())]
    options = {} if implementation else {"disabled_checks": allowed}
    for case in CASES.values():
        exported = jax.export.export(jax.jit(case.function(implementation)), **options)(*case.args)
        assert_matches(exported.call(*case.args), case.expected(*case.args))
    function = jax.jit(lambda x: kl.argmax(x, implementation=implementation))
    stored = jax.export.export(function, **options)(jnp.zeros(3)).serialize()
    command = [sys.executable, "-c", LOAD, implementation or "native"]
    assert wide(int(subprocess.check_output(command, input=stored))) == 1
