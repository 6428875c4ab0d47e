"""grouped_matmul with 16-bit and int4 weights, and with `quantize_lhs`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernellib as kl
from tests.kernellib import reference
from tests.kernellib.case import Case, ints
from tests.kernellib.reference import FLOATS, assert_close, normal, wide
from tests.kernellib.rounding import rounded, steps_of, with_exact_steps

INT4, INT8 = np.dtype(jnp.int4), np.dtype(np.int8)


def integers(rng, shape, dtype):
    return rng.integers(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max + 1, shape).astype(dtype)


@pytest.mark.parametrize("seed", range(16))
def test_random_calls_agree_with_float64(cpu_path, seed):
    rng = np.random.default_rng(seed)
    dtype, is_rounded, transposed = (
        (INT4, INT8)[seed % 3 == 0],
        seed % 4 > 0,
        seed % 8 not in (0, 7),
    )
    k, n = rng.choice([2, 30, 64, 98, 288, 1056]), 2 * rng.choice([1, 4, 17, 50, 129])
    k, n = k + (dtype == INT8) * (seed % 2), n - (transposed and seed > 4)
    size, sizes = rng.choice([32, 32, 96, 2048, 10]), rng.choice([0, 1, 1, 2, 7, 49, 101], 5)
    lhs = with_exact_steps(rng, sizes.sum() + 2, k, FLOATS[seed % 5 % 3])
    rhs = integers(rng, (3, k, n), dtype)
    scales = rng.uniform(-1, 1, (3, -(-k // size), n)) / jnp.iinfo(dtype).max
    scales = scales.astype(FLOATS[seed // 2 % 3])
    weights = reference.among_zeros(reference.dequantised(rhs, scales, size), 1, 5)
    expected = reference.grouped_matmul(rounded(lhs) if is_rounded else lhs, weights, sizes)

    lhs[: sizes[0]] = lhs[sizes[:4].sum() :] = np.nan
    actual = kl.grouped_matmul(
        lhs,
        rhs.swapaxes(1, 2) if transposed else rhs,
        sizes,
        transpose_rhs=transposed,
        group_offset=1,
        rhs_scales=scales,
        rhs_block_size=size,
        quantize_lhs=is_rounded,
        precision="highest",
        implementation=cpu_path,
    )
    assert actual.dtype == lhs.dtype
    assert_close(actual, expected, 2e-6 * (10 + k))


def product_of(lhs, rhs, scales=None, **options):
    """With one group, whose weights are `[n, k]`."""
    scales = np.ones((1, len(rhs)), np.float32) if scales is None else scales
    options = {"transpose_rhs": True, "rhs_scales": scales[None], "quantize_lhs": True} | options
    return kl.grouped_matmul(lhs, rhs[None], [len(lhs)], precision="highest", **options)


@pytest.mark.parametrize("dtype", [INT4, INT8], ids=str)
def test_no_sum_of_extreme_values_saturates(cpu_path, dtype):
    limits = np.array([jnp.iinfo(dtype).min, jnp.iinfo(dtype).max] * 8)
    lhs, rhs = np.float32([[127] * 64, [-127] * 64]), limits[:, None].repeat(64, 1).astype(dtype)
    assert_close(product_of(lhs, rhs, implementation=cpu_path), wide(lhs) @ wide(rhs).T, 0.2)


@pytest.mark.parametrize("dtype", [INT4, INT8], ids=str)
def test_an_element_moves_by_at_most_half_a_step_of_its_own_block(cpu_path, dtype):
    lhs = normal((9, 80)) * np.float32([1e-20] * 32 + [1] * 32 + [1e20] * 16)
    moved = wide(product_of(lhs, np.eye(80).astype(dtype), implementation=cpu_path)) - lhs
    assert 0.49 < np.abs(moved / steps_of(lhs)).max() < 0.5001


LARGEST, LEAST = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("is_rounded", [False, True])
@pytest.mark.parametrize("dtype", [INT4, INT8], ids=str)
def test_rows_and_scales_of_any_size(cpu_path, dtype, is_rounded, transposed):
    """Each row's elements have one size, which rounding keeps."""
    rng = np.random.default_rng(0)
    rhs, signs = integers(rng, (70, 608), dtype), rng.choice([-1, 1], (2, 608))
    options = {"quantize_lhs": is_rounded, "transpose_rhs": transposed, "rhs_block_size": 32}
    for size, scale in [
        *[(1e-36, 1), (1e-33, 1e-3), (LEAST, 1e3), (1e-36, 1e35), (1e-30, 1e35)],
        *[(1e36, 1e-4), (LARGEST, 1e-6), (1e36, 1e-37), (1e32, 1e-37)],
    ]:
        lhs, scales = np.float32(size * signs), np.full((1, 19, 70), scale, np.float32)
        stored = (rhs if transposed else rhs.T)[None]
        actual = kl.grouped_matmul(
            lhs, stored, [2], rhs_scales=scales, implementation=cpu_path, **options
        )
        in_units = wide(actual) / (size * scale)
        np.testing.assert_allclose(in_units, signs @ wide(rhs).T, rtol=1e-5, atol=0.02)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_the_bound_holds_from_the_least_normal_number_to_the_largest(cpu_path, dtype, transposed):
    largests = np.geomspace(2 * LEAST, float(jnp.finfo(dtype).max), 300)[:, None]
    fractions = np.random.default_rng(0).uniform(-1, 1, (300, 32))
    fractions[:, 0] = 1
    lhs = np.where(np.abs(fractions * largests) < LEAST, LEAST, fractions * largests).astype(dtype)
    # The scale keeps every rounded element, and so every result, a normal number.
    for rows, scale in ((lhs[:150], 2.0**20), (lhs[150:], 2.0**-20)):
        options = {"transpose_rhs": transposed, "preferred_element_type": np.float32}
        identity, scales = np.eye(32).astype(INT8), np.full((1, 32), scale, np.float32)
        actual = product_of(rows, identity, scales, implementation=cpu_path, **options)
        assert 0.49 < np.abs((wide(actual) / scale - wide(rows)) / steps_of(rows)).max() < 0.5001


def test_float64_rows_are_rounded_far_below_float32s_range():
    lhs = normal((3, 32), np.float64) * np.array([[1e-40], [1e-200], [1e-304]])
    with jax.enable_x64():
        moved = wide(product_of(lhs, np.eye(32).astype(INT8))) - lhs
    assert 0.49 < np.abs(moved / steps_of(lhs)).max() < 0.5001


@pytest.mark.parametrize("transposed", [False, True])
def test_a_sum_of_unscaled_float8_weights_may_overflow(cpu_path, transposed):
    lhs, rhs = np.full((1, 600), 1e33, FLOATS[1]), np.full((600, 600), 57344, jnp.float8_e5m2)
    options = {"quantize_lhs": False, "transpose_rhs": transposed, "implementation": cpu_path}
    actual = product_of(lhs, rhs, np.full((1, 600), 2.0**-20, np.float32), **options)
    assert_close(actual, wide(lhs) @ wide(rhs) * 2.0**-20, 0)


def test_a_block_of_zeros_stays_zeros_and_a_non_finite_one_spoils_its_row_alone(cpu_path):
    lhs = np.full((5, 64), 127, np.float32)
    lhs[0, :32], lhs[1, :32], lhs[2, 40], lhs[3, 3] = 0, 1e-37, np.nan, -np.inf
    actual = product_of(lhs, np.ones((1, 64), INT8), implementation=cpu_path)
    np.testing.assert_allclose(actual[:, 0], 127 * np.array([32, 32, np.nan, np.nan, 64]), 1e-6)


@pytest.mark.parametrize("is_rounded", [False, True])
def test_int4_that_is_a_constant_or_is_made_in_the_program(cpu_implementation, is_rounded):
    rng = np.random.default_rng(0)
    lhs, rhs = with_exact_steps(rng, 3, 64), integers(rng, (10, 64), INT4)
    call = functools.partial(
        product_of, lhs, quantize_lhs=is_rounded, implementation=cpu_implementation
    )
    expected = (rounded(lhs) if is_rounded else wide(lhs)) @ wide(rhs).T
    assert_close(jax.jit(lambda: call(rhs))(), expected, 1e-3)
    assert_close(jax.jit(lambda x: call(x.astype(INT4)))(rhs.astype(INT8)), expected, 1e-3)
    assert_close(jax.jit(lambda x: call(x.T))(rhs.T), expected, 1e-3)


@pytest.mark.parametrize("is_rounded", [False, True])
def test_int4_whose_rows_start_inside_a_byte_takes_xla(is_rounded):
    rng = np.random.default_rng(0)
    lhs, rhs = with_exact_steps(rng, 3, 33), integers(rng, (5, 33), INT4)
    call = functools.partial(product_of, quantize_lhs=is_rounded)
    (choice,) = kl.explain(call, lhs, rhs)
    assert (choice.implementation, "whole byte" in choice.reason) == ("xla", True)
    assert_close(call(lhs, rhs), (rounded(lhs) if is_rounded else wide(lhs)) @ wide(rhs).T, 1e-3)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("size", [32, 6])
def test_the_gradient_through_int4(cpu_path, transposed, size):
    rng, sizes = np.random.default_rng(0), [2, 0, 30]
    rhs, scales = integers(rng, (3, 300, 260), INT4), normal((3, -(-300 // size), 260)) / 8
    options = {"transpose_rhs": transposed, "rhs_scales": scales, "rhs_block_size": size}
    options |= {"precision": "highest", "implementation": cpu_path}
    stored, cotangent = rhs.swapaxes(1, 2) if transposed else rhs, normal((32, 260))
    _, pull_back = jax.vjp(
        lambda x: kl.grouped_matmul(x, stored, sizes, **options), normal((32, 300))
    )
    weights = reference.dequantised(rhs, scales, size).swapaxes(1, 2)
    assert_close(*pull_back(cotangent), reference.grouped_matmul(cotangent, weights, sizes), 5e-4)


@pytest.mark.parametrize("implementation", ["mosaic_tpu"], indirect=True)
def test_a_tpu_kernel_multiplies_the_rounded_rows(implementation):
    rng = np.random.default_rng(0)
    lhs, rhs = with_exact_steps(rng, 3, 64), integers(rng, (10, 64), INT8)
    actual = product_of(lhs, rhs, np.ones((1, 10), np.float16), implementation=implementation)
    assert_close(actual, rounded(lhs) @ wide(rhs).T, 1e-2)


def check_sixteen_bits(implementation, dtype, sizes, k, n):
    lhs, rhs = normal((sum(sizes), k)), normal((len(sizes), k, n), dtype, 1)
    cotangent, options = normal((len(lhs), n), seed=2), {"implementation": implementation}
    for transposed in (False, True):
        options |= {"group_sizes": sizes, "transpose_rhs": transposed, "precision": "highest"}
        with jax.numpy_dtype_promotion("standard"):
            product = functools.partial(kl.grouped_matmul, **options)
            out, pull_back = jax.vjp(product, lhs, rhs.swapaxes(1, 2) if transposed else rhs)
            of_lhs, of_rhs = pull_back(cotangent)
        assert (out.dtype, of_lhs.dtype, of_rhs.dtype) == (np.float32, np.float32, dtype)
        assert_close(out, reference.grouped_matmul(lhs, rhs, sizes), 2e-6 * (10 + k))
        assert_close(of_lhs, reference.grouped_matmul(cotangent, rhs.swapaxes(1, 2), sizes), 2e-4)
        expected = reference.segmented_matmul(lhs.T, cotangent, sizes)
        assert_close(of_rhs.mT if transposed else of_rhs, expected, 2e-4)


@pytest.mark.parametrize(("dtype", "n"), [(FLOATS[1], 67), (FLOATS[2], 1)])
def test_float32_rows_by_sixteen_bit_weights(cpu_path, dtype, n):
    check_sixteen_bits(cpu_path, dtype, [1, 0, 5, 49], 261, n)


@pytest.mark.parametrize("implementation", ["mosaic_tpu"], indirect=True)
def test_float32_rows_by_sixteen_bit_weights_on_a_tpu(implementation):
    check_sixteen_bits(implementation, FLOATS[1], [3, 4], 5, 6)


@pytest.mark.parametrize("dtype", [FLOATS[1], INT8, INT4], ids=str)
def test_a_layer_of_a_stack_is_multiplied_where_it_lies(cpu_implementation, dtype):
    spec, is_quantised = jax.ShapeDtypeStruct, dtype != FLOATS[1]
    rhs, scales = spec((64, 1024, 1024), dtype), spec((64, 32, 1024), np.float16)

    def layers(x, rhs, scales):
        options = {"rhs_scales": scales, "quantize_lhs": True} if is_quantised else {}
        options |= {"transpose_rhs": True, "implementation": cpu_implementation}
        every = np.eye(64, dtype=np.int32)
        return jax.lax.scan(
            lambda x, sizes: (kl.grouped_matmul(x, rhs, sizes, **options), None), x, every
        )[0]

    with jax.numpy_dtype_promotion("standard"):
        compiled = jax.jit(layers).lower(spec((1, 1024), np.float32), rhs, scales).compile()
    memory, most = compiled.memory_analysis(), {"native": 1 << 16, "xla": rhs.size // 4}
    assert memory.temp_size_in_bytes < most[cpu_implementation]
    assert memory.argument_size_in_bytes < 0.6 * rhs.size or dtype != INT4


def test_rounding_has_no_gradient():
    with pytest.raises(TypeError, match="with quantize_lhs, grouped_matmul is for inference"):
        jax.grad(lambda x: product_of(x, np.ones((2, 4), INT8)).sum())(normal((2, 4)))


@pytest.mark.parametrize(
    ("dtype", "options", "error", "message"),
    [
        (np.float32, {"rhs_scales": None}, ValueError, "quantize_lhs needs a quantised rhs"),
        (jnp.float8_e5m2, {}, TypeError, "with quantize_lhs, rhs must be int8, uint8"),
        (np.int16, {}, TypeError, "float8 or float4_e2m1fn, got int16"),
        (INT8, {"quantize_lhs": "int8"}, TypeError, "quantize_lhs"),
        (INT4, {"rhs_scales": None, "quantize_lhs": False}, TypeError, "need rhs_scales"),
    ],
)
def test_bad_input(dtype, options, error, message):
    with pytest.raises(error, match=message):
        product_of(normal((2, 4)), np.ones((2, 4), dtype), **options)


def rounded_case(k, dtype):
    """Integers stand for the weights and their scales. A small k makes shards cut the blocks."""
    rng = np.random.default_rng(0)

    def call(lhs, rhs, scales, sizes, **options):
        options |= {"rhs_scales": scales.astype(np.float16) / 64, "quantize_lhs": True}
        return kl.grouped_matmul(lhs, rhs.astype(dtype), sizes, transpose_rhs=True, **options)

    def expected(lhs, rhs, scales, sizes):
        weights = reference.dequantised(rhs.swapaxes(1, 2), scales / 64, k // 2)
        return reference.grouped_matmul(rounded(lhs), weights, sizes)

    weights = rng.integers(-8, 8, (4, 8, k), np.int32), rng.integers(1, 4, (4, 2, 8), np.int32)
    shardings = {"contracted": (1, 2, None, None), "rows": (0, None, None, None)}
    shardings |= {"columns": (None, 1, 2, None), "groups": (None, 0, 0, None)}
    args = with_exact_steps(rng, 16, k), *weights, ints(2, 0, 8, 5)
    return Case(call, expected, args, shardings, ("contracted", "groups"), True, has_gradient=False)


CASES = {"rounded_rows": rounded_case(256, INT4), "rounded_across_shards": rounded_case(32, INT4)}
