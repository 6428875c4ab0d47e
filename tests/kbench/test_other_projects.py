"""Projects that have never heard of kernellib, through an installed kbench and real asv."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from kbench import cli
from kbench.project import requirements
from tests.kbench.installing import install, wheel_of
from tests.kbench.scratch import ROOT, Scratch, git, shared_folder

PYPROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "My-Norms"
version = "1"
dependencies = ["jax", "six=={six}"]

[tool.hatch.build.targets.wheel]
packages = ["src/norms"]
"""
LIBRARY = """
import jax, jax.numpy as jnp, six

def rms_norm(x, implementation=None):
    {extra}
    if implementation == "einsum":
        return x * jax.lax.rsqrt(jnp.einsum("ij,ij->i", x, x)[:, None] / x.shape[1])
    return x * jax.lax.rsqrt(jnp.mean(x * x, 1, keepdims=True))
"""
SORTS = "x = x + 0 * jnp.sort(x)"


class Project(Scratch):
    """It runs the commands of a virtualenv into which kernellib was installed."""

    def __init__(self, path, shared, tools):
        self.path, self.shared, self.tools = path, shared, tools
        path.mkdir()
        git(path, "init", "--quiet", "--initial-branch=trunk")

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def version(self, subject, extra="", six="1.16.0"):
        self.write("pyproject.toml", PYPROJECT.format(six=six))
        self.write("src/norms/__init__.py", LIBRARY.format(extra=extra))
        self.write(".gitignore", "__pycache__\n")
        return self.commit(subject)

    def run(self, module, *args, expect=0):
        done = subprocess.run(
            [self.tools / "python", "-m", module, *args],
            cwd=self.path,
            env=self.environ(PATH=f"{self.tools}{os.pathsep}{os.environ['PATH']}"),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == expect, done.stdout[-20000:]
        return done.stdout


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    wheel = wheel_of(Scratch(folder / "source", folder), folder / "wheels")
    return install(folder / "venv", wheel).parent


@pytest.fixture
def project(tmp_path, tmp_path_factory, tools):
    return Project(tmp_path / "a project", shared_folder(tmp_path_factory), tools)


@pytest.mark.slow
def test_from_init_to_a_blamed_commit_and_a_report(project):
    first = project.version("Start")
    newer = project.version("Take a newer six", six="1.17.0")
    slow = project.version("Sort for no reason", SORTS)
    assert "Wrote asv.conf.json" in project.run("kbench", "init")
    page = (ROOT / "docs/other-projects.md").read_text()
    for name, text in re.findall(r"```\w+\n# New file (\S+)\n(.*?)```", page, re.DOTALL):
        project.write(name, text)

    summary = project.run("kbench", "run", "ALL", "-b", r"time_\w*completion")
    assert re.search(rf"{slow[:8]} Sort for no reason: 2 worse, 0 better", summary)
    assert "example.Example.time_to_completion(64)" in summary
    (environment,) = project.path.glob(".asv/env/*/builds")
    config = json.loads((project.path / "asv.conf.json").read_text())
    assert list(environment.parent.glob(f"lib/*/*/jax-{config['matrix']['req']['jax'][0]}.*"))
    ran = {x.parts[-5][:8]: x.name for x in environment.parent.glob("commits/*/lib/*/*/six-*")}
    assert [ran[x[:8]] for x in (first, newer, slow)] == [
        f"six-1.{x}.0.dist-info" for x in (16, 17, 16)
    ]
    assert re.search(r"\| \+ .*RmsNorm", project.run("asv", "compare", "HEAD~1", "HEAD"))

    case = r"RmsNorm.time_to_completion.*default"
    project.run("kbench", "blame", first, "HEAD", "-b", case, "--json=../blame.json", expect=1)
    (culprit,) = json.loads((project.path.parent / "blame.json").read_text())["culprits"]
    assert culprit["at"] == slow
    causes = " ".join(cause["text"] for cause in culprit["causes"])
    assert re.search(r"sort f32\[512,1024\] at norms/__init__.py:5.*six 1.17.0 -> 1.16.0", causes)
    assert "slower" in project.run("kbench", "compare", first, "-b", case, expect=1)
    assert "1 slowdown: " in project.run("kbench", "regressions", expect=1)

    project.run("kbench", "report")
    report = (project.path / ".asv/html/report.html").read_text().partition("<script")[0]
    assert 'class="notes"' not in report
    assert re.search(r"float32\[512, 1024\].*?>two_pass<.*?\d+% of [\d.]+ GB/s", report, re.S)
    assert 'class="roofline' in report
    assert set(git(project.path, "status", "--short").split()[1::2]) == {
        "asv.conf.json",
        "benchmarks/",
    }


@pytest.mark.slow
def test_an_asv_suite_adds_the_plugin_and_its_history_carries_on(project):
    project.write("setup.py", "import setuptools\nsetuptools.setup(name='old', py_modules=['old'])")
    project.write("suite/__init__.py", "")
    project.write("suite/sizes.py", "import old\ndef track_size():\n    return old.SIZE\n")
    project.write(".gitignore", "/env\n/results\n/html\n__pycache__\n")
    config = {"version": 1, "project": "The Old One", "repo": ".", "branches": ["trunk"]}
    config |= {"environment_type": "virtualenv", "benchmark_dir": "suite"}
    project.write("asv.conf.json", json.dumps(config | {"uninstall_command": []}))
    project.write("old.py", "SIZE = 10")
    project.commit("Small")
    project.run("asv", "machine", "--yes")
    project.run("asv", "run", "HEAD")

    project.write(
        "asv.conf.json",
        json.dumps(config | {"plugins": ["kbench.plugin"], "uninstall_command": []}),
    )
    project.write("old.py", "SIZE = 20")
    larger = project.commit("Large")
    assert "1 distinct builds" in project.run("asv", "run", "HEAD^!")
    assert re.search(r"\| \+ +\| +10 \| +20 ", project.run("asv", "compare", "HEAD~1", "HEAD"))
    project.run("asv", "publish")
    report = (project.path / "html/report.html").read_text()
    assert ('class="notes"' in report, report.count('class="environment"')) == (False, 1)
    assert f"Commit: {larger[:8]} Large" in project.run("kbench", "regressions", expect=1)


@pytest.mark.slow
def test_the_installed_harness_hides_no_folder(tools, tmp_path):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/mine.py").touch()
    program = "import benchmarks.mine, benchmarks.harness as harness; print(harness.__file__)"
    found = subprocess.check_output([tools / "python", "-c", program], cwd=tmp_path, text=True)
    assert Path(found).is_relative_to(tools.parent)
    assert list(tools.parent.glob("lib/*/site-packages/asv/plugins/kbench_loader.py"))


@pytest.fixture
def here(tmp_path, monkeypatch):
    git(tmp_path, "init", "--quiet")
    (folder := tmp_path / "python-part").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize(
    ("file", "text", "package"),
    [
        ("pyproject.toml", '\ufeff[project]\r\nname = "my-lib"', "src/my_lib/__init__.py"),
        ("pyproject.toml", '[tool.poetry]\nname = "my-lib"', "other/__init__.py"),
        ("setup.py", "setup(name='my-lib')", "my_lib.py"),
    ],
)
def test_init_finds_the_project_and_keeps_the_users_files(here, file, text, package):
    for name, content in {file: text, package: "", "tests/__init__.py": ""}.items():
        (here / name).parent.mkdir(parents=True, exist_ok=True)
        (here / name).write_text(content)
    (here / "benchmarks").mkdir()
    (here / "benchmarks/limits.py").write_text("mine")
    assert cli.main(["init", "--jax", "0.11.2"]) == 0
    config = json.loads((here / "asv.conf.json").read_text())
    assert [config[key] for key in ("project", "repo", "repo_subdir")] == [
        "my-lib",
        "..",
        here.name,
    ]
    assert config["matrix"] == {"req": {"jax": ["0.11.2"]}}
    name = "other" if "other" in package else "my_lib"
    assert f'{name} = lazy_import("{name}")' in (here / "benchmarks/example.py").read_text()
    assert (here / "benchmarks/limits.py").read_text() == "mine"


@pytest.mark.parametrize("text", ["", '[project]\nname = ""'])
def test_a_project_without_a_name_takes_its_folders(here, text):
    (here / "pyproject.toml").write_text(text)
    assert cli.main(["init", "--package", "part"]) == 0
    assert json.loads((here / "asv.conf.json").read_text())["project"] == here.name


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "no pyproject.toml or setup.py"),
        ({"asv.conf.json": ""}, 'add "plugins"'),
        ({"pyproject.toml": "[project"}, "cannot read pyproject.toml"),
        ({"setup.py": "", "a.py": "", "b.py": ""}, "--package: it could be a or b"),
    ],
)
def test_init_says_what_is_in_its_way_and_writes_nothing(here, files, cause, capsys):
    for name, text in files.items():
        (here / name).write_text(text)
    assert cli.main(["init"]) == 2
    assert cause in capsys.readouterr().err
    assert {path.name for path in here.iterdir()} == set(files)


def test_build_requirements_are_kept_but_never_move_jax():
    base = dict.fromkeys(["pip+build", "pip+asv_runner", "pip+cython>=3", "pip+jaxlib==0.1"], "")
    wanted = requirements.of_environment({"jax": "0.10.2", "einops": ">=0.7"}, base, "tpu")
    assert wanted[-4:] == ["build", "cython>=3", "jax[tpu]==0.10.2", "einops>=0.7"]
    assert requirements.pins({"jax": "0.10.2", "einops": ">=0.7", "six": ""}) == "jax==0.10.2\n"
