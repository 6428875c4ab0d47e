"""What `kbench init --github` writes, and what it refuses."""

import json
import os
import shlex
import subprocess
import types
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from kbench import cli
from tests.kbench.ci.actions import HISTORY, NIGHTLY, PULL_REQUEST
from tests.kbench.scratch import git

FOLDER, INSTALL = Path(".github/workflows"), "--install=make install"
CONFIG = {"version": 1, "repo": ".", "plugins": [".kbench.plugin"]}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    git(tmp_path, "init", "--quiet", "--initial-branch=c++")
    monkeypatch.chdir(tmp_path)
    Path("setup.py").touch()
    Path("part.py").touch()


def installed_from(monkeypatch, record):
    found = types.SimpleNamespace(
        read_text=lambda _: record and json.dumps(record), version="0.10.2"
    )
    monkeypatch.setattr(metadata, "distribution", lambda _: found)


def written(*flags):
    assert cli.main(["init", "--github", *flags]) == 0
    return [yaml.safe_load((FOLDER / name).read_text()) for name in (HISTORY, PULL_REQUEST)]


def step(job, name):
    return next(x for x in job["steps"] if name in x.get("name", x.get("uses", "")))


def test_a_new_project_installs_the_commit_that_pip_did(monkeypatch):
    url, about = "https://me:secret@forge.invalid/k.git", {"vcs": "git", "commit_id": "abc123"}
    installed_from(monkeypatch, {"url": url, "vcs_info": about})
    history, pull_request = written()
    wanted = Requirement(shlex.split(step(pull_request["jobs"]["compare"], "Install")["run"])[-1])
    assert (wanted.extras, wanted.url) == ({"bench"}, "git+https://forge.invalid/k.git@abc123")
    assert history[True]["push"]["branches"] == [r"c\+\+"]
    assert step(history["jobs"]["measure"], "checkout")["with"]["ref"] == "c++"
    assert Path("benchmarks/example.py").exists()


def test_the_schedule_has_a_file_to_itself():
    history, _ = written(INSTALL)
    assert list(yaml.safe_load((FOLDER / NIGHTLY).read_text())[True]) == ["schedule"]
    assert "schedule" not in history[True]


@pytest.mark.parametrize(("host", "is_given"), [("forge.invalid", True), ("other.invalid", False)])
def test_a_private_sources_token_goes_to_its_host_alone(host, is_given):
    history, _ = written("--source=git+https://forge.invalid/kernellib@1234567")
    variables = step(history["jobs"]["measure"], "Install")["env"]
    assert variables["TOKEN"] == "${{ secrets.KBENCH_SOURCE_TOKEN }}"
    alone = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_TERMINAL_PROMPT": "0", "GIT_ASKPASS": "false"}
    asked = subprocess.run(
        ["git", "credential", "fill"],
        input=f"url=https://{host}/kernellib",
        env=os.environ | alone | variables | {"TOKEN": "s3cret"},
        capture_output=True,
        text=True,
    )
    assert ("password=s3cret" in asked.stdout) == is_given


@pytest.mark.parametrize("kind", ["uv", "virtualenv"])
def test_uv_is_installed_for_a_suite_that_uses_it(kind):
    Path("asv.conf.json").write_text(json.dumps(CONFIG | {"environment_type": kind}))
    for workflow, job in zip(written(INSTALL), ("measure", "compare"), strict=True):
        names = [x.get("name") for x in workflow["jobs"][job]["steps"]]
        assert ("Install uv" in names) == (kind == "uv")


def test_an_existing_suite_gets_only_the_workflows_that_it_lacks(capsys):
    config = "// Ours.\n" + json.dumps(CONFIG | {"pythons": ["3.11"]})
    Path("asv.conf.json").write_text(config)
    git(".", "symbolic-ref", "refs/remotes/origin/HEAD", "refs/remotes/origin/release/2")
    FOLDER.mkdir(parents=True)
    (FOLDER / PULL_REQUEST).write_text("mine")
    history, pull_request = written(INSTALL)
    assert (pull_request, Path("asv.conf.json").read_text()) == ("mine", config)
    assert f"{PULL_REQUEST}, which differs" in capsys.readouterr().out
    assert not Path("benchmarks").exists()
    assert history[True]["push"]["branches"] == ["release/2"]
    pythons = step(history["jobs"]["measure"], "setup-python")["with"]["python-version"]
    assert pythons.split() == ["3.11", "3.12"]


def test_a_pattern_reaches_the_comparison_as_it_was_typed():
    pattern = r"-a\('x'\): $(id) #\"b"
    _, pull_request = written(INSTALL, f"--bench={pattern}", "--budget=7200", "--paths", "*.py")
    job = pull_request["jobs"]["compare"]
    assert shlex.split(step(job, "Compare")["run"])[4:] == [f"--bench={pattern}", "--budget=7200"]
    assert job["timeout-minutes"] > 120
    assert pull_request[True]["pull_request"]["paths"] == ["*.py", str(FOLDER / PULL_REQUEST)]


def test_no_job_that_measures_can_write_and_no_script_holds_an_expression():
    history, pull_request = written(INSTALL)
    measure, compare = history["jobs"]["measure"], pull_request["jobs"]["compare"]
    assert measure["permissions"] == compare.get("permissions", pull_request["permissions"])
    assert measure["permissions"] == {"contents": "read"}
    for job in (measure, compare):
        assert step(job, "checkout")["with"]["persist-credentials"] is False
    assert "ref" not in step(history["jobs"]["comment"], "checkout")["with"]
    steps = [x for job in (*history["jobs"].values(), compare) for x in job["steps"]]
    assert [x for x in steps if "${{" in x.get("run", "")] == []
    limits = [x.get("timeout-minutes", 0) for x in measure["steps"]]
    assert sum(limits) + 10 <= measure["timeout-minutes"]  # Time to hand the results on.


@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        (["--github"], None, "not on PyPI"),
        (["--github", "--source=kernellib"], None, "must start with git+https://"),
        (["--github", "--source=git+https://me:secret@forge.invalid/k"], None, "credentials"),
        (["--github", INSTALL, "--branch=${{github.token}}"], None, "cannot hold"),
        (["--github", INSTALL, "-b", "a\nb"], None, "cannot hold"),
        (["--github", INSTALL, "--branch=a b"], None, "not a valid branch name"),
        (["--budget=5"], None, "--budget needs --github"),
        (["--github", INSTALL], CONFIG | {"plugins": []}, 'add "plugins"'),
        (["--github", INSTALL], CONFIG | {"repo": "https://forge.invalid/a.git"}, 'set "repo"'),
        (["--github", INSTALL], {}, "No version"),
    ],
)
def test_it_says_what_is_in_its_way_and_writes_nothing(flags, config, cause, capsys, monkeypatch):
    installed_from(monkeypatch, {"url": "file:///kernellib", "dir_info": {}})
    if config is not None:
        Path("asv.conf.json").write_text(json.dumps(config))
    before = set(Path().iterdir())
    assert cli.main(["init", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert "secret" not in line
    assert set(Path().iterdir()) == before
