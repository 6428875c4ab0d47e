"""What the benchmark workflow and the Makefile do on an accelerator's machine."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.kbench.scratch import git

ROOT = Path(__file__).parents[1]


def test_machines_that_store_at_once_lose_no_result(tmp_path):
    git(tmp_path, "init", "--quiet", "--bare", "origin")
    runs = []
    for machine in ("cpu", "gpu", "tpu"):
        git(tmp_path, "clone", "--quiet", "origin", machine)
        git(tmp_path / machine, "commit", "--quiet", "--allow-empty", "--message=Code")
        (new := tmp_path / machine / ".asv/new" / machine).mkdir(parents=True)
        (new / "result.json").write_text(machine)
        command = [ROOT / ".ci/store-results", ".asv/new", "results"]
        runs.append(subprocess.Popen(command, cwd=tmp_path / machine))
    assert [run.wait() for run in runs] == [0, 0, 0]
    subprocess.run(command, cwd=tmp_path / "tpu", check=True)
    stored = git(tmp_path / "origin", "ls-tree", "-r", "--name-only", "results").split()
    assert stored == [f"{machine}/result.json" for machine in ("cpu", "gpu", "tpu")]
    assert git(tmp_path / "origin", "rev-list", "--count", "results") == "3"


def test_a_slow_runner_still_hands_its_results_on():
    job = (ROOT / ".github/workflows/device.yml").read_text().partition("\n  store:")[0]
    whole, *steps = map(int, re.findall(r"timeout-minutes: (\d+)", job))
    assert sum(steps) + 10 <= whole
    assert re.search(r"if: \$\{\{ always\(\) \}\}\s+uses: actions/upload-artifact", job)
    assert "--skip-existing " in job


@pytest.mark.parametrize(("device", "extra"), [("cpu", ""), ("gpu", "cuda12"), ("tpu", "tpu")])
def test_make_installs_the_devices_plugin(device, extra, tmp_path):
    variables = os.environ | {"KBENCH_DEVICE": device, "KBENCH_JAX_EXTRA": extra, "MAKEFLAGS": ""}
    command = ["make", "--dry-run", "install", f"VENV={tmp_path}"]
    printed = subprocess.check_output(command, cwd=ROOT, env=variables, text=True)
    assert f"""--editable ".[test]" 'jax{f"[{extra}]" if extra else ""}'""" in printed
