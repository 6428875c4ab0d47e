"""Commands touch only their own files and processes, and leave none behind."""

import contextlib
import fcntl
import shlex
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from kbench.errors import KbenchError
from kbench.system import git as kbench_git
from tests.kbench.scratch import IDENTITY, git
from tools import calibrate

pytestmark = pytest.mark.slow


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("command", "linked"),
    [
        ("asv run HEAD^! -b size", False),
        ("kbench run HEAD^! -b size", True),
        ("kbench compare HEAD -b size", True),
        ("kbench run HEAD^! -b size --repo ORIGIN", True),
    ],
)
def test_a_git_hook_keeps_the_users_commit(toy, command, linked):
    toy.append(".gitignore", "/.kbench\n")
    if "--repo" in command:  # The clone needs the plugin.
        git(toy.path, "add", "--force", "kbench")
    first, folder = toy.step(size=hash(command) % 1000), toy.path
    if linked:
        git(
            toy.path, "worktree", "add", "--quiet", "-b", "side", folder := toy.path.parent / "side"
        )
        if not (folder / "kbench").exists():
            (folder / "kbench").symlink_to(toy.path / "kbench")
    hook = toy.path / ".git/hooks/pre-commit"
    words = [
        sys.executable,
        "-m",
        *(str(toy.path) if x == "ORIGIN" else x for x in command.split()),
    ]
    toy.append(hook, f"#!/bin/sh\nexec {shlex.join(words)}\n")
    hook.chmod(0o755)
    (folder / "README").write_text("my work")
    (folder / "untracked").write_text("mine too")
    commit = ["git", *IDENTITY, "commit", "--no-gpg-sign", "-am", "note"]
    subprocess.run(commit, cwd=folder, env=toy.environ(), check=True)

    assert git(folder, "show", "HEAD:README") == (folder / "README").read_text() == "my work"
    assert git(folder, "rev-parse", "HEAD^") == first
    branch = "side" if linked else "trunk"
    assert git(folder, "status", "--short", "--branch") == f"## {branch}\n?? untracked"


def test_a_clone_that_has_lost_its_repository_never_fetches_into_the_users(toy):
    toy.step()
    clone = kbench_git.clone(str(toy.path), toy.path / "clones")
    shutil.rmtree(clone / ".git")
    with pytest.raises(KbenchError, match="no longer a clone"):
        kbench_git.clone(str(toy.path), toy.path / "clones")


def test_the_calibration_keeps_out_of_a_folder_that_is_not_its_own(tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/mine").touch()
    assert calibrate.main([f"--folder={tmp_path}"]) == 2
    assert (tmp_path / "runs/mine").exists()


def descendants(process):
    with contextlib.suppress(psutil.Error):
        return psutil.Process(process.pid).children(recursive=True)
    return []


def is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def has_a_server(process):
    with contextlib.suppress(psutil.Error):
        return any("serving.serve" in " ".join(x.cmdline()) for x in descendants(process))
    return False


@pytest.mark.parametrize(
    ("command", "moment", "number"),
    [
        ("asv", "case", signal.SIGTERM),
        ("kbench", "case", signal.SIGKILL),
        ("kbench", "install", signal.SIGTERM),
        ("asv", "install", signal.SIGKILL),
        ("kbench", "server", signal.SIGINT),
        ("asv", "server", signal.SIGHUP),
    ],
)
def test_no_signal_leaves_a_process_or_a_temporary_file(toy, tmp_path, command, moment, number):
    began = tmp_path / "began"
    if moment == "install":
        hang = f"tempfile.mkdtemp(); open({str(began)!r}, 'w'); subprocess.run(['sleep', '600'])"
        toy.append("install.py", f"import subprocess, tempfile\n{hang}\n")
    toy.step()
    (temporary := tmp_path / "tmp").mkdir()
    process = toy.start(command, "run", "HEAD^!", HANG="a", TMPDIR=temporary)
    moments = {"case": toy.calls, "install": began.exists, "server": lambda: has_a_server(process)}
    wait_until(moments[moment])
    started = descendants(process)
    process.send_signal(number)
    assert "Traceback" not in process.communicate(timeout=60)[0]

    with open(toy.shared / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        wait_until(lambda: not any(map(is_alive, started)), seconds=2)
        assert list(temporary.iterdir()) == []
    assert process.returncode != 0


def test_a_killed_server_is_not_the_commits_failure(toy):
    commit = toy.step()
    process = toy.start("kbench", "run", "HEAD^!", HANG="a")
    calls = []
    wait_until(lambda: calls.extend(toy.calls()) or calls)
    psutil.Process(int(calls[0][2])).parent().kill()
    assert "the fork server was killed" in process.communicate(timeout=60)[0]
    (stored,) = toy.results(commit)
    assert (process.returncode, list(stored.get_all_result_keys())) == (2, [])
    assert "<unfinished>" in stored.duration


def test_an_interrupted_run_whose_results_are_deleted_starts_again(toy):
    commits = [toy.step(), toy.step(a=2)]
    process = toy.start("kbench", "run", "NEW", HANG="b")
    wait_until(lambda: any(kind == "b" for kind, *_ in toy.calls()))
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    shutil.rmtree(toy.path / ".asv/results")
    toy.run("kbench", "run", "NEW")
    assert all(toy.stored(commit, kind)[0] > 0 for commit in commits for kind in "ab")
    assert "no new commit" in toy.run("kbench", "run", "NEW")


def test_tags_are_stored_under_their_commits(toy):
    commits = [toy.step(), toy.step()]
    git(toy.path, "tag", "light", commits[0])
    git(toy.path, "tag", "--annotate", "--no-sign", "--message=two", "annotated")
    toy.run("asv", "run", "TAGS", "-b", "size")
    assert all(map(toy.results, commits))


def test_a_long_tmpdir_and_an_ascii_locale(toy, tmp_path):
    toy.step(a=1e-5)
    toy.commit("5 \N{MICRO SIGN}s \N{RIGHTWARDS ARROW} less")
    (temporary := tmp_path / ("t" * 120)).mkdir()
    hostile = {"TMPDIR": temporary, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    toy.run("kbench", "run", "ALL", **hostile)
    for command in ("asv compare HEAD^ HEAD", "asv show HEAD", "kbench compare HEAD^ HEAD -b size"):
        toy.run(*command.split(), **hostile)
    assert "\N{RIGHTWARDS ARROW} less" in (toy.path / ".asv/html/results.csv").read_text("utf-8")


def test_asv_rm_takes_a_python_and_a_key_that_no_file_has(toy):
    commit = toy.step()
    toy.run("asv", "run", "HEAD^!", "-b", "size")
    for pattern in ("python=2.7", "jax=0.7.0"):
        toy.run("asv", "rm", "-y", pattern)
    assert toy.results(commit)
    toy.run("asv", "rm", "-y", "python={}.{}".format(*sys.version_info))
    assert not toy.results(commit)
