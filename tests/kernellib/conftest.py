import contextlib
import os

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache as cc

import kernellib as kl
from kernellib.backends import gpu
from kernellib.backends.native import ffi

MOSAIC = ("mosaic_tpu", "mosaic_gpu")


@pytest.fixture(autouse=True)
def compilation_cache(pytestconfig):
    """Keeps programs from run to run. The tracker's tests time compiling, and so go without."""
    if not hasattr(pytestconfig, "cache") or "CI" in os.environ:  # It would be filled in vain.
        yield
        return
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    cc.set_cache_dir(str(pytestconfig.cache.mkdir("jax")))
    cc.reset_cache()
    yield
    cc.set_cache_dir(None)
    cc.reset_cache()


@pytest.fixture(autouse=True)
def jax_settings(request):
    # Set globally, so that they also hold on the threads that tests and XLA start.
    settings = {"jax_numpy_dtype_promotion": "strict", "jax_numpy_rank_promotion": "raise"}
    if not request.node.get_closest_marker("slow") and jax.default_backend() == "cpu":
        # Optimising the machine code of tiny programs would take most of the tests' time.
        settings["jax_disable_most_optimizations"] = True
    before = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.fixture(params=["xla", "native", *MOSAIC])
def implementation(request):
    """Every implementation, with the Mosaic ones in their race-detecting interpreters."""
    if request.param == "mosaic_gpu" and jax.__version_info__ < gpu.OLDEST_JAX:
        pytest.skip("Mosaic GPU needs a newer JAX")
    with kl.interpret() if request.param in MOSAIC else contextlib.nullcontext():
        yield request.param


@pytest.fixture(params=["xla", "native"])
def cpu_implementation(request):
    return request.param


@pytest.fixture(params=["xla", *(f"native-{isa}" for isa in ffi.INSTRUCTION_SETS)])
def cpu_path(request):
    """XLA, and the native kernels on each instruction set that this CPU has."""
    name, _, isa = request.param.partition("-")
    if isa and isa not in ffi.instruction_sets():
        pytest.skip(f"this CPU lacks {isa}")
    with ffi.instruction_set(isa) if isa else contextlib.nullcontext():
        yield name
