import doctest
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernellib as kl
from kernellib.registry import OPS
from tests.kernellib.cases import CASES
from tests.kernellib.processes import WITHOUT_EDITABLE, build, copy_of_the_source, python

TWO_OPS = """
import jax.numpy as jnp, kernellib as kl
print(kl.argmax(jnp.array([1.0, 5.0])), kl.rope(jnp.ones((1, 2)))[0, 0])
print(kl.explain(kl.argmax, jnp.ones(2))[0])
"""


@pytest.mark.parametrize("name", CASES)
def test_the_cpu_takes_native_by_default(name):
    case = CASES[name]
    function = jax.jit(case.function(None))
    assert {choice.implementation for choice in kl.explain(function, *case.args)} == {"native"}
    assert "@kernellib_" in function.lower(*case.args).as_text()
    assert "@kernellib_" not in jax.jit(case.function("xla")).lower(*case.args).as_text()


def test_the_choice_follows_the_platform_compiled_for():
    x = np.ones((8, 128), np.float32)
    named = jax.jit(lambda x: kl.rope(x, implementation="mosaic_tpu"))
    assert "tpu_custom_call" in named.trace(x).lower(lowering_platforms=("tpu",)).as_text()
    with pytest.raises(kl.UnsupportedError, match="runs on tpu, and the call is compiled for rocm"):
        kl.explain(named, x, platform="rocm")


@pytest.mark.parametrize("platform", ["tpu", "cuda", "rocm"])
@pytest.mark.parametrize("name", CASES)
def test_an_accelerator_takes_xla_by_default(name, platform):
    function, args = CASES[name].function(None), CASES[name].args
    for choice in kl.explain(function, *args, platform=platform):
        assert (choice.implementation, "no tuning table" in choice.reason) == ("xla", True)
    text = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    assert "custom_call" not in text


def test_none_falls_back_with_a_reason_and_a_name_does_not():
    x = jnp.array([1, 3, 2], jnp.float8_e4m3fnuz)
    (choice,) = kl.explain(kl.argmax, x)
    assert (choice.implementation, kl.argmax(x)) == ("xla", 1)
    assert "not float8_e4m3fnuz" in choice.reason
    with pytest.raises(kl.UnsupportedError, match=r"native cannot serve argmax.*float8_e4m3fnuz"):
        kl.argmax(x, implementation="native")


def test_interpreting_ends_with_its_block():
    jitted = jax.jit(lambda x: kl.argmax(x, implementation="mosaic_tpu"))
    with kl.interpret():
        assert jitted(jnp.arange(3.0)) == 2
    with pytest.raises(kl.UnsupportedError, match=r"outside kernellib\.interpret"):
        jitted(jnp.arange(3.0))


def test_the_environment_forces_xla():
    result = python(TWO_OPS, KERNELLIB_IMPLEMENTATION="xla")
    assert "implementation='xla', reason='forced by KERNELLIB_IMPLEMENTATION'" in result.stdout


@pytest.mark.parametrize("variable", ["KERNELLIB_IMPLEMENTATION", "KERNELLIB_ISA"])
def test_a_misspelt_setting_is_an_error(variable):
    assert f"ValueError: {variable} must be" in python(TWO_OPS, **{variable: "fast"}).stderr


def test_import_starts_no_back_end_and_loads_nothing_heavy():
    program = (
        "import sys, kernellib, jax._src.xla_bridge as b\n"
        "print(b.backends_are_initialized(), [name for name in sys.modules if name in"
        " ('asv', 'jax.experimental.pallas', 'jax.experimental.sparse')])"
    )
    assert python(program).stdout == "False []\n"


def assert_runs_on_xla_and_says_so_once(result, cause):
    assert result.stdout.startswith("1 1.0\nChoice(op='argmax', implementation='xla'"), (
        result.stderr
    )
    assert result.stderr.count("RuntimeWarning: kernellib runs on XLA") == 1
    assert cause in result.stdout


def test_an_extension_for_a_newer_jaxlib_is_left_alone():
    pretend = "import jax, jaxlib; jaxlib.__version__ = '0.9.0'"
    assert_runs_on_xla_and_says_so_once(python(pretend + TWO_OPS), "and this is 0.9.0")


def test_builds_and_runs_without_a_compiler(tmp_path):
    copy_of_the_source(tmp_path)
    built = build(tmp_path, "lib", CXX="no-such-compiler")
    assert_runs_on_xla_and_says_so_once(python(WITHOUT_EDITABLE + TWO_OPS, built), "not built")


@pytest.mark.slow
@pytest.mark.both_jax
def test_a_handler_that_xla_refuses_does_not_stop_jax(tmp_path):
    """The version check cannot foresee a jaxlib that drops our FFI version."""
    copy_of_the_source(tmp_path)
    for source in tmp_path.glob("kernellib/**/native*.cc"):
        if source.parent.name not in ("argreduce", "rope"):
            source.unlink()
    header = tmp_path / "kernellib/backends/native/handler.h"
    other = (
        '#include "xla/ffi/api/c_api.h"\n#undef XLA_FFI_API_MAJOR\n#define XLA_FFI_API_MAJOR 9\n'
    )
    header.write_text(other + header.read_text())
    result = python(WITHOUT_EDITABLE + TWO_OPS, build(tmp_path, "lib"))
    assert_runs_on_xla_and_says_so_once(result, "version")


FUNCTIONS = [kl.explain, *(x for op in OPS.values() for x in op.functions.values())]


@pytest.mark.parametrize("module", sorted({function.__module__ for function in FUNCTIONS}))
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted
    assert not failed
