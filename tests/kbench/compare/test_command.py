"""The command itself. The slow tests build commits in asv's real environments."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from kbench import cli
from kbench.project import environment
from kbench.system import git as kbench_git
from tests.kbench.scratch import ROOT, git
from tests.kbench.stand_in import project_of
from tools import calibrate, planting

PLAN = planting.Planting.of(ROOT)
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
    output = scratch.run("kbench", "compare", *args, expect=2, KBENCH_LOCK=scratch.path / "../lock")
    # Another test may be using the shared environment.
    (line,) = (x for x in output.splitlines() if not x.startswith("Waiting for another"))
    assert cause in line


def test_the_working_tree_becomes_a_commit_and_nothing_is_disturbed(tmp_path):
    git(tmp_path, "init", "--quiet")
    for name in ("kept", "edited", "removed", ".gitignore"):
        (tmp_path / name).write_text("ignored\n")
    git(tmp_path, "add", "--all")
    git(tmp_path, "commit", "--message=first")
    head = git(tmp_path, "rev-parse", "HEAD")
    assert kbench_git.working_tree(tmp_path) == head

    (tmp_path / "removed").unlink()
    for name in ("edited", "new", "ignored"):
        (tmp_path / name).write_text("changed")
    status = git(tmp_path, "status", "--short")
    commit = kbench_git.working_tree(tmp_path)
    changes = git(tmp_path, "diff", "--name-status", "--no-renames", head, commit)
    assert changes.split() == ["M", "edited", "A", "new", "D", "removed"]
    assert kbench_git.working_tree(tmp_path) == commit
    assert git(tmp_path, "status", "--short") == status
    assert git(tmp_path, "rev-list", "--all") == head


def test_two_jax_releases_get_the_same_python(monkeypatch):
    class Environment:
        def __init__(self, project, spec):
            self.jax = project.settings.get("KBENCH_JAX")
            self.python = (
                spec.partition(":")[2] if spec else {"0.10.2": "3.9"}.get(self.jax, "3.12")
            )

    monkeypatch.setattr(environment, "first_environment", Environment)
    found = environment.jax_environments(project_of(), None, ["0.10.2", "0.12.1"])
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
    assert re.search(r"program: added: .*sort f32.* at kernellib/__init__.py", table)
    assert "| **slower** |" in (scratch.path / "out.md").read_text()


def test_the_calibration_counts_false_flags_and_missed_slowdowns():
    planted = "kernels.rope.Rope.time_to_completion('prefill_bf16@1', 'native')"
    table = f"""
| Change   | Before [1e7cd1ce] <c6>   | After [8d7a8e59] <c7>   | Ratio   | Benchmark |
|----------|--------------------------|-------------------------|---------|-----------|
| +        | 5.1±0.1μs                | 6.0±0.1μs               | 1.18    | {planted} |
| -        | 6.0±0.1μs                | 5.1±0.1μs               | 0.85    | b         |
|          | 5.1±2μs                  | 6.0±2μs                 | ~1.18   | c('x', 1) |
|          | 5.1μs                    | 5.2μs                   | 1.02    | d         |
"""
    rows = calibrate.asv_rows(table)
    assert calibrate.score(PLAN, {(6, 7): rows}, {(planted, 7), ("d", 2)}) == {
        "cases": 4,
        "comparisons": 3,
        "flagged": ["b c6 c7"],
        "within 5%": 1,
        "falsely listed": [("d", 2)],
        "planted": [1.18],
        "missed": [],
    }
    assert calibrate.score(PLAN, {(6, 7): rows}, {(planted, 6)})["missed"] == [(planted, 7)]
    assert len(calibrate.score(PLAN, {(0, 1): rows}, set())["flagged"]) == 2


def test_the_calibration_plants_in_every_place_that_it_names(scratch, tmp_path):
    shutil.copytree(ROOT / "kernellib", scratch.path / "kernellib", dirs_exist_ok=True)
    scratch.commit("good")
    PLAN.plant(scratch.path, tmp_path / "clone")
    for number, places in PLAN.plants.items():
        added = git(tmp_path / "clone", "show", "-U0", f"c{number}")
        native = [place for place in places if place.endswith(".cc")]
        assert added.count("+struct Slower") == len(native)
        assert len(re.findall(r"^\+.* = _slower\(", added, re.M)) == len(
            " ".join(places).split()
        ) - len(native)


def test_the_calibration_resumes_where_it_stopped(tmp_path, monkeypatch, capsys):
    ran = []

    def run(trial, folder):
        ran.append(trial.key)
        if len(ran) == 2:
            raise KeyboardInterrupt
        counts = {"cases": 40, "comparisons": 1000, "within 5%": 960, "seconds": 10}
        return counts | {"flagged": [], "falsely listed": [], "planted": [1.2] * 3, "missed": ["a"]}

    monkeypatch.setattr(calibrate, "_run", run)
    (tmp_path / "runs").mkdir()
    (tmp_path / "ready").touch()
    args = [f"--folder={tmp_path}", "--phase=busy", "--runs=2"]
    assert [calibrate.main(args), calibrate.main(args)] == [130, 0]
    assert ran == ["busy"] * 3
    assert "| 40 | 1000 | 0 | 96.0% | 0 | 2 of 3 | 1.20 | 10 |" in capsys.readouterr().out


@pytest.mark.slow
def test_two_settings_are_compared(toy):
    toy.step()
    files = "--json=../out.json", "--markdown=../out.md"
    table = toy.run("kbench", "compare", "--settings", "", "LOAD=2 MORE=--a --b", *files, expect=1)
    first, _, size = json.loads((toy.path.parent / "out.json").read_text())["results"]
    assert (first["verdict"], round(first["ratio"]), size["verdict"]) == ("slower", 2, "same")
    cause = "LOAD (none) -> 2; MORE (none) -> --a --b"
    assert first["causes"] == [{"kind": "environment", "text": cause}]
    assert f"environment: {cause}" in table
    assert f"<br>` environment: {cause} `" in (toy.path.parent / "out.md").read_text()
    secret = toy.run("kbench", "compare", "--settings", "", "LOAD=2 MY_TOKEN=hunter2", "-bsize")
    assert ("B: LOAD=2 MY_TOKEN=" in secret, "hunter2" in secret) == (True, False)
    toy.commit("The same build")
    toy.run("kbench", "compare", "HEAD~1", "HEAD", *files)
    assert all(
        x["shared"] for x in json.loads((toy.path.parent / "out.json").read_text())["results"]
    )
    for setting, words in [("fast", "takes NAME=VALUE"), ("KBENCH_DEVICE=gpu", "the whole run")]:
        assert words in toy.run("kbench", "compare", "--settings", "", setting, expect=2)


BUILD = """
import os, pathlib, sys
flags = os.environ.get("CFLAGS", "") + os.environ.get("LEVEL", "") + "".join(sys.argv[2:])
pathlib.Path(sys.argv[1], "size.py").write_text(f"SIZE = {8 + len(flags)}")
with open(os.environ["EVENTS"], "a") as events:
    print("build", flags or "plain", file=events)
"""


def build_with_a_wheel(toy, *flags):
    """The toy's size then comes from asv's cache, where a build command has put it."""
    config = json.loads((toy.path / "asv.conf.json").read_text())
    config["build_command"] = [" ".join(["python build.py {build_cache_dir}", *flags])]
    config["install_command"] = [
        "python -c \"import shutil; shutil.copy('{build_cache_dir}/size.py', 'toy')\"",
        "python install.py",
    ]
    (toy.path / "asv.conf.json").write_text(json.dumps(config))


@pytest.mark.slow
def test_a_build_is_reused_only_under_the_variables_and_commands_that_made_it(toy):
    toy.append("build.py", BUILD)
    toy.append(".gitignore", "/asv.conf.json\n")
    (toy.path / "benchmarks/suite.py").write_text(
        "from toy.size import *\ndef track_it(): return SIZE"
    )
    build_with_a_wheel(toy)
    toy.step()

    def sizes_and_builds(*args, expect=0, **variables):
        toy.run("kbench", "compare", *args, "--json=../out.json", expect=expect, **variables)
        (result,) = json.loads((toy.path.parent / "out.json").read_text())["results"]
        return result["a"], result["b"], [flags for (flags,) in toy.calls()]

    assert sizes_and_builds("--settings", "", "LEVEL=12", expect=1) == (8, 10, ["plain", "12"])
    assert sizes_and_builds("HEAD", "HEAD", CFLAGS="-O0") == (11, 11, ["-O0"])
    assert sizes_and_builds("HEAD", "HEAD", XLA_FLAGS="--any") == (8, 8, [])
    build_with_a_wheel(toy, "-g")
    assert sizes_and_builds("HEAD", "HEAD") == (10, 10, ["-g"])


@pytest.mark.slow
def test_an_edit_of_the_suite_is_said_not_to_be_compared(toy):
    toy.step()
    toy.append("benchmarks/suite.py", "\ndef track_size(): return 15 * toy.SIZE\n")
    toy.append("benchmarks/new *.txt", "")
    files = "--json=../out.json", "--markdown=../out.md"
    text = toy.run("kbench", "compare", "HEAD", "-b", "size", *files)
    assert "The suite differs from A's in benchmarks/new *.txt, benchmarks/suite.py." in text
    assert "Both arms use the working tree's" in text
    assert "ruled out in 1 of the suite's 3 cases" in text
    assert "from A's in ` benchmarks/new *.txt `" in (toy.path.parent / "out.md").read_text()
    edited = ["benchmarks/new *.txt", "benchmarks/suite.py"]
    document = json.loads((toy.path.parent / "out.json").read_text())
    assert document["suite_differs"] == {"A": edited, "B": []}
