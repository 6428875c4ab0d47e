"""The kernels on a real GPU or TPU. It needs only JAX and pytest: `pytest -m accelerator`."""

import os

import jax
import pytest

from benchmarks import workloads
from kbench.system import hardware
from tests.kernellib.awkward_calls import CALLS, refusal

pytestmark = pytest.mark.accelerator

CUSTOM_CALLS = {"mosaic_gpu": "@mosaic_gpu", "mosaic_tpu": "@tpu_custom_call"}


@pytest.fixture(autouse=True)
def jax_settings():
    """Overrides conftest's strict ones: the workloads' inputs and references are ordinary code."""


@pytest.fixture(scope="module")
def is_asked_for(request):
    """Whoever selects these tests with -m wants them to run, so they fail where they would skip."""
    return "accelerator" in request.config.option.markexpr


@pytest.fixture(scope="module")
def platform(is_asked_for):
    if (name := jax.default_backend()) == "cpu":
        stop = pytest.fail if is_asked_for or hardware.insist(os.environ) else pytest.skip
        stop("needs a GPU or a TPU, and JAX runs on the cpu")
    return name


@pytest.fixture(scope="module")
def mosaic(platform, is_asked_for):
    """The device's Mosaic implementation. It may decline some calls, but not all of them."""
    name, reasons = f"mosaic_{platform}", set()
    for call in CALLS:
        if not (reason := refusal(call.function(name), *call.inputs(), platform=None)):
            return name
        reasons.add(reason)
    stop = pytest.fail if is_asked_for else pytest.skip
    stop("\n".join(["no Mosaic kernel can run on this device:", *sorted(reasons)]))


def require_kernel(function, args, mosaic):
    """Skips a call that this device declines. The compiler tests assert what must be served."""
    if reason := refusal(function, *args, platform=None):
        pytest.skip(reason)
    assert CUSTOM_CALLS[mosaic] in jax.jit(function).lower(*args).as_text(), "it holds no kernel"


@pytest.fixture(scope="module", params=workloads.load(), ids=lambda workload: workload.name)
def case(request, platform):
    inputs = request.param.inputs()
    return request.param, inputs, request.param.expected(inputs)


def test_the_default_matches_the_reference(case):
    workload, inputs, expected = case
    workload.check(workload.jitted(None)(*jax.device_put(inputs)), expected)


def test_the_kernel_matches_the_reference(mosaic, case):
    workload, inputs, expected = case
    require_kernel(workload.function(mosaic), workload.arguments(), mosaic)
    workload.check(workload.jitted(mosaic)(*jax.device_put(inputs)), expected, mosaic)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
def test_awkward_call_agrees_with_xla(call, mosaic):
    require_kernel(call.function(mosaic), call.inputs(), mosaic)
    expected = call.run("xla")
    # A missing barrier or wait seldom shows the first time.
    for _ in range(3):
        call.check(call.run(mosaic), expected)


def test_a_workload_that_mixes_dtypes_runs_under_this_files_settings():
    """The model mixes bfloat16 and float32, which strict promotion refuses. It needs no device."""
    workload = workloads.TYPES["transformer"](
        label="small", layers=1, hidden=64, heads=4, kv_heads=2, width=32, vocabulary=10, context=16
    )
    inputs = workload.inputs()
    expected = workload.expected(inputs)
    workload.check(workload.jitted(None)(*jax.device_put(inputs)), expected)
    assert jax.config.values["jax_numpy_dtype_promotion"] == "standard"
