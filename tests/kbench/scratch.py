"""Scratch git repositories that hold this project, for tests that drive real asv.

They have no C++, so a commit builds in seconds, and all of them share one asv environment.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import msgspec
from asv.results import iter_results

from kbench.model.arms import Arm
from kbench.model.results import Record
from kbench.system.digests import digest
from kbench.system.labels import LabelRules
from kbench.system.prefixes import Prefix

ROOT = Path(__file__).parents[2]
PACKAGES = ("kernellib", "benchmarks", "kbench")
FILES = ("asv.conf.json", "setup.cfg", "setup.py", "pyproject.toml", "README.md", "LICENSE")
IDENTITY = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
SETTINGS = ("KBENCH_", "KERNELLIB_", "XLA_", "JAX_", "ASV_", "GIT_", "PYTHONPATH")


def git(repo, *args):
    command = ["git", *IDENTITY, "-c", "commit.gpgsign=false", "-C", repo, *args]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def shared_folder(tmp_path_factory):
    """One folder for a whole pytest run, whichever xdist worker asks."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shared asv"
    folder.mkdir(exist_ok=True)
    objects = ROOT / ".asv/env/objects"
    if objects.exists():  # Saves compiling all of the C++.
        with contextlib.suppress(FileExistsError):
            shutil.copytree(objects, folder / "env/objects")
    return folder


def installed_arm(name, folder):
    """A copy of the compiled kernellib, as a commit's build on this interpreter's dependencies."""
    packages = Path(sysconfig.get_path("platlib")).relative_to(sys.prefix)
    prefix = Prefix(folder / digest([name]), Path(sys.prefix), packages, "kernellib")
    variables = os.environ | {"KBENCH_DEVICE": "cpu", "PYTHONPATH": ""}
    variables.pop("PYTEST_CURRENT_TEST")
    arm = Arm(name, sys.executable, variables, name, folder / name, prefix=prefix)
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "kernellib", library_of(arm), ignore=caches)
    return arm


def library_of(arm):
    return arm.build / arm.prefix.packages / "kernellib"


class Scratch:
    """A copy of the working tree at `path`, on a branch named trunk, with nothing committed yet."""

    def __init__(self, path, shared):
        self.path, self.shared = Path(path), Path(shared)
        built = shutil.ignore_patterns("__pycache__", "*.so", "*.cc")
        for package in PACKAGES:
            shutil.copytree(ROOT / package, self.path / package, ignore=built)
        (self.path / "tests").mkdir()
        shutil.copy(ROOT / "tests/requirements.txt", self.path / "tests")
        for name in (*FILES, ".gitignore"):
            shutil.copy(ROOT / name, self.path)
        config = json.loads((ROOT / "asv.conf.json").read_text())
        config["env_dir"] = str(self.shared / "env")
        (self.path / "asv.conf.json").write_text(json.dumps(config))
        git(self.path, "init", "--quiet", "--initial-branch=trunk")

    def append(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        with open(self.path / name, "a") as file:
            file.write(text)

    def commit(self, subject, plant=None):
        """Commits all. `plant` is code to end kernellib/__init__.py with, in this commit alone."""
        if plant is not None:
            original = (ROOT / "kernellib/__init__.py").read_text()
            (self.path / "kernellib/__init__.py").write_text(f"{original}\n{plant}\n")
        git(self.path, "add", "--all")
        git(self.path, "commit", "--quiet", "--allow-empty", "--message", subject)
        return git(self.path, "rev-parse", "HEAD")

    def environ(self, **variables):
        """A user who has never run asv, on the CPU, with the real user's pip settings."""
        home = Path.home()
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not (name.startswith(SETTINGS) or LabelRules().may_move_a_number(name))
        }
        inherited.setdefault("XDG_CONFIG_HOME", str(home / ".config"))
        inherited.setdefault("XDG_CACHE_HOME", str(home / ".cache"))
        if (home / ".pip/pip.conf").exists():
            inherited.setdefault("PIP_CONFIG_FILE", str(home / ".pip/pip.conf"))
        ours = {"HOME": self.shared, "KBENCH_LOCK": self.shared / "lock", "KBENCH_DEVICE": "cpu"}
        ours["KBENCH_SHARE"] = "off"  # The tests may run in a container.
        return inherited | {name: str(value) for name, value in (ours | variables).items()}

    def start(self, module, *args, **variables):
        return subprocess.Popen(
            [sys.executable, "-m", module, *args],
            cwd=self.path,
            env=self.environ(**variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, module, *args, expect=0, **variables):
        """Runs `asv` or `kbench`, checks its exit status, and returns all that it printed."""
        process = self.start(module, *args, **variables)
        output, _ = process.communicate()
        assert process.returncode == expect, output[-20000:]
        return output

    def run_here(self, *args, library=None, **variables):
        """`asv run` in this interpreter, with no build, on the scratch's or another kernellib."""
        here = ("run", "--environment=existing", "--set-commit-hash=HEAD", "--show-stderr")
        return self.run("asv", *here, *args, ASV_PYTHONPATH=library or self.path, **variables)

    def results(self, commit):
        """asv's result sets for a commit, one for each environment."""
        found = iter_results(str(self.path / ".asv/results"))
        return [results for results in found if results.commit_hash == commit]


def cases(results, name):
    """{(parameter, ...): value} of a benchmark: None if it failed, and NaN if it was skipped.

    Parameters lose their quotes, and workloads their digests.
    """
    params = results.get_result_params(name)
    keys = [()]
    for axis in params:
        keys = [(*key, value.strip("'").partition("@")[0]) for key in keys for value in axis]
    return dict(zip(keys, results.get_result_value(name, params), strict=True))


def record_in(stats):
    """The record among one case's statistics, as asv has read them."""
    return msgspec.convert((stats or {}).get("record"), Record | None)
