import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernellib as kl
from tests.kernellib import reference
from tests.kernellib.case import Case
from tests.kernellib.reference import FLOATS, assert_close, examples, normal, wide
from tests.kernellib.rope_calls import calls


def check(implementation, x, positions=None, **options):
    actual = kl.rope(x, positions, implementation=implementation, **options)
    assert actual.dtype == x.dtype
    assert_close(actual, reference.rope(x, positions, **options), 2e-5)


def test_position_is_not_rounded_to_the_dtype(implementation):
    out = kl.rope(jnp.array([[1, 0]], jnp.bfloat16), [257], implementation=implementation)
    np.testing.assert_allclose(wide(out), [[0.819, -0.573]], atol=3e-3)


def test_long_and_negative_positions_stay_accurate(implementation):
    check(implementation, normal((6, 128)), [2**20, 2**20 - 1, 999_983, -(2**20), 2**31 - 1, 0])


@examples(8)
@given(st.data())
def test_matches_float64(implementation, data):
    x, positions, options = data.draw(calls(reference.served(implementation, FLOATS)))
    check(implementation, x, positions, **options)


@examples(30)
@given(calls())
def test_every_cpu_path_matches_float64(cpu_path, call):
    x, positions, options = call
    check(cpu_path, x, positions, **options)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((3, 37, 131, 66), (2, 3)), ((2, 301, 5, 130), (1, 3)), ((1, 19, 10, 2101), (3, 2))],
)
@pytest.mark.parametrize("interleaved", [True, False])
def test_arrays_large_enough_for_threads(cpu_path, shape, axes, interleaved):
    positions = np.random.default_rng(0).integers(0, 9999, (shape[0], shape[axes[0]]))
    options = {"seq_axis": axes[0], "feature_axis": axes[1], "rotary_dim": shape[axes[1]] - 2}
    check(cpu_path, normal(shape), positions, interleaved=interleaved, **options)


@pytest.mark.parametrize("shape", [(3, 1301, 2), (2, 131, 5, 4), (1, 37, 3, 8)])
@pytest.mark.parametrize(("interleaved", "dtype"), [(True, FLOATS[0]), (False, FLOATS[1])])
def test_rows_shorter_than_a_vector(cpu_path, shape, interleaved, dtype):
    positions = np.random.default_rng(0).integers(0, 9999, shape[:2])
    check(cpu_path, normal(shape, dtype), positions, seq_axis=1, interleaved=interleaved)


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_every_16_bit_value_survives_position_zero(cpu_path, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    if dtype == jnp.bfloat16:  # XLA's threads flush float32 subnormals.
        values = values[(values.view(np.uint16) & 0x7F80) != 0]
    x = np.stack([values, np.zeros_like(values)], axis=1)
    out = kl.rope(x, np.zeros(len(x), int), implementation=cpu_path)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(wide(out[:, 0]), wide(values))


@pytest.mark.parametrize("axes", [(1, 2), (2, 1)])
def test_float64(cpu_path, axes):
    x, options = normal((2, 10, 10), np.float64), {"seq_axis": axes[0], "feature_axis": axes[1]}
    with jax.enable_x64():
        out = kl.rope(x, implementation=cpu_path, **options)
    assert_close(out, reference.rope(x, **options), 1e-13)


BASE = 10000.0 ** (-np.arange(32) / 32)


def llama3_frequency(frequency):
    wavelength = math.tau / frequency
    if wavelength < 8192 / 4:
        return frequency
    smooth = max((8192 / wavelength - 1) / (4 - 1), 0)
    return (1 - smooth) * frequency / 8 + smooth * frequency


# Over 4096 positions, pair 10.47 makes 32 turns and pair 22.51 makes one.
YARN_RAMP = np.clip((np.arange(32) - 10) / (23 - 10), 0, 1)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    ("scaling", "frequencies", "gain"),
    [
        ({"type": "linear", "factor": 4}, BASE / 4, 1),
        ({"rope_type": "default"}, BASE, 1),
        ({"rope_type": "llama3", "factor": 8.0, **LLAMA3}, [*map(llama3_frequency, BASE)], 1),
        (YARN, BASE * (1 - 0.75 * YARN_RAMP), 1 + 0.1 * math.log(4)),
        (YARN | {"attention_factor": 2.0}, BASE * (1 - 0.75 * YARN_RAMP), 2),
        (YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}, BASE * (1 - 0.75 * YARN_RAMP), 1),
    ],
)
def test_scaling(cpu_implementation, scaling, frequencies, gain):
    x, positions = normal((3, 64)), [1, 5000, 100_000]
    out = kl.rope(
        x, positions, scaling=scaling, interleaved=True, implementation=cpu_implementation
    )
    assert_close(out, gain * reference.rope(x, positions, frequencies=frequencies), 2e-5)


def test_gain_leaves_the_other_features_alone(implementation):
    x = normal((3, 12))
    options = {"scaling": YARN | {"attention_factor": 2.0}, "interleaved": True}
    out = kl.rope(x, [0, 0, 0], rotary_dim=8, implementation=implementation, **options)
    np.testing.assert_array_equal(out, np.hstack([2 * x[:, :8], x[:, 8:]]))


@pytest.mark.parametrize("scaling", [YARN, {"rope_type": "default", "rope_theta": 5e5}, {}])
def test_scaling_needs_to_be_told_the_pairing(scaling):
    x = jnp.ones((3, 8))
    with pytest.raises(ValueError, match=r"interleaved=False.*Llama.*interleaved=True"):
        kl.rope(x, scaling=scaling, in_place=True)
    assert not x.is_deleted()


def test_without_scaling_neighbours_are_paired():
    x = normal((3, 8))
    assert_close(kl.rope(x, scaling=None), reference.rope(x, interleaved=True), 2e-5)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_zero_sized(implementation, shape):
    assert kl.rope(jnp.zeros(shape), implementation=implementation).shape == shape


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": np.ones((2, 4), int)}, TypeError, "x must be float32.*int32"),
        ({"x": "text"}, TypeError, "x must be an array of numbers"),
        ({"x": np.ones(4)}, ValueError, r"seq_axis=-2 is out of range.*\(4,\)"),
        ({"x": np.ones((3, 5))}, ValueError, "rotary_dim must be even.*got 5"),
        ({"rotary_dim": 6}, ValueError, "at most the 4 features of x, got 6"),
        ({"seq_axis": 2}, ValueError, "must differ"),
        ({"positions": [0.0, 1.0, 2.0]}, TypeError, "positions must hold integers"),
        ({"positions": np.zeros(3, bool)}, TypeError, "positions must hold integers"),
        ({"positions": [0, 1]}, ValueError, r"positions must have shape \(3,\) or \(2, 3\)"),
        ({"positions": [0, 1, 2**32]}, ValueError, "positions must fit 32-bit"),
        ({"theta": 0}, ValueError, "theta must be positive"),
        ({"interleaved": "no"}, TypeError, "interleaved must be True or False"),
        ({"scaling": {"rope_type": "axial"}}, ValueError, "rope_type must be one of.*axial"),
        ({"scaling": {"rope_type": "yarn", "factor": 2}}, ValueError, "needs.*original_max"),
        ({"scaling": {"type": "linear", "factor": -1}}, ValueError, "factor.*must be positive"),
        ({"scaling": YARN | {"rope_theta": 5e5}, "theta": 1e4}, ValueError, "500000.0, but theta"),
        ({"implementation": "cuda"}, ValueError, "implementation must be None or one of"),
        ({"tiles": {"rows": 0}}, ValueError, "tiles must be positive"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        kl.rope(**{"x": np.ones((2, 3, 4), np.float32)} | arguments)


RNG = np.random.default_rng(0)


CASES = {
    "rope": Case(
        kl.rope,
        reference.rope,
        (normal((4, 4, 4, 6)), RNG.integers(0, 99, (4, 4), np.int32)),
        {"batch": (0, 0), "heads": (1, None), "seq": (2, 1)},
    ),
}


@pytest.mark.parametrize("interleaved", [True, False])
def test_bfloat16_rows_of_whole_vectors_round_once_and_keep_nans(cpu_path, interleaved):
    x, positions = np.array(normal((2, 3, 70, 72), "bfloat16")), np.arange(70) * 99
    x[0, 0, 5, :6] = np.array([0x7FFF, 0xFFFF, 0x7F81, 0x7F80, 0xFF80, 1], np.uint16).view(x.dtype)
    options = {"interleaved": interleaved, "rotary_dim": 64, "implementation": cpu_path}
    narrow, exact = (kl.rope(x.astype(t), positions, **options) for t in (x.dtype, np.float32))
    np.testing.assert_allclose(wide(narrow), exact, rtol=2**-8, atol=1e-6)
    assert np.mean(narrow == exact.astype(x.dtype)) > 0.999
