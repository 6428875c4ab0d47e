"""rope in place, and the types that depend on the length or on three streams of positions."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

import kernellib as kl
from tests.kernellib import reference
from tests.kernellib.case import Case
from tests.kernellib.reference import assert_close, examples, normal
from tests.kernellib.rope_calls import calls

BASE = 10000.0 ** (-np.arange(4) / 4)
LONGEST, ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, LONGEST: 100}
LONG = {"rope_type": "longrope", "short_factor": [1, 1, 2, 2], "long_factor": [1, 3, 5, 7]}
LONG |= {ORIGINAL: 100, LONGEST: 400}
HUNYUAN = {"rope_type": "dynamic", "factor": 1, "alpha": 1000, "beta_fast": 32, "mscale": 1.0}
STREAMS = np.zeros((3, 2, 3), int)
PHIMOE = LONG | {"short_mscale": 1.25, "long_mscale": 1.5}
LONG_GAIN = math.sqrt(1 + math.log(4) / math.log(100))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("scaling", "seq_len", "frequencies", "gain"),
    [
        (DYNAMIC, 60, BASE, 1),
        (DYNAMIC, 250, (10000 * 4 ** (8 / 6)) ** (-np.arange(4) / 4), 1),
        (HUNYUAN, None, (10000 * 1000 ** (8 / 6)) ** (-np.arange(4) / 4), 1),
        (HUNYUAN | {LONGEST: 100}, 250, (10000 * 1000 ** (8 / 6)) ** (-np.arange(4) / 4), 1),
        (PHIMOE, 100, BASE / [1, 1, 2, 2], 1.25),
        (PHIMOE | {"long_factor": [1, 1, 2, 2]}, 101, BASE / [1, 1, 2, 2], 1.5),
        (
            {"type": "linear", "factor": 2, "llama_4_scaling_beta": 0.1, ORIGINAL: 9},
            1000,
            BASE / 2,
            1,
        ),
        (LONG | {"type": "su"}, 100, BASE / [1, 1, 2, 2], LONG_GAIN),
        (LONG, 100, BASE / [1, 1, 2, 2], LONG_GAIN),
        (LONG | {"attention_factor": 1.5}, 101, BASE / [1, 3, 5, 7], 1.5),
        ({"type": "proportional", "partial_rotary_factor": 0.5}, None, BASE * [1, 1, 0, 0], 1),
        ({"rope_type": "default", "type": "mrope", "mrope_section": [2, 1, 1]}, None, BASE, 1),
    ],
)
def test_types(implementation, scaling, seq_len, frequencies, gain):
    x, positions, halves = normal((3, 8)), [1, 50, (seq_len or 250) - 1], {"interleaved": False}
    options = {"scaling": scaling, "seq_len": seq_len, "implementation": implementation}
    expected = gain * reference.rope(x, positions, frequencies=frequencies, **halves)
    assert_close(kl.rope(x, positions, **options, **halves), expected, 2e-5)


def test_lengths_with_the_same_frequencies_do_not_compile(caplog):
    x = jnp.ones((3, 8))
    rope = functools.partial(kl.rope, x, interleaved=False)
    rope(scaling=DYNAMIC, seq_len=3), rope(scaling=LONG, seq_len=101)
    with jax.log_compiles():
        rope(scaling=DYNAMIC, seq_len=99), rope(scaling=LONG, seq_len=399)
    assert "Compiling" not in caplog.text


def check_mrope(implementation, shape, axes, interleaved, dealt):
    x, options = normal(shape), {"seq_axis": axes[0], "feature_axis": axes[1], "rotary_dim": 40}
    positions = np.random.default_rng(0).integers(0, 9999, (3, shape[0], shape[axes[0]]))
    scaling = {"rope_type": "mrope", "mrope_section": [9, 6, 5], "mrope_interleaved": dealt}
    streams = [0, 1, 2] * 5 + [0, 1, 0, 0, 0] if dealt else [0] * 9 + [1] * 6 + [2] * 5
    options["interleaved"] = interleaved
    out = kl.rope(x, positions, scaling=scaling, implementation=implementation, **options)
    assert_close(out, reference.mrope(x, positions, streams, **options), 2e-5)


LAYOUTS = [((2, 3, 5, 42), (2, 3), False, True), ((2, 42, 2, 19), (3, 1), True, False)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mrope(implementation, layout):
    check_mrope(implementation, *layout)


@pytest.mark.parametrize("layout", [*LAYOUTS, ((2, 5, 42, 3), (1, 2), True, True)])
def test_mrope_on_every_cpu_path(cpu_path, layout):
    check_mrope(cpu_path, *layout)


def check_in_place(implementation, x, positions, options):
    given = jnp.array(x)
    out = kl.rope(given, positions, in_place=True, implementation=implementation, **options)
    assert given.is_deleted()
    assert_close(out, reference.rope(x, positions, **options), 2e-5)


@examples(6)
@given(calls(reference.FLOATS[:2]))
def test_in_place(implementation, call):
    check_in_place(implementation, *call)


@examples(12)
@given(calls())
def test_in_place_on_every_cpu_path(cpu_path, call):
    check_in_place(cpu_path, *call)


@pytest.mark.parametrize("axes", [(1, 3), (3, 1), (1, 2)])
def test_in_place_takes_the_buffer_and_no_other(axes):
    options = {"seq_axis": axes[0], "feature_axis": axes[1], "rotary_dim": 16, "in_place": True}
    turn, x = functools.partial(kl.rope, **options), jnp.ones((2, 64, 32, 128), jnp.bfloat16)
    memory = jax.jit(turn, donate_argnums=0).lower(x).compile().memory_analysis()
    assert memory.alias_size_in_bytes == x.nbytes
    assert memory.temp_size_in_bytes < x.nbytes / 100
    address = x.unsafe_buffer_pointer()
    assert turn(x).unsafe_buffer_pointer() == address


@pytest.mark.parametrize("shape", [(203, 41, 3, 32), (3, 2301, 3, 32), (3, 7, 1009, 32)])
@pytest.mark.parametrize(("batched", "dtype"), [(False, np.float32), (True, jnp.bfloat16)])
def test_xla_turns_a_large_array_a_piece_at_a_time(shape, batched, dtype):
    x = normal(shape, dtype)
    positions = np.random.default_rng(0).integers(0, 9999, shape[:2] if batched else shape[1])
    check_in_place("xla", x, positions, {"seq_axis": 1})
    turn = functools.partial(kl.rope, seq_axis=1, in_place=True, implementation="xla")
    memory = jax.jit(turn, donate_argnums=0).lower(x, positions).compile().memory_analysis()
    assert memory.temp_size_in_bytes < x.nbytes / 4


def test_an_array_that_is_still_needed_is_not_overwritten():
    x = normal((3, 8))
    out = jax.jit(lambda x: kl.rope(x, in_place=True) + x)(x)
    assert_close(out, reference.rope(x) + x, 2e-5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"scaling": DYNAMIC}, ValueError, "'dynamic' needs seq_len"),
        ({"scaling": {"type": "dynamic", "factor": 2}}, ValueError, f"needs.*'{LONGEST}'"),
        ({"scaling": LONG, "seq_len": 0}, ValueError, "seq_len must be positive"),
        ({"scaling": LONG, "seq_len": 2.0}, TypeError, "seq_len must be an integer"),
        ({"scaling": LONG | {"long_factor": [1]}, "seq_len": 3}, ValueError, "have 4 entries"),
        ({"scaling": LONG | {"long_factor": 1}, "seq_len": 2}, TypeError, "must be a list"),
        ({"scaling": {"mrope_section": [1, 1, 1]}}, ValueError, "must sum to the 4 pairs"),
        ({"scaling": {"mrope_section": [2, 2]}}, ValueError, "must be three counts"),
        ({"scaling": {"full_attention": DYNAMIC}}, ValueError, "layer types.*full_attention"),
        ({"positions": np.zeros((3, 2, 3), int)}, ValueError, "positions must have shape"),
        (
            {"positions": np.zeros((4, 2, 3), int), "scaling": {"mrope_section": [2, 1, 1]}},
            ValueError,
            r"\[3, batch, seq\], got \(4, 2, 3\)",
        ),
        ({"scaling": {"rope_thetha": 5e5}}, ValueError, "'rope_thetha'.*nearest is 'rope_theta'"),
        (
            {"scaling": {"rope_type": "default", "partial_rotary_facter": 0.5}},
            ValueError,
            "'partial_rotary_facter'.*nearest is 'partial_rotary_factor'",
        ),
        ({"scaling": DYNAMIC | {"type": "linear"}}, ValueError, "type='linear' and rope_type='dyn"),
        ({"scaling": {"type": "default", "factor": 8}}, ValueError, "does not use 'factor'"),
        ({"scaling": LONG | {"rope_type": "yarn"}}, ValueError, "'short_factor'.*longrope"),
        ({"scaling": HUNYUAN | {"xdrope_section": [1] * 4}}, ValueError, "HunyuanVL's xdrope"),
        ({"scaling": {"type": "default", "interleaved": False}}, ValueError, "rope's own argument"),
        ({"scaling": PHIMOE, "seq_len": 101}, ValueError, "PhiMoE takes long_mscale"),
        ({"scaling": LONG | {"long_mscale": 2}, "seq_len": 3}, ValueError, "both of"),
        ({"scaling": LONG, "seq_len": 2}, ValueError, "last position plus one, 3, got 2"),
        ({"scaling": LONG, "seq_len": 9, "positions": [0, 200, 1]}, ValueError, "201, got 9"),
        (
            {"scaling": DYNAMIC, "seq_len": 9, "positions": np.array([0, 9, 1])},
            ValueError,
            "last position plus one, 10, got 9",
        ),
        (
            {"positions": STREAMS, "scaling": {"type": "default", "mrope_section": [2, 1, 1]}},
            ValueError,
            "needs mrope_interleaved",
        ),
        (
            {"positions": STREAMS, "scaling": HUNYUAN | {"mrope_section": [2, 1, 1]}},
            ValueError,
            "HunyuanVL",
        ),
        ({"in_place": "yes"}, TypeError, "in_place must be True or False"),
    ],
)
def test_bad_input_donates_nothing(arguments, error, message):
    x = jnp.ones((2, 3, 8))
    with pytest.raises(error, match=message):
        kl.rope(x, **{"in_place": True, "interleaved": False} | arguments)
    assert not x.is_deleted()


RNG = np.random.default_rng(0)


def mrope_in_place(x, positions, **options):
    options |= {"scaling": {"mrope_section": [1, 1, 1]}, "interleaved": True}
    return kl.rope(x * 1, positions, in_place=True, **options)


CASES = {
    "mrope": Case(
        mrope_in_place,
        lambda x, positions: reference.mrope(x, positions, [0, 1, 2]),
        (normal((4, 2, 4, 6)), RNG.integers(0, 99, (3, 4, 4), np.int32)),
        {"batch": (0, 1), "seq": (2, 2)},
    ),
}
