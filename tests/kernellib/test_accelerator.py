"""The kernels on a real GPU or TPU. It needs only JAX and pytest: `pytest -m accelerator`."""

import jax
import pytest

import kernellib as kl
from benchmarks import workloads
from tests.kernellib.awkward_calls import CALLS

pytestmark = pytest.mark.accelerator


@pytest.fixture(autouse=True)
def strict_promotion():
    """Overrides the strict setting: the workloads' inputs and references are ordinary code."""


@pytest.fixture(scope="module")
def mosaic():
    platform = jax.default_backend()
    if platform not in ("gpu", "tpu"):
        pytest.skip(f"needs a GPU or a TPU, and JAX runs on the {platform}")
    return f"mosaic_{platform}"


def skip_unless_served(mosaic, function, args):
    """What must be served is asserted where it is compiled; here the device may be any."""
    for choice in kl.explain(function, *args):
        if choice.implementation != mosaic:
            pytest.skip(choice.reason)


@pytest.fixture(scope="module", params=workloads.load(), ids=lambda workload: workload.name)
def case(request, mosaic):
    inputs = request.param.inputs()
    return request.param, inputs, request.param.expected(inputs)


@pytest.mark.parametrize("named", [False, True], ids=["default", "mosaic"])
def test_workload_matches_its_reference(case, named, mosaic):
    workload, inputs, expected = case
    if named:
        skip_unless_served(mosaic, workload.function(None), workload.arguments())
    implementation = mosaic if named else None
    result = workload.jitted(implementation)(*jax.device_put(inputs))
    workload.check(result, expected, implementation)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
def test_awkward_call_agrees_with_xla(call, mosaic):
    skip_unless_served(mosaic, call.function(None), call.inputs())
    expected = call.run("xla")
    # A missing barrier or wait seldom shows the first time.
    for _ in range(3):
        call.check(call.run(mosaic), expected)
