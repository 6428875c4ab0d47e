"""kbench outside any checkout, and the example of docs/extending.md."""

import json
import math
import re
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.kbench.scratch import ROOT, cases

pytestmark = pytest.mark.slow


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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_kbench_works_when_installed(scratch, tmp_path, source):
    commit = scratch.commit("good")
    url = scratch.path.as_uri()
    package = wheel_of(scratch, tmp_path / "wheels") if source == "wheel" else f"git+{url}"
    kbench = install(tmp_path / "venv", package)
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()

    def run(*args):
        done = subprocess.run(
            [kbench, *args], cwd=elsewhere, env=scratch.environ(), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert "vocabulary_f32" in run("peers", "-b", "argmax.vocabulary_f32")
    run(
        "run", "--repo", url, "HEAD", "--quick", "-b", r"Argmax.time_to_completion\('vocabulary_f32"
    )
    (index,) = elsewhere.glob(".kbench/*/.asv/html/index.json")
    assert commit in json.loads(index.read_text())["revision_to_hash"].values()


def test_the_documented_kernel_is_measured(scratch):
    page = (ROOT / "docs/extending.md").read_text()
    blocks = re.findall(r"```\w+\n# (?:New file|At the end of) (\S+)\n(.*?)```", page, re.DOTALL)
    for name, text in blocks:
        scratch.append(name, f"\n{text}")
    commit = scratch.commit("Add swiglu")
    scratch.run_here("--quick", "-b", "Swiglu")

    (results,) = scratch.results(commit)
    for series in ("time_to_completion", "time_compile", "peakmem_process", "track_call_bytes"):
        values = cases(results, f"kernels.swiglu.Swiglu.{series}")
        assert values["mlp_bf16", "xla"] > 0
        assert values["mlp_bf16", "baseline"] > 0
        assert math.isnan(values["mlp_bf16", "native"])
