"""test_accelerator.py must not pass unless a Mosaic kernel ran. A CPU stands in for the device."""

import pytest

from tests.kernellib.processes import python

PROGRAM = """
import contextlib, sys, jax, pytest, kernellib as kl
jax.default_backend = lambda: {backend!r}
with kl.interpret() if {interpreted} else contextlib.nullcontext():
    options = ["-m", {markers!r}, "-k", "argmax-odd-columns", "-p", "no:cacheprovider"]
    sys.exit(pytest.main(["tests/kernellib/test_accelerator.py", *options]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "interpreted", "markers", "complaint"),
    [
        ("cpu", False, "accelerator", "needs a GPU or a TPU"),
        ("cpu", False, "accelerator and not slow", "needs a GPU or a TPU"),
        ("gpu", False, "accelerator", "no Mosaic kernel can run on this device"),
        ("tpu", True, "accelerator", "it holds no kernel"),
    ],
)
def test_a_run_without_a_kernel_fails(backend, interpreted, markers, complaint):
    program = PROGRAM.format(backend=backend, interpreted=interpreted, markers=markers)
    run = python(program, KBENCH_DEVICE="cpu")
    assert run.returncode == pytest.ExitCode.TESTS_FAILED, run.stdout + run.stderr
    assert any(line.startswith("E") and complaint in line for line in run.stdout.splitlines())
