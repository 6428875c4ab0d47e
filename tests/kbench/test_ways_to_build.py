"""Projects that install with uv, lock their dependencies, use another Python or have submodules."""

import json
import os
import shutil
import sys
import types
import zipfile
from pathlib import Path

import pytest

from kbench.errors import KbenchError
from kbench.project.building import Builder
from tests.kbench.scratch import ROOT, Scratch, cases, git

pytestmark = pytest.mark.slow

SUITE = """
import importlib.util, sys
import locked, vendored.part

def track_dependency():
    return 10 * locked.VERSION + bool(importlib.util.find_spec("only_in_2"))

def track_submodule():
    return vendored.part.VALUE

def track_python():
    return sys.version_info.minor
"""
SETUP = """
import setuptools
setuptools.setup(name="app", packages=["vendored"], install_requires=["locked"])
"""
UV_INSTALL = "uv pip install --offline --find-links {conf_dir}/wheels -c {build_dir}/lock.txt"


def wheel(folder, version):
    about = f"locked-{version}.dist-info"
    files = {
        "locked/__init__.py": f"VERSION = {version}",
        **({"only_in_2/deep/__init__.py": ""} if version == 2 else {}),
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: locked\nVersion: {version}\n",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{about}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{about}/RECORD"])
    with zipfile.ZipFile(folder / f"locked-{version}-py3-none-any.whl", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)


class App(Scratch):
    def __init__(self, folder, **config):
        self.path, self.shared, self._part = folder / "app", folder, folder / "part"
        self._pythons = [Path(sys.executable).parent]
        for repo in (self.path, self._part):
            repo.mkdir()
            git(repo, "init", "--quiet", "--initial-branch=trunk")
        git(self._part, "commit", "--allow-empty", "--message=Start")
        git(
            self.path,
            "-c",
            "protocol.file.allow=always",
            "submodule",
            "add",
            self._part,
            "vendored",
        )
        # As on a forge: it is relative to origin, where nothing can be fetched from here.
        git(self.path, "config", "--file=.gitmodules", "submodule.vendored.url", "../elsewhere.git")
        self.append("setup.py", SETUP)
        self.append("benchmarks/__init__.py", "")
        self.append("benchmarks/seen.py", SUITE)
        self.append(".gitignore", "/kbench\n/.asv\n")
        (self.path / "kbench").symlink_to(ROOT / "kbench")
        (self.path / "wheels").mkdir()
        for version in (1, 2):
            wheel(self.path / "wheels", version)
        self.config = {"version": 1, "project": "app", "repo": ".", "branches": ["trunk"]}
        self.config |= {"plugins": [".kbench.plugin"], "environment_type": "virtualenv"}
        self.config |= {"install_command": [f"{UV_INSTALL} {{wheel_file}}"]}
        self.configure(**{f"{x}_dir": f".asv/{x}" for x in ("env", "results", "html")}, **config)

    def configure(self, **changes):
        self.config |= changes
        (self.path / "asv.conf.json").write_text(json.dumps(self.config))

    def step(self, locked, part):
        (self._part / "part.py").write_text(f"VALUE = {part}")
        git(self._part, "add", "--all")
        git(self._part, "commit", "--allow-empty", "--message=Change")
        git(self.path / "vendored", "pull", "--quiet")
        (self.path / "lock.txt").write_text(f"locked=={locked}")
        return self.commit(f"locked {locked}, part {part}")

    def environ(self, **variables):
        path = os.pathsep.join([*map(str, self._pythons), os.environ["PATH"]])
        return super().environ(PATH=path, UV_PYTHON_DOWNLOADS="never", **variables)

    def seen(self, commits, name):
        return [cases(self.results(x)[0], f"seen.track_{name}")[()] for x in commits]


def another_python():
    """CI has 3.11 and 3.12, each in an environment of its own."""
    minor = 12 if sys.version_info.minor != 12 else 11
    pyenv = Path.home().glob(f".pyenv/versions/3.{minor}.*/bin/python3.{minor}")
    found = [*ROOT.glob(f".venv*/bin/python3.{minor}"), *pyenv, shutil.which(f"python3.{minor}")]
    return (
        (minor, Path(found[0]).resolve().parent)
        if found[0]
        else pytest.skip(f"no Python 3.{minor}")
    )


@pytest.mark.parametrize(("kind", "workers"), [("virtualenv", ""), ("uv", "1")])
def test_each_commit_runs_with_its_own_lock_file_and_submodule(tmp_path, kind, workers):
    minor, folder = another_python()
    app = App(tmp_path, pythons=[f"3.{minor}"], environment_type=kind)
    app._pythons.append(folder)
    commits = [app.step(2, 5), app.step(1, 6), app.step(2, 7), app.step(1, 7)]
    (decoy := tmp_path / "activated").mkdir()
    activated = {"VIRTUAL_ENV": decoy} if kind == "virtualenv" else {}
    app.run("kbench", "run", "ALL", KBENCH_WORKERS=workers, **activated)
    assert app.seen(commits, "dependency") == [21, 10, 21, 10]
    assert app.seen(commits, "submodule") == [5, 6, 7, 7]
    assert app.seen(commits, "python") == [minor] * 4


def test_what_is_in_the_way_is_named(tmp_path):
    app = App(tmp_path, branches=["v1.0"])
    other, _ = app.step(2, 5), app.step(1, 5)
    for command in (("kbench", "run"), ("asv", "run", "ALL")):
        output = app.run(*command, expect=2 if command[0] == "kbench" else 1)
        assert "follows the branch 'v1.0', and the repository has none" in output
        assert "Traceback" not in output

    links = {"PIP_FIND_LINKS": app.path / "wheels"}
    app.configure(branches=["HEAD"], matrix={"req": {"locked": ["1"]}})
    output = app.run("kbench", "run", "ALL", expect=1, **links)
    cause = "its install command has replaced the matrix's locked==1 with 2"
    assert f"commit {other[:8]}: does not build: {cause}" in output
    assert app.seen([git(app.path, "rev-parse", "HEAD")], "dependency") == [10]

    app.configure(install_command=["poetry9 install"])
    assert "runs poetry9, which is neither in" in app.run("kbench", "run", expect=2, **links)


def test_too_old_a_python_is_named():
    env = types.SimpleNamespace(python="3.10", can_install_project=lambda: True)
    with pytest.raises(KbenchError, match=r"3\.11 or newer, and asv\.conf\.json asks for 3\.10"):
        Builder(None, env)
