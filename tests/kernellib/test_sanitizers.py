import os
import shutil
import subprocess
import sys

import pytest

from tests.kernellib.processes import (
    ROOT,
    WITHOUT_EDITABLE,
    build,
    copy_of_the_source,
)

FLAGS = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all -DKL_EMULATE_AVX512"
PROGRAM = f"""{WITHOUT_EDITABLE}
import pytest
from kernellib.backends.native import ffi
assert hasattr(ffi._runtime(), "__asan_init"), "the sanitized library was not the one loaded"
sys.exit(pytest.main(sys.argv[1:]))
"""


def runtime(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.slow
@pytest.mark.xdist_group("longest")  # A group starts early. Alone, it would end the run late.
def test_native_tests_pass_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    """This build also runs the AVX-512 path's 64-byte logic, made of AVX2 instructions."""
    copy_of_the_source(tmp_path)
    built = build(tmp_path, "lib", CXX="g++", CXXFLAGS=FLAGS)
    shutil.copytree(ROOT / "tests", built / "tests")
    shutil.copy(ROOT / "pyproject.toml", built)
    env = os.environ | {
        # AddressSanitizer must find libstdc++ loaded, or jaxlib's exceptions abort.
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
        "JAX_PLATFORMS": "cpu",
    }
    selection = ["tests/kernellib/ops", "-k", "native"]
    command = [sys.executable, "-c", PROGRAM, "-q", "-x", "--capture=sys", *selection]
    subprocess.run(command, cwd=built, env=env, check=True)
