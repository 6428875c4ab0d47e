"""The command itself. The slow tests build commits in asv's real environments."""

import json
import shutil
import subprocess
import sys

import pytest
from asv.config import Config

from kbench import cli
from kbench.compare import calibrate, sides
from tests.kbench.scratch import git

# It needs no JAX, so a pair is cheap, and its series repeats, so a loaded machine cannot move it.
SUITE = """
import importlib.util, pathlib
def track_size():
    folder = pathlib.Path(importlib.util.find_spec("kernellib").origin).parent
    return float((folder / "size.py").read_text().partition("=")[2])
track_size.unit = "bytes"
"""


def commit_size(scratch, size, subject="a step"):
    (scratch.path / "kernellib/size.py").write_text(f"SIZE = {size}\n")
    return scratch.commit(subject)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["HEAD", "-b", "("], "not a regex"),
        (["HEAD", "--threshold", "5"], "write it as 5% or as 0.05"),
        (["HEAD", "--budget", "nan"], "not a number above 0"),
        (["HEAD", "--json", "no/such/folder.json"], "cannot write"),
    ],
)
def test_a_bad_flag_stops_before_any_work(args, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["compare", *args])
    assert cause in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["HEAD", "nonesuch"], "unknown revision 'nonesuch'"),
        (["--jax", "0.10.2"], "needs two releases"),
        (["--jax", "HEAD", "0.10.2"], "--jax has 'HEAD'"),
    ],
)
def test_wrong_use_is_one_line(scratch, args, cause):
    scratch.commit("first")
    (line,) = scratch.run("kbench", "compare", *args, expect=2).splitlines()
    assert cause in line


def test_the_working_tree_becomes_a_commit_and_nothing_is_disturbed(tmp_path):
    git(tmp_path, "init", "--quiet")
    for name in ("kept", "edited", "removed", ".gitignore"):
        (tmp_path / name).write_text("ignored\n")
    git(tmp_path, "add", "--all")
    git(tmp_path, "commit", "--message=first")
    head = git(tmp_path, "rev-parse", "HEAD")
    assert sides.working_tree(tmp_path) == head

    (tmp_path / "removed").unlink()
    for name in ("edited", "new", "ignored"):
        (tmp_path / name).write_text("changed")
    status = git(tmp_path, "status", "--short")
    commit = sides.working_tree(tmp_path)
    changes = git(tmp_path, "diff", "--name-status", "--no-renames", head, commit)
    assert changes.split() == ["M", "edited", "A", "new", "D", "removed"]
    assert sides.working_tree(tmp_path) == commit
    assert git(tmp_path, "status", "--short") == status
    assert git(tmp_path, "rev-list", "--all") == head


def test_two_jax_releases_get_the_same_python(monkeypatch):
    class Environment:
        def __init__(self, spec):
            self.jax = sides.os.environ["KBENCH_JAX"]
            self.python = (
                spec.partition(":")[2] if spec else {"0.10.2": "3.9"}.get(self.jax, "3.12")
            )

    monkeypatch.setattr(sides, "environment", lambda _, spec: Environment(spec))
    found = sides.jax_environments(Config(), None, ["0.10.2", "0.12.1"])
    assert [(env.jax, env.python) for env in found] == [("0.10.2", "3.12"), ("0.12.1", "3.12")]


@pytest.mark.slow
def test_git_bisect_finds_a_planted_commit_past_one_that_does_not_build(scratch):
    scratch.append("benchmarks/size.py", SUITE)
    for path in (scratch.path / "benchmarks").iterdir():
        if path.stem not in ("size", "__init__"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    good = commit_size(scratch, 100)
    setup = (scratch.path / "setup.py").read_text()
    (scratch.path / "setup.py").write_text("raise SystemExit('broken')")
    broken = [scratch.commit("does not build") for _ in range(2)]
    (scratch.path / "setup.py").write_text(setup)
    scratch.commit("mended")
    planted = commit_size(scratch, 200)

    git(scratch.path, "bisect", "start", planted, good)
    command = ["git", "bisect", "run", sys.executable, "-m", "kbench", "compare", good, "HEAD"]
    done = subprocess.run(
        command, cwd=scratch.path, env=scratch.environ(), capture_output=True, text=True
    )
    log = git(scratch.path, "bisect", "log")
    assert any(f"git bisect skip {commit}" in log for commit in broken), done.stderr
    assert git(scratch.path, "rev-parse", "refs/bisect/bad") == planted
    assert f"# first bad commit: [{planted}]" in log


@pytest.mark.slow
def test_the_suites_own_kernels_against_an_edited_working_tree(scratch):
    scratch.commit("<b>first</b>")
    slow_and_wrong = """
import jax
_argmax = argmax
def argmax(x, axis, **options):
    return _argmax(jax.lax.sort([x, x], axis % x.ndim)[0] * 0 + x, axis, **options)
argmin = _argmax
"""
    scratch.append("kernellib/__init__.py", slow_and_wrong)
    cases = r"Arg(max|min)\.time_to_completion\('vocabulary_f32.*'(xla|mosaic_tpu)'"
    files = ("--json=out.json", "--markdown=out.md")
    table = scratch.run("kbench", "compare", "HEAD", "-b", cases, "--budget=900", *files, expect=1)
    results = json.loads((scratch.path / "out.json").read_text())["results"]
    assert [
        (result["benchmark"].split(".")[2], result["params"]["implementation"], result["verdict"])
        for result in results
    ] == [
        ("Argmin", "xla", "failed"),
        ("Argmax", "xla", "slower"),
        ("Argmax", "mosaic_tpu", "skipped"),
        ("Argmin", "mosaic_tpu", "skipped"),
    ]
    assert 1 < results[1]["low"] < results[1]["ratio"] < results[1]["high"]
    assert "at B: WrongResultError" in table
    assert "| **slower** |" in (scratch.path / "out.md").read_text()


def test_the_calibration_reads_asvs_table():
    table = """
| Change   | Before [1e7cd1ce] <base>   | After [8d7a8e59] <planted>   | Ratio   | Benchmark |
|----------|----------------------------|------------------------------|---------|-----------|
| +        | 5.1±0.1μs                  | 6.0±0.1μs                    | 1.18    | a         |
| -        | 6.0±0.1μs                  | 5.1±0.1μs                    | 0.85    | b         |
|          | 5.1±2μs                    | 6.0±2μs                      | ~1.18   | c         |
|          | n/a                        | n/a                          | n/a     | d         |
| !        | 5.1±2μs                    | failed                       | n/a     | e         |
"""
    assert calibrate.asv_verdicts(table) == ["slower", "faster", "same", "skipped", "failed"]


def test_the_calibration_resumes_where_it_stopped(tmp_path, monkeypatch, capsys):
    ran = []

    def run(trial, clone, path):
        ran.append(path.stem)
        if len(ran) == 2:
            raise KeyboardInterrupt
        return {"seconds": 10, "verdicts": {"same": 38, "unsure": 2, "skipped": 4}}

    monkeypatch.setattr(calibrate, "_run", run)
    (tmp_path / "runs").mkdir()
    (tmp_path / "ready").touch()
    args = [f"--folder={tmp_path}", "--phase=busy", "--runs=2"]
    assert [calibrate.main(args), calibrate.main(args)] == [130, 0]
    assert ran == ["busy-busy-identical-0", *["busy-busy-identical-1"] * 2, "busy-busy-planted-0"]
    assert "| identical | 2 | 80 | 0 | 0 | 76 | 4 | 0 | 10 |" in capsys.readouterr().out
