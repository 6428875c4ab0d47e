"""Installs this project as a user would, outside any checkout."""

import subprocess
import sys
import sysconfig
import venv


def install(folder, source):
    """A virtualenv with kernellib from `source`, which borrows this one's other packages."""
    venv.create(folder)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    subprocess.run([folder / "bin/python", "-m", "pip", "install", *options, source], check=True)
    return folder / "bin/kbench"


def wheel_of(scratch, folder):
    options = ["--no-deps", "--no-build-isolation", "--wheel-dir", folder]
    subprocess.run([sys.executable, "-m", "pip", "wheel", *options, scratch.path], check=True)
    return next(folder.glob("*.whl"))
