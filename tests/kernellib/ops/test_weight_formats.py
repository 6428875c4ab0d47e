"""grouped_matmul with offsets, with unsigned and MXFP4 weights, and with prepared ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernellib as kl
from tests.kernellib import reference
from tests.kernellib.case import Case, ints
from tests.kernellib.reference import FLOATS, assert_close, normal, wide
from tests.kernellib.rounding import rounded, with_exact_steps

FLOAT4, POWERS = np.dtype(jnp.float4_e2m1fn), np.dtype(jnp.float8_e8m0fnu)
ROUNDABLE = *map(np.dtype, (jnp.int4, jnp.uint4, np.int8, np.uint8)), FLOAT4
QUANTISED = *ROUNDABLE, np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)


def every_value(dtype):
    return np.arange(2 ** jax.dtypes.itemsize_bits(dtype), dtype=np.uint8).view(dtype)


def drawn_weights(rng, shape, dtype, size, has_offsets):
    """Returns values, their keywords, and the weights of about unit size that they stand for."""
    with np.errstate(invalid="ignore"):
        finite = every_value(dtype)[np.isfinite(wide(every_value(dtype)))]
    values, blocks = rng.choice(finite, shape), (shape[0], -(-shape[1] // size), shape[2])
    scales = rng.uniform(0.1, 1, blocks) / np.abs(wide(finite)).max()
    scales = scales.astype(rng.choice([*FLOATS[:3], POWERS]))
    options = {"rhs_scales": scales, "rhs_block_size": size}
    weights = reference.dequantised(values, scales, size)
    if has_offsets:
        options["rhs_offsets"] = rng.uniform(-1, 0, blocks).astype(rng.choice(FLOATS[:3]))
        weights += reference.dequantised(np.ones(shape), options["rhs_offsets"], size)
    return values, options, weights


@pytest.mark.parametrize("seed", range(42))
def test_random_calls_agree_with_float64(cpu_path, seed):
    """The seed gives each dtype each layout, with and without rounding."""
    rng = np.random.default_rng(seed)
    dtype, layout = QUANTISED[seed % 7], ("kn", "nk", "prepared")[seed // 7 % 3]
    is_rounded = seed >= 21 and dtype in ROUNDABLE
    k, n = rng.choice([2, 30, 98, 288, 1056, 2208]), rng.choice([2, 34, 100, 258])
    k, n = k - (layout != "nk") * rng.integers(2), n - (layout != "kn") * rng.integers(2)
    size, sizes = rng.choice([16, 32, 32, 96, 256, 4096, 10]), rng.choice([0, 1, 2, 7, 13, 50], 4)
    lhs = with_exact_steps(rng, sizes.sum() + 2, k, rng.choice(FLOATS[:3]))
    rhs, options, weights = drawn_weights(rng, (4, k, n), dtype, int(size), rng.integers(2))
    expected = reference.grouped_matmul(rounded(lhs) if is_rounded else lhs, weights, sizes)

    if layout == "nk" or (layout == "prepared" and seed % 2):
        rhs, options["transpose_rhs"] = rhs.swapaxes(1, 2), True
    if layout == "prepared":
        rhs, options = kl.prepare_grouped_matmul(rhs, **options), {}
    lhs[sizes.sum() :] = np.nan
    options |= {"quantize_lhs": is_rounded, "precision": "highest", "implementation": cpu_path}
    actual = kl.grouped_matmul(lhs, rhs, sizes, **options)
    assert actual.dtype == lhs.dtype
    assert_close(actual, expected, 2e-6 * (10 + k))


@pytest.mark.parametrize("is_rounded", [False, True])
def test_rows_that_take_several_batches_slabs_and_waves(is_rounded):
    rng, sizes = np.random.default_rng(0), [700, 3, 2500]
    lhs = with_exact_steps(rng, sum(sizes), 4160)
    rhs, options, weights = drawn_weights(rng, (3, 4160, 40), ROUNDABLE[1], 64, True)
    actual = kl.grouped_matmul(lhs, rhs, sizes, quantize_lhs=is_rounded, **options)
    expected = reference.grouped_matmul(rounded(lhs) if is_rounded else lhs, weights, sizes)
    assert_close(actual, expected, 2e-6 * 4160)


@pytest.mark.parametrize("is_rounded", [False, True])
@pytest.mark.parametrize("dtype", ROUNDABLE, ids=str)
def test_every_value_is_read_exactly_and_no_sum_saturates(cpu_path, dtype, is_rounded):
    values = every_value(dtype)[None, None].repeat(64, 1)
    lhs, scales = np.float32([[127] * 64, [-127] * 64]), np.ones_like(values[:, :1], np.float32)
    options = {"quantize_lhs": is_rounded, "precision": "highest", "implementation": cpu_path}
    actual = kl.grouped_matmul(lhs, values, [2], rhs_scales=scales, **options)
    np.testing.assert_allclose(actual, wide(lhs) @ wide(values[0]), rtol=2e-7)


def test_every_normal_power_of_two_is_a_scale(cpu_path):
    scales = every_value(POWERS)[None, None, 1:255]
    rhs = np.ones((1, 1, 254), FLOAT4)
    actual = kl.grouped_matmul([[1.0]], rhs, [1], rhs_scales=scales, implementation=cpu_path)
    np.testing.assert_array_equal(wide(actual), wide(scales[0]))


@pytest.mark.parametrize("size", [1e-36, 1e36])
@pytest.mark.parametrize("is_rounded", [False, True])
def test_offsets_meet_rows_of_any_size(cpu_path, size, is_rounded):
    rng = np.random.default_rng(0)
    signs, rhs = rng.choice([-1, 1], (3, 96)), rng.integers(0, 256, (1, 96, 5), np.uint8)
    scales = np.full((1, 3, 5), 2.0**-4, np.float32)
    options = {"rhs_scales": scales, "rhs_offsets": -128 * scales, "quantize_lhs": is_rounded}
    actual = kl.grouped_matmul(
        np.float32(size * signs), rhs, [3], implementation=cpu_path, **options
    )
    np.testing.assert_allclose(wide(actual) / size, signs @ (wide(rhs[0]) - 128) / 16, atol=0.02)


def nibbles(packed):
    """Of ggml's blocks, whose first half is in the low bits."""
    return np.concatenate([packed & 15, packed >> 4], -1)


def from_q4_k(blocks):
    """Each 256 weights have eight scales and minima of six bits, times two float16 factors."""
    factors, six = blocks[:, :4].view(np.float16).astype(np.float32), blocks[:, 4:16]
    scales = np.hstack([six[:, :4] & 63, six[:, 8:] & 15 | six[:, :4] >> 6 << 4])
    minima = np.hstack([six[:, 4:8] & 63, six[:, 8:] >> 4 | six[:, 4:8] >> 6 << 4])
    values = nibbles(blocks[:, 16:].reshape(-1, 32)).astype(jnp.uint4)
    return values, scales * factors[:, :1], minima * -factors[:, 1:]


def half(blocks, at):
    return blocks[:, at : at + 2].view(np.float16)


FROM_GGUF = {
    "Q8_0": lambda x: (x[:, 2:].view(np.int8), half(x, 0)),
    "Q4_0": lambda x: ((nibbles(x[:, 2:]).view(np.int8) - 8).astype(jnp.int4), half(x, 0)),
    "Q4_1": lambda x: (nibbles(x[:, 4:]).astype(jnp.uint4), half(x, 0), half(x, 2)),
    "Q4_K": from_q4_k,
    "MXFP4": lambda x: (nibbles(x[:, 1:]).view(FLOAT4), x[:, :1].view(POWERS)),
}


@pytest.mark.parametrize("name", FROM_GGUF)
def test_the_formats_agree_with_ggufs_own_dequantisation(cpu_path, name):
    import gguf

    rng, kind, (n, k) = np.random.default_rng(0), gguf.GGMLQuantizationType[name], (6, 512)
    if name == "Q4_K":  # gguf can read it, but not make it.
        stored = rng.integers(0, 256, (n * k // 256, 144), np.uint8)
        stored[:, :4] = rng.uniform(0, 0.01, (len(stored), 2)).astype(np.float16).view(np.uint8)
    else:
        stored = gguf.quantize(normal((n, k)), kind).reshape(n * k // 32, -1)
    values, *factors = FROM_GGUF[name](stored)
    options = dict(
        zip(("rhs_scales", "rhs_offsets"), (x.reshape(1, n, -1).mT for x in factors), strict=False)
    )
    weights = kl.prepare_grouped_matmul(values.reshape(1, n, k), transpose_rhs=True, **options)
    identity = np.eye(k, dtype=np.float32)
    actual = kl.grouped_matmul(identity, weights, [k], precision="highest", implementation=cpu_path)
    assert_close(actual.T, wide(gguf.dequantize(stored.reshape(n, -1), kind)), 1e-6)


@pytest.mark.parametrize("layout", ["kn", "nk", "prepared"])
@pytest.mark.parametrize(("dtype", "size"), [(ROUNDABLE[1], 32), (ROUNDABLE[3], 6), (FLOAT4, 32)])
def test_the_gradient_in_lhs(cpu_path, dtype, size, layout):
    rng, sizes, cotangent = np.random.default_rng(0), [2, 0, 30], normal((32, 150))
    rhs, options, weights = drawn_weights(rng, (3, 140, 150), dtype, size, dtype != FLOAT4)
    if layout == "nk":
        rhs, options["transpose_rhs"] = rhs.swapaxes(1, 2), True
    if layout == "prepared":
        rhs, options = kl.prepare_grouped_matmul(rhs, **options), {}
    options |= {"precision": "highest", "implementation": cpu_path}
    _, pull_back = jax.vjp(lambda x: kl.grouped_matmul(x, rhs, sizes, **options), normal((32, 140)))
    assert_close(
        *pull_back(cotangent), reference.grouped_matmul(cotangent, weights.mT, sizes), 5e-4
    )


@pytest.mark.parametrize("lhs_dtype", FLOATS[:2], ids=str)
def test_prepared_bfloat16(cpu_path, lhs_dtype):
    sizes = [1, 0, 2, 5, 49]
    lhs, rhs = normal((59, 1061), lhs_dtype), normal((5, 1061, 67), FLOATS[1], 1)
    options = {"precision": "highest", "implementation": cpu_path}
    with jax.numpy_dtype_promotion("standard"):
        actual = kl.grouped_matmul(lhs, kl.prepare_grouped_matmul(rhs), sizes, **options)
    assert actual.dtype == lhs_dtype
    assert_close(actual, reference.grouped_matmul(lhs, rhs, sizes), 2e-6 * 1061)


@pytest.mark.parametrize("dtype", [np.float32, jnp.float8_e4m3fnuz])
def test_weights_that_no_panel_holds_are_prepared_as_they_are(dtype):
    lhs, rhs = normal((4, 6)), normal((2, 3, 6), dtype, 1)
    options = {} if dtype == np.float32 else {"rhs_scales": np.ones((2, 1, 3), np.float32)}
    weights = kl.prepare_grouped_matmul(rhs, transpose_rhs=True, **options)
    assert jax.tree.leaves(weights)[0].shape == rhs.shape
    actual = kl.grouped_matmul(lhs, weights, [1, 3], precision="highest")
    assert_close(actual, reference.grouped_matmul(lhs, rhs.mT, [1, 3]), 1e-5)


def test_prepared_weights_in_64_bit_mode():
    rhs, options, weights = drawn_weights(np.random.default_rng(0), (1, 40, 3), FLOAT4, 32, True)
    with jax.enable_x64():
        lhs = normal((2, 40), np.float64)
        actual = kl.grouped_matmul(lhs, kl.prepare_grouped_matmul(rhs, **options), [2])
        assert_close(actual, lhs @ weights[0], 1e-12)


@pytest.mark.parametrize("dtype", [ROUNDABLE[1], FLOAT4], ids=str)
def test_neither_weights_nor_scales_are_copied(cpu_implementation, dtype):
    spec = jax.ShapeDtypeStruct
    rhs, scales = spec((64, 1024, 1024), dtype), spec((64, 32, 1024), POWERS)
    offsets = None if dtype == FLOAT4 else spec(scales.shape, np.float16)

    def call(lhs, rhs, sizes, scales, offsets):
        options = {"rhs_scales": scales, "rhs_offsets": offsets}
        return kl.grouped_matmul(lhs, rhs, sizes, implementation=cpu_implementation, **options)

    args = spec((1, 1024), np.float32), rhs, spec((64,), np.int32), scales, offsets
    memory = jax.jit(call).lower(*args).compile().memory_analysis()
    most = {"native": 1 << 16, "xla": rhs.size // 4}
    assert memory.temp_size_in_bytes < most[cpu_implementation]


def test_bad_use_of_prepared_weights():
    rhs, lhs = normal((2, 4, 3), FLOATS[1]), normal((3, 4), FLOATS[1])
    weights = kl.prepare_grouped_matmul(rhs)
    product = functools.partial(kl.grouped_matmul, group_sizes=[1, 2])
    with pytest.raises(ValueError, match="prepared weights hold their own transpose_rhs"):
        product(lhs, weights, transpose_rhs=True)
    with pytest.raises(ValueError, match=r"shape \(2, 3, n\) .* got \(2, 4, 3\)"):
        product(lhs[:, :3], weights)
    with pytest.raises(ValueError, match="keep its leading axis of groups"):
        product(lhs, jax.tree.map(lambda x: jnp.stack([x, x]), weights))
    with pytest.raises(TypeError, match="differentiable in lhs alone"):
        jax.grad(lambda x: product(lhs, x).sum())(weights)
    with pytest.raises(TypeError, match="quantised weights need rhs_scales"):
        kl.prepare_grouped_matmul(np.ones((2, 4, 3), np.int8))
    with pytest.raises(ValueError, match=r"rhs must have shape \[groups, k, n\]"):
        kl.prepare_grouped_matmul(rhs[0])


@pytest.mark.parametrize("implementation", ["mosaic_tpu"], indirect=True)
def test_a_tpu_kernel_declines_offsets(implementation):
    rhs, options, _ = drawn_weights(np.random.default_rng(0), (1, 8, 4), ROUNDABLE[2], 8, True)
    with pytest.raises(kl.UnsupportedError, match="no rhs_offsets"):
        kl.grouped_matmul(normal((2, 8)), rhs, [2], implementation=implementation, **options)


def offset_case(is_prepared):
    """Integers stand for the weights, their scales and their offsets, which have no gradient."""
    rng, n = np.random.default_rng(0), 128 if is_prepared else 8

    def call(lhs, rhs, scales, sizes, **options):
        scales = scales.astype(np.float32) / 64
        weights = rhs.astype(np.uint8)
        about = {"rhs_scales": scales, "rhs_offsets": -3 * scales, "rhs_block_size": 5}
        if is_prepared:
            weights, about = kl.prepare_grouped_matmul(weights, **about), {}
        return kl.grouped_matmul(lhs, weights, sizes, **about, **options)

    def expected(lhs, rhs, scales, sizes):
        return reference.grouped_matmul(lhs, reference.dequantised(rhs - 3, scales / 64, 5), sizes)

    weights = rng.integers(0, 8, (4, 12, n), np.int32), rng.integers(1, 4, (4, 3, n), np.int32)
    shardings = {"rows": (0, None, None, None), "columns": (None, 2, 2, None)}
    shardings |= {"groups": (None, 0, 0, None)}
    shardings |= {} if is_prepared else {"contracted": (1, 1, None, None)}
    args = normal((16, 12)), *weights, ints(2, 0, 8, 5)
    return Case(call, expected, args, shardings, ("contracted", "groups"), mosaic_declines=True)


CASES = {"offsets": offset_case(False), "prepared_weights": offset_case(True)}
