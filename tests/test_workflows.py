"""This repository's workflows, and what the Makefile does on an accelerator's machine."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from kbench import cli
from tests.kbench.scratch import git

ROOT = Path(__file__).parents[1]


def test_the_workflows_are_what_init_writes(tmp_path, monkeypatch):
    ours = {path.name: path.read_text() for path in (ROOT / ".github/workflows").iterdir()}
    (command,) = set(re.findall(r"^# Written by: kbench (.*)", "".join(ours.values()), re.M))
    git(tmp_path, "init", "--quiet")
    shutil.copy(ROOT / "asv.conf.json", tmp_path)
    monkeypatch.chdir(tmp_path)
    assert cli.main(shlex.split(command)) == 0
    written = {path.name: path.read_text() for path in Path(".github/workflows").iterdir()}
    assert written == ours, f"delete them, and run: kbench {command}"


@pytest.mark.parametrize(("device", "extra"), [("cpu", ""), ("gpu", "cuda12"), ("tpu", "tpu")])
def test_make_installs_the_devices_plugin(device, extra, tmp_path):
    variables = os.environ | {"KBENCH_DEVICE": device, "KBENCH_JAX_EXTRA": extra, "MAKEFLAGS": ""}
    command = ["make", "--dry-run", "install", f"VENV={tmp_path}"]
    printed = subprocess.check_output(command, cwd=ROOT, env=variables, text=True)
    assert f"""--editable ".[test]" 'jax{f"[{extra}]" if extra else ""}'""" in printed
