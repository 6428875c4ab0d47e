"""Runs Python, and builds the library, in a child process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

# An editable install's import hook would find the checkout's extension.
WITHOUT_EDITABLE = (
    "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'ditable' not in repr(f)]"
)


def python(program, cwd=ROOT, **variables):
    env = os.environ | {"JAX_PLATFORMS": "cpu"} | variables
    command = [sys.executable, "-W", "always::RuntimeWarning", "-c", program]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


def copy_of_the_source(folder):
    shutil.copytree(ROOT / "kernellib", folder / "kernellib", ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "setup.cfg", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)


def build(folder, target, **variables):
    command = [sys.executable, "setup.py", "-q", "build", "--build-lib", target]
    subprocess.run(command, cwd=folder, env=os.environ | variables, check=True)
    return folder / target
