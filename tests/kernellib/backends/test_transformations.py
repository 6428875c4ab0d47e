from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from kernellib import registry
from tests.kernellib.case import assert_matches
from tests.kernellib.cases import CASES
from tests.kernellib.gradients import DIFFERENTIABLE, gradient, of_floats, variants


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def stacked_expected(case, calls):
    return jax.tree.map(lambda *xs: np.stack(xs), *(case.expected(*args) for args in calls))


@pytest.mark.parametrize("x64", [False, True])
def test_eager_and_jit(case, cpu_implementation, x64):
    function = case.function(cpu_implementation)
    with jax.enable_x64(x64):
        args = [jnp.asarray(x, int if x.dtype.kind == "i" else x.dtype) for x in case.args]
        assert_matches(function(*args), case.expected(*case.args))
        assert_matches(jax.jit(function)(*args), case.expected(*case.args))


def test_with_jit_disabled(case):
    with jax.disable_jit():
        assert_matches(case.function(None)(*case.args), case.expected(*case.args))


def test_vmap_and_scan(case, cpu_implementation):
    function, stacks = case.function(cpu_implementation), variants(case.args)
    expected = stacked_expected(case, zip(*stacks, strict=True))
    last_axis = [np.moveaxis(x, 0, -1) for x in stacks]
    assert_matches(jax.jit(jax.vmap(function, -1))(*last_axis), expected)
    assert_matches(jax.lax.map(lambda args: function(*args), stacks), expected)


def test_nested_vmap_of_the_first_and_the_last_argument(case):
    first, last = variants(case.args)[0], np.stack([case.args[-1]] * 2)

    def function(head, tail):
        args = [*case.args[:-1], tail]
        return case.function(None)(head, *args[1:])

    actual = jax.jit(jax.vmap(jax.vmap(function, (0, None)), (None, 0)))(first, last)
    expected = stacked_expected(case, ((head, *case.args[1:]) for head in first))
    assert_matches(actual, jax.tree.map(lambda x: np.stack([x, x]), expected))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_match_finite_differences_to_second_order(name, cpu_implementation):
    if name in ("held_experts", "offsets", "prepared_weights") and cpu_implementation == "native":
        pytest.skip("it has no float64 for quantised weights; the op's tests have its gradient")
    with jax.enable_x64():
        case = CASES[name]
        linear, floats = of_floats(case.function(cpu_implementation), case.cast(np.float64))
        check_grads(jax.jit(lambda *xs: [jnp.sin(y) for y in linear(*xs)]), floats, order=2)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradient_of_vmap_is_each_calls_gradient(name):
    case, stacks = CASES[name], variants(CASES[name].args)
    mapped = type(case)(lambda *xs, **_: jax.vmap(case.function(None))(*xs), None, (), {})
    each = jax.jit(lambda *args: gradient(case, None, args))
    expected = jax.tree.map(lambda *xs: np.stack(xs), *map(each, *stacks))
    assert_matches(jax.jit(lambda *args: gradient(mapped, None, args))(*stacks), expected)


def test_argmax_passes_no_gradient():
    def loss(x):
        return x[0, CASES["argmax"].function(None)(x)[0][0]]

    assert jax.grad(loss)(jnp.array([[1.0, 3.0, 2.0]])).tolist() == [[0, 1, 0]]


WITH_MOSAIC = [
    (name, implementation)
    for name, case in CASES.items()
    for implementation in sorted(registry.implementations_for(case.function("xla"), *case.args))
    if implementation.startswith("mosaic") and not case.mosaic_declines
]


@pytest.mark.parametrize(("name", "implementation"), WITH_MOSAIC, indirect=["implementation"])
def test_mosaic_under_scan_vmap_and_grad_in_64_bit_mode(name, implementation):
    case = CASES[name]
    stacks = [np.stack([x])[None] for x in case.cast(jnp.bfloat16)]

    def everything(implementation):
        def one(*args):
            value = case.function(implementation)(*args)
            return value, name in DIFFERENTIABLE and gradient(case, implementation, args)

        return jax.lax.map(lambda args: jax.vmap(one)(*args), stacks)

    with jax.enable_x64():
        assert_matches(everything(implementation), everything("xla"), tolerance=2**-5)


def test_from_several_threads_at_once(cpu_implementation):
    def run(case):
        assert_matches(case.function(cpu_implementation)(*case.args), case.expected(*case.args))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(run, list(CASES.values()) * 8))


def test_threaded_kernels_share_the_pool_between_callers():
    case, rng = CASES["argmax"], np.random.default_rng(0)
    arrays = [rng.standard_normal((600, 1000), np.float32) for _ in range(6)] * 5
    with ThreadPoolExecutor(6) as pool:
        assert_matches(
            list(pool.map(case.function("native"), arrays)), [*map(case.expected, arrays)]
        )
