"""kbench outside any checkout, and the example of docs/extending.md."""

import json
import math
import re
import shutil
import subprocess

import pytest

from tests.kbench.installing import install, wheel_of
from tests.kbench.scratch import ROOT, Scratch, cases, shared_folder

pytestmark = pytest.mark.slow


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
    case = r"Argmax.time_to_completion\('vocabulary_f32"
    assert "1 worker]" in run("run", "--repo", url, "HEAD", "--quick", "--workers=1", "-b", case)
    (about,) = kbench.parents[1].glob("lib/*/site-packages/kernellib-*/METADATA")
    of_the_extra = re.findall(r'Requires-Dist: (\w+).*extra == "cluster"', about.read_text())
    assert {"asv", "cryptography", "distributed"} <= set(of_the_extra)
    (index,) = elsewhere.glob(".kbench/*/.asv/html/index.json")
    assert commit in json.loads(index.read_text())["revision_to_hash"].values()


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """A copy of the project, built in place, with all that docs/extending.md adds."""
    repo = Scratch(tmp_path_factory.mktemp("guide") / "a repo", shared_folder(tmp_path_factory))
    built = shutil.ignore_patterns("__pycache__", "*.so")
    for folder in ("kernellib", "tests", "docs", "tools"):
        shutil.copytree(ROOT / folder, repo.path / folder, ignore=built, dirs_exist_ok=True)
    page = (ROOT / "docs/extending.md").read_text()
    blocks = r"```\w+\n(?:#|//) (?:New file|At the end of|Among the imports of) (\S+)\n(.*?)```"
    for name, text in re.findall(blocks, page, re.DOTALL):
        if name == "kernellib/__init__.py":
            old = (repo.path / name).read_text()
            (repo.path / name).write_text(old.replace("\nif not", f"{text}\nif not"))
        else:
            repo.append(name, f"\n{text}")
    objects = ROOT / ".asv/env/objects"
    if objects.exists():  # Saves compiling the other ops.
        shutil.copytree(objects, repo.path / "build/objects")
    repo.run("setup", "build_ext", "--inplace", KERNELLIB_BUILD_CACHE="build/objects")
    repo.run("tools.api_reference")
    for names in re.findall(r"kbench versions --raise ([a-z][\w. ]*\w)", page):
        repo.run("kbench", "versions", "--raise", *names.split())
    return repo


def test_the_documented_op_passes_the_shared_tests(extended):
    files = "tests/test_layout.py", "tests/kernellib/ops/test_swiglu.py", "tests/kernellib/backends"
    files += "tests/benchmarks", "tests/kbench/test_peers.py"
    selection = "swiglu or current or without_a_decision or sweep"
    output = extended.run("pytest", *files, "-k", selection, "-m", "not slow")
    assert int(re.search(r"(\d+) passed", output)[1]) >= 15


@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        (
            "kernellib/__init__.py",
            "import swiglu",
            "import swiglu\nswiglu.__module__ = ''",
            "exports",
        ),
        ("tests/kernellib/ops/test_swiglu.py", "CASES", "OTHER", "has CASES for it"),
        (
            "benchmarks/workloads.toml",
            '[swiglu.tiny]\nuse = "overhead"',
            "[swiglu.tiny]",
            "'overhead'",
        ),
    ],
)
def test_what_an_op_leaves_out_fails_a_test(extended, file, old, new, complaint):
    whole = (path := extended.path / file).read_text()
    path.write_text(whole.replace(old, new))
    try:
        output = extended.run(
            "pytest", "tests/test_layout.py", "-k", "swiglu", "--tb=line", expect=1
        )
    finally:
        path.write_text(whole)
    assert complaint in output


@pytest.mark.parametrize("compiler", ["gpu", "tpu"])
def test_no_compiler_test_asks_the_documented_op_for_a_mosaic_kernel(extended, compiler):
    listed = extended.run("pytest", "-m", f"{compiler}_compiler", "--collect-only", "-q")
    assert "rope.bhsd_f32" in listed
    assert [x for x in listed.splitlines() if "swiglu" in x and "through_xla" not in x] == []


def test_the_documented_benchmarks_are_measured(extended):
    commit = extended.commit("Add swiglu")
    extended.run_here("--quick", "-b", "swiglu|Transpose")

    (results,) = extended.results(commit)
    for series in ("time_to_completion", "time_compile", "peakmem_process", "track_call_bytes"):
        values = cases(results, f"kernels.swiglu.Swiglu.{series}")
        assert all(values["mlp_f32", name] > 0 for name in ("xla", "native", "baseline"))
        assert math.isnan(values["mlp_f32", "mosaic_tpu"])
    assert cases(results, "transpose.Transpose.time_to_completion")["64",] > 0
    assert (
        cases(results, "sharded_kernels.ShardedKernel.track_collectives")["swiglu.sharded", "8"]
        == 0
    )
