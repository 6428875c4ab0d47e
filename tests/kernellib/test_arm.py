"""The native kernels, cross-compiled for 64-bit Arm and run under qemu.

`.ci/run arm_tools` installs the compiler, the emulator, and a Python with JAX for Arm.
"""

import os
import platform
import shutil
import subprocess

import pytest

from tests.kernellib.processes import ROOT, build, copy_of_the_source

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("arm"),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the other tests run on this CPU"),
]

TOOLS = ROOT / "build/arm"


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    assert TOOLS.exists(), "run `.ci/run arm_tools`"
    copy_of_the_source(folder := tmp_path_factory.mktemp("arm"))
    built = build(folder, "lib", CXX="aarch64-linux-gnu-g++")
    shutil.copytree(ROOT / "tests", built / "tests")
    shutil.copy(ROOT / "pyproject.toml", built)

    def python(cpu, *args):
        qemu = "qemu-aarch64", "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu"
        variables = {"PYTHONPATH": str(TOOLS / "packages"), "JAX_PLATFORMS": "cpu", "CI": "1"}
        done = subprocess.run(
            [*qemu, TOOLS / "python/bin/python", *args],
            cwd=built,
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-20000:] + done.stderr[-5000:]
        return done.stdout

    return python


def test_a_core_without_the_dot_product_takes_the_portable_path(emulated):
    program = "from kernellib.backends.native import ffi; print(*ffi.instruction_sets())"
    assert emulated("cortex-a72", "-c", program) == "portable\n"


def test_the_property_tests_pass(emulated):
    """On the core of Graviton 2."""
    printed = emulated("neoverse-n1", "-m", "pytest", "-q", "tests/kernellib/ops", "-k", "neon_dot")
    assert "skipped" not in printed
