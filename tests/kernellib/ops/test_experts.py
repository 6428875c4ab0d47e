"""grouped_matmul with only some of the groups' weights, and with quantised ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernellib as kl
from tests.kernellib import reference
from tests.kernellib.case import Case, ints
from tests.kernellib.reference import FLOATS, QUANTISED, assert_close, normal, wide

SIZES = [3, 0, 140, 7, 2]


@pytest.mark.parametrize("transposed", [False, True])
def test_held_groups_and_their_gradients(implementation, transposed):
    lhs, cotangent = normal((155, 5), jnp.bfloat16), normal((155, 6), jnp.bfloat16, 1)
    rhs = normal((2, 5, 6), jnp.bfloat16, 2)

    @jax.jit
    def everything(lhs, offset):
        options = {"transpose_rhs": transposed, "implementation": implementation}
        out, pull_back = jax.vjp(
            lambda a, b: kl.grouped_matmul(a, b, SIZES, group_offset=offset, **options),
            lhs,
            rhs.swapaxes(1, 2) if transposed else rhs,
        )
        of_lhs, of_rhs = pull_back(cotangent)
        return out, of_lhs, of_rhs.mT if transposed else of_rhs

    for offset in (0, 3):
        every, poisoned = reference.among_zeros(rhs, offset, len(SIZES)), lhs.copy()
        poisoned[: sum(SIZES[:offset])] = poisoned[sum(SIZES[: offset + 2]) :] = np.nan
        expected = (
            reference.grouped_matmul(lhs, every, SIZES),
            reference.grouped_matmul(cotangent, every.swapaxes(1, 2), SIZES),
            reference.segmented_matmul(lhs.T, cotangent, SIZES)[offset : offset + 2],
        )
        for actual, wanted in zip(everything(poisoned, offset), expected, strict=True):
            assert_close(actual, wanted, 1e-4)


@pytest.mark.parametrize("offset", [-(2**31), -1, 4, 5, 2**31 - 1])
def test_groups_that_do_not_exist_are_an_error_or_if_traced_have_no_rows(
    cpu_implementation, offset
):
    lhs, rhs = normal((155, 5)), normal((2, 5, 6), seed=1)
    product = functools.partial(kl.grouped_matmul, lhs, rhs, SIZES)
    out = jax.jit(lambda x: product(group_offset=x, implementation=cpu_implementation))(offset)
    every = reference.among_zeros(rhs, offset, len(SIZES))
    assert_close(out, reference.grouped_matmul(lhs, every, SIZES), 1e-5)
    with pytest.raises(ValueError, match=f"group_offset is {offset}"):
        product(group_offset=jnp.int32(offset))


def quantised_weights(groups, k, blocks, n, dtype):
    values = np.clip(normal((groups, k, n), seed=2) * 50, -128, 127).astype(dtype)
    return values, np.exp(normal((groups, blocks, n), seed=3) / 2) / 50


def test_xla_takes_the_weights_in_slabs_in_64_bit_mode():
    with jax.enable_x64():
        check_quantised("xla", [2, 3], 8, 2, 40, QUANTISED[0])


def check_quantised(implementation, sizes, k, blocks, n, dtype, lhs_dtype=np.float32, **options):
    rows = sum(sizes) + 2
    lhs, cotangent = normal((rows, k), lhs_dtype), normal((rows, n), lhs_dtype, 1)
    rhs, scales = quantised_weights(len(sizes), k, blocks, n, dtype)
    weights = reference.dequantised(rhs, scales, options.setdefault("rhs_block_size", k // blocks))
    options |= {"rhs_scales": scales, "precision": "highest", "implementation": implementation}
    for transposed in (False, True):
        product = functools.partial(
            kl.grouped_matmul,
            rhs=rhs.swapaxes(1, 2) if transposed else rhs,
            group_sizes=sizes,
            transpose_rhs=transposed,
            **options,
        )
        out, pull_back = jax.vjp(product, lhs)
        assert out.dtype == lhs.dtype
        assert_close(out, reference.grouped_matmul(lhs, weights, sizes), 2e-6 * (10 + k))
        expected = reference.grouped_matmul(cotangent, weights.swapaxes(1, 2), sizes)
        assert_close(*pull_back(cotangent), expected, 2e-6 * (10 + n))


@pytest.mark.parametrize(
    ("k", "blocks", "n", "dtype", "lhs_dtype"),
    [
        (261, 1, 1101, QUANTISED[0], FLOATS[1]),
        (1120, 35, 67, QUANTISED[1], FLOATS[0]),
        (35, 5, 131, QUANTISED[2], FLOATS[2]),
    ],
)
def test_quantised_weights_for_few_and_many_rows(cpu_path, k, blocks, n, dtype, lhs_dtype):
    check_quantised(cpu_path, [1, 0, 2, 3, 4, 5, 6, 13, 49], k, blocks, n, dtype, lhs_dtype)


@pytest.mark.parametrize("implementation", ["mosaic_tpu"], indirect=True)
@pytest.mark.parametrize(
    ("k", "blocks", "dtype"),
    [(5, 1, QUANTISED[0]), (384, 3, QUANTISED[1]), (280, 7, QUANTISED[2])],
)
def test_quantised_weights_over_several_tiles(implementation, k, blocks, dtype):
    check_quantised(implementation, [3, 4], k, blocks, 130, dtype, tiles={"k": 256, "n": 128})


SHORT_LAST_BLOCKS = [(192, 128, QUANTISED[1]), (320, 128, QUANTISED[0]), (75, 24, QUANTISED[2])]


@pytest.mark.parametrize(("k", "size", "dtype"), [*SHORT_LAST_BLOCKS, (64, 128, QUANTISED[0])])
def test_the_last_block_may_be_shorter(cpu_path, k, size, dtype):
    check_quantised(cpu_path, [1, 0, 3, 6, 49], k, -(-k // size), 67, dtype, rhs_block_size=size)


@pytest.mark.parametrize("implementation", ["mosaic_tpu"], indirect=True)
@pytest.mark.parametrize(("k", "size", "dtype"), SHORT_LAST_BLOCKS)
def test_the_last_block_may_be_shorter_on_a_tpu(implementation, k, size, dtype):
    options = {"rhs_block_size": size, "tiles": {"k": 256, "n": 128}}
    check_quantised(implementation, [3, 4], k, -(-k // size), 130, dtype, **options)


@pytest.mark.parametrize(("k", "blocks"), [(192, 2), (320, 3)])
def test_blocks_that_are_no_power_of_two_need_their_length(k, blocks):
    rhs, scales = quantised_weights(1, k, blocks, 4, jnp.float8_e4m3fn)
    with pytest.raises(ValueError, match="give their length as rhs_block_size"):
        kl.grouped_matmul(normal((2, k)), rhs, [2], rhs_scales=scales)


@pytest.mark.parametrize("implementation", ["mosaic_tpu", "mosaic_gpu"], indirect=True)
def test_quantised_weights_are_declined_with_the_reason(implementation):
    reason = {"mosaic_tpu": "blocks of 2 would", "mosaic_gpu": "no quantised weights"}
    with pytest.raises(kl.UnsupportedError, match=reason[implementation]):
        check_quantised(implementation, [3], 256, 128, 4, np.int8)


@pytest.mark.parametrize("dtype", QUANTISED)
def test_every_quantised_value_is_read_exactly(cpu_path, dtype):
    values = np.arange(256, dtype=np.uint8).view(dtype).reshape(1, 1, 256)
    scales = np.full((1, 1, 256), 3, np.float32)
    out = kl.grouped_matmul([[1.0]], values, [1], rhs_scales=scales, implementation=cpu_path)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(wide(out), 3 * wide(values[0]))


def test_other_kinds_of_float8_take_xla():
    check_quantised(None, [3, 4], 8, 2, 4, jnp.float8_e4m3fnuz)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int8])
@pytest.mark.parametrize("transposed", [False, True])
def test_no_call_or_gradient_copies_the_weights(cpu_implementation, dtype, transposed):
    spec, (groups, k, n) = jax.ShapeDtypeStruct, (128, 2048, 768)
    rhs = spec((groups, n, k) if transposed else (groups, k, n), dtype)
    scales = spec((groups, 16, n), np.float32) if dtype == np.int8 else None

    def loss(lhs, rhs, sizes, scales):
        options = {"transpose_rhs": transposed, "implementation": cpu_implementation}
        return kl.grouped_matmul(lhs, rhs, sizes, rhs_scales=scales, **options).sum()

    gradients = jax.jit(jax.value_and_grad(loss, (0, 1) if scales is None else 0))
    args = spec((256, k), jnp.bfloat16), rhs, spec((groups,), np.int32), scales
    temporaries = gradients.lower(*args).compile().memory_analysis().temp_size_in_bytes
    assert temporaries < rhs.size * rhs.dtype.itemsize / 8


def test_mixtrals_gradients_hold_less_than_one_expert(cpu_implementation):
    spec = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
    lhs, rhs, cotangent = spec((8192, 4096)), spec((8, 4096, 14336)), spec((8192, 14336))

    def gradients(lhs, rhs, sizes, cotangent):
        options = {"group_sizes": sizes, "implementation": cpu_implementation}
        return jax.vjp(functools.partial(kl.grouped_matmul, **options), lhs, rhs)[1](cotangent)

    compiled = jax.jit(gradients).lower(lhs, rhs, spec((8,), dtype=np.int32), cotangent).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < rhs.size * 2 / 8


def test_an_infinity_stays_one_in_a_block_that_ends_inside_a_vector(cpu_path):
    lhs, ones = np.ones((1, 6), np.float32), np.ones((1, 6, 6), np.int8)
    lhs[0, 3] = np.inf
    options = {"rhs_scales": np.ones((1, 2, 6), np.float32), "rhs_block_size": 3}
    options["implementation"] = cpu_path
    assert (kl.grouped_matmul(lhs, ones, [1], transpose_rhs=True, **options) == np.inf).all()


def test_quantised_weights_have_no_gradient():
    rhs, scales = quantised_weights(1, 4, 2, 3, np.int8)
    with pytest.raises(TypeError, match="differentiable in lhs alone"):
        jax.grad(lambda s: kl.grouped_matmul(normal((2, 4)), rhs, [2], rhs_scales=s).sum())(scales)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"rhs_scales": None}, TypeError, "got int8; quantised weights need rhs_scales"),
        ({"rhs": np.ones((2, 4, 3), np.float32)}, TypeError, "rhs must be int8, uint8, int4"),
        ({"rhs_scales": np.ones((2, 2, 3), int)}, TypeError, "rhs_scales must be float32"),
        ({"rhs_scales": np.ones((2, 3, 3))}, ValueError, "k=4 is not 3 times a power of two"),
        ({"rhs_block_size": 1}, ValueError, r"shape \(2, 4, 3\) for k=4 in blocks of"),
        ({"rhs_block_size": 0}, ValueError, "rhs_block_size must be positive"),
        ({"rhs_block_size": 2.0}, TypeError, "rhs_block_size must be an integer"),
        ({"rhs_block_size": 2, "rhs_scales": None}, ValueError, "rhs_scales, which is None"),
        ({"rhs_scales": np.ones((2, 3))}, ValueError, r"must have shape \(2, k_blocks, 3\)"),
        ({"rhs_offsets": np.ones((2, 1, 3))}, ValueError, r"shape of rhs_scales, \(2, 2, 3\)"),
        ({"rhs_offsets": np.ones((2, 2, 3), int)}, TypeError, "rhs_offsets must be float32"),
        ({"rhs_offsets": np.full((2, 2, 3), np.nan)}, ValueError, "rhs_offsets must be finite"),
        ({"rhs_offsets": 1.0, "rhs_scales": None}, ValueError, "after rhs_scales, which is None"),
        ({"group_offset": 2}, ValueError, "is 2, so the 2 groups of rhs do not lie among the 3"),
        ({"group_offset": -1}, ValueError, "group_offset is -1"),
        ({"group_offset": 2**32}, ValueError, "group_offset must fit 32-bit"),
        ({"group_offset": 1.0}, TypeError, "group_offset must hold integers"),
        ({"group_offset": [1]}, ValueError, "group_offset must be a scalar"),
        ({"group_offset": None}, ValueError, r"rhs must have shape \(3, 4, n\)"),
    ],
)
def test_bad_input(changes, error, message):
    rhs, scales = quantised_weights(2, 4, 2, 3, np.int8)
    given = {"rhs": rhs, "group_sizes": [1, 1, 1], "rhs_scales": scales, "group_offset": 1}
    with pytest.raises(error, match=message):
        kl.grouped_matmul(normal((3, 4)), **given | changes)


RNG = np.random.default_rng(0)


def held_experts(lhs, rhs, scales, sizes, **options):
    """Integers stand for the weights and their scales, which have no gradient."""
    scaled = {"rhs_scales": scales.astype(np.float32) / 8, "rhs_block_size": 5, "group_offset": 1}
    return kl.grouped_matmul(lhs, rhs.astype(np.int8), sizes, **scaled, **options)


def expected_of_held_experts(lhs, rhs, scales, sizes):
    weights = reference.among_zeros(reference.dequantised(rhs, scales / 8, 5), 1, len(sizes))
    return reference.grouped_matmul(lhs, weights, sizes)


CASES = {
    "held_experts": Case(
        held_experts,
        expected_of_held_experts,
        (
            normal((16, 12)),
            RNG.integers(-3, 4, (4, 12, 8), np.int32),
            RNG.integers(1, 4, (4, 3, 8), np.int32),
            ints(2, 3, 0, 5, 3, 2),
        ),
        {
            "contracted": (1, 1, None, None),
            "rows": (0, None, None, None),
            "columns": (None, 2, 2, None),
            "groups": (None, 0, 0, None),
        },
        mosaic_declines=True,
        reducing=("contracted", "groups"),
    ),
}
