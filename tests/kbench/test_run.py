"""The parts of `kbench run` that need no environment."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from kbench import cli
from kbench.commands.asv.publish import Published
from kbench.errors import KbenchError, cause_in
from kbench.history.regressions import Verdict
from kbench.history.series import Commit, Environment, Point, Series
from kbench.model.results import Result
from kbench.project.settings import Settings
from kbench.report import summary
from kbench.system import git as kbench_git
from kbench.system import locks, safeguards
from tests.kbench.scratch import ROOT, git


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.setenv("KBENCH_LOCK", str(tmp_path / "lock"))
    monkeypatch.setenv("KBENCH_DEVICE", "cpu")
    path = tmp_path / "a repo"
    path.mkdir()
    shutil.copy(ROOT / "asv.conf.json", path)
    git(path, "init", "--quiet", "--initial-branch=trunk")
    git(path, "add", ".")
    for number in range(3):
        git(path, "commit", "--allow-empty", "--message", str(number))
    return path


@pytest.mark.parametrize(
    ("spec", "count", "cut"),
    [("HEAD~2..HEAD", 2, 0), ("HEAD~3..HEAD", 3, 1), ("trunk~9..", 3, 1), ("HEAD~9..HEAD^", 2, 1)],
)
def test_a_long_range_is_cut_with_a_notice(repo, spec, count, cut):
    notices = []
    assert len(kbench_git.commits(repo, spec, notices.append)) == count
    assert len(notices) == cut


def one_line(folder, *args, **variables):
    environ = dict(os.environ, PYTHONPATH=str(ROOT), **variables)
    command = [sys.executable, "-m", "kbench", "run", *args]
    done = subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True)
    assert done.returncode == cli.WRONG_USE
    (line,) = (done.stdout + done.stderr).strip().splitlines()
    return line


@pytest.mark.parametrize(
    ("args", "variables", "message"),
    [
        (["nonesuch~2..HEAD"], {}, "unknown revision 'nonesuch~2'"),
        (["-b", "rope", "HEAD~1..nonesuch"], {}, "unknown revision 'nonesuch'"),
        (["HEAD..HEAD"], {}, "there are no commits in HEAD..HEAD"),
        (["HEAD", "-b", "rope("], {}, "'rope(' is not a regular expression"),
        (["--repo", "no such folder"], {}, "git clone failed"),
        ([], {"PATH": ""}, "git is not on the PATH"),
        (["HEAD"], {"KBENCH_JAX": "new"}, "KBENCH_JAX has 'new'"),
    ],
)
def test_wrong_use_is_one_line(repo, args, variables, message):
    assert message in one_line(repo, *args, **variables)


def test_a_shallow_clone_is_one_line(repo, tmp_path):
    git(tmp_path, "clone", "--depth=1", repo.as_uri(), "shallow")
    assert "git fetch --unshallow" in one_line(tmp_path / "shallow", "HEAD~2..HEAD")


def test_outside_a_checkout_is_one_line(repo, tmp_path):
    assert "give --repo URL" in one_line(tmp_path)


def test_a_clone_follows_its_origin_and_keeps_its_results(repo, tmp_path):
    clone = kbench_git.clone(str(repo), tmp_path / "clones")
    (clone / "results").write_text("kept")
    git(repo, "commit", "--allow-empty", "--message", "new")
    assert kbench_git.clone(str(repo), tmp_path / "clones") == clone
    assert git(clone, "rev-parse", "HEAD", "trunk") == git(repo, "rev-parse", "HEAD", "HEAD")
    assert (clone / "results").read_text() == "kept"


def test_a_full_disk_is_one_line(repo, monkeypatch, capsys):
    monkeypatch.chdir(repo)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3 << 20))
    assert cli.main(["run"]) == cli.WRONG_USE
    (line,) = capsys.readouterr().err.splitlines()
    assert "is full: 3 MB are free" in line


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(errno.ENOSPC, "full"), KbenchError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_write_that_is_cut_short_leaves_the_old_file(tmp_path, fault, raised):
    def write(path):
        Path(path).write_text("ha")
        raise fault

    target = tmp_path / "result.json"
    target.write_text("whole")
    with pytest.raises(raised):
        safeguards.write_atomically(write, target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"]


def test_a_second_run_waits(repo, tmp_path):
    waiting, entered = threading.Event(), threading.Event()

    def second_run():
        with locks.machine_to_ourselves(tmp_path / "lock", lambda _: waiting.set()):
            entered.set()

    thread = threading.Thread(target=second_run)
    with open(tmp_path / "lock", "w") as first_run:
        fcntl.flock(first_run, fcntl.LOCK_EX)
        thread.start()
        assert waiting.wait(30)
        assert not entered.wait(0.1)
    thread.join()
    assert entered.is_set()


def test_a_failure_is_reported_by_its_cause():
    traceback = "Traceback\n  File x\nharness.errors.WrongResultError: off by 1\n[1]"
    assert cause_in(traceback) == "WrongResultError: off by 1"
    assert cause_in("last words\nthe process died of SIGSEGV") == "the process died of SIGSEGV"


def test_the_summary_has_thirty_lines_at_most_and_ends_with_the_report():
    commits = [Commit(i, f"{i:08}", None, "two\nlines") for i in range(40)]
    environment = Environment({})
    for i in range(9):
        about = {"name": f"case{i}", "param_names": [], "type": "track", "unit": "calls"}
        points = [Point(x, Result(2.0**x.position)) for x in commits]
        environment.series[i] = Series(about, (), environment, 0, points)
    failures = [{x.hash: {"case": f"ValueError: {x.position}"} for x in commits}]
    published = Published(Path("/site/report.html"), Verdict([environment], None))
    hashes, directions = [x.hash for x in commits], published.directions()
    text = "\n".join(
        ["", *summary.lines(hashes, failures, Settings(), published.verdict, directions)]
    )
    assert len(text.split("\n")) == 30
    assert "00000039 two lines: 9 worse, 0 better\n  larger  2.00  exact" in text
    assert "commit 00000000: case: ValueError: 0" in text
    assert "file:///site/report.html" in text


def test_without_asv_only_the_commands_that_need_it_fail():
    program = (
        "import sys; sys.modules['asv'] = None; from kbench.cli import main;"
        "assert main(['run']) == 2; main(['peers', '--help'])"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "install kernellib's extra [bench]" in done.stderr
    assert "--json" in done.stdout


def test_a_ratio_prints_with_three_digits():
    program = "from kbench import plugin; plugin.setup(); from asv import util\n"
    program += "print(util.human_value(0.8997999999999999, 'ratio', err=0.01))"
    assert (
        subprocess.check_output([sys.executable, "-c", program], cwd=ROOT).decode() == "0.9±0.01\n"
    )
