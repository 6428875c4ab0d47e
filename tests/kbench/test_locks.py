import errno
import fcntl
import os
import stat
import threading
from pathlib import Path

import pytest

from kbench import cli
from kbench.errors import KbenchError
from kbench.system import locks
from tests.kbench.scratch import ROOT, git


@pytest.fixture
def lock(tmp_path, monkeypatch):
    monkeypatch.setenv("KBENCH_LOCK", str(tmp_path / "lock"))
    return tmp_path / "lock"


def mode_after_a_run(path):
    usual = os.umask(0o077)
    try:
        with locks.machine_to_ourselves(Path(os.environ["KBENCH_LOCK"]), pytest.fail):
            return stat.S_IMODE(path.stat().st_mode)
    finally:
        os.umask(usual)


@pytest.mark.parametrize("exists", [False, True])
def test_every_user_can_take_the_lock_whatever_the_umask(lock, exists):
    if exists:
        lock.touch(0o600)
    assert mode_after_a_run(lock) == 0o666


@pytest.mark.parametrize("how", ["symlink_to", "hardlink_to", "content"])
def test_no_other_file_is_opened_up(lock, how):
    (mine := lock.with_name("mine")).touch(0o600)
    if how == "content":
        mine.rename(lock).write_text("notes")
    else:
        getattr(lock, how)(mine)
    assert mode_after_a_run(lock) == 0o600


def test_the_locks_are_open_for_writing_as_nfs_needs(lock, monkeypatch):
    taken = []

    def as_on_nfs(descriptor, operation):
        fcntl.lockf(descriptor, operation)  # NFS turns flock into this, which has the same rule.
        taken.append(descriptor)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    for _ in ("new", "existing"):
        with locks.machine_to_ourselves(lock, print), locks.folder_to_ourselves(lock.parent, print):
            pass
    assert len(taken) == 4


def test_a_file_system_without_locks_is_named(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    refusal = pytest.raises(KbenchError, match=r"\.kbench\.lock: No locks available")
    with refusal, locks.folder_to_ourselves(tmp_path, print):
        pass


@pytest.mark.parametrize("command", ["run HEAD", "list", "compare HEAD", "blame HEAD~1 HEAD"])
def test_a_run_waits_for_another_nodes_in_the_same_checkout(lock, tmp_path, monkeypatch, command):
    """The other node has a /tmp of its own, so it holds only the checkout's lock."""
    (tmp_path / "asv.conf.json").write_text((ROOT / "asv.conf.json").read_text())
    git(tmp_path, "init", "--quiet")
    (folder := tmp_path / ".asv/env").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    flock, waited = fcntl.flock, threading.Event()

    def give_up_waiting(descriptor, operation):
        if not operation & fcntl.LOCK_NB:
            waited.set()
            raise KeyboardInterrupt
        flock(descriptor, operation)

    with open(folder / locks.FOLDER_LOCK, "w") as other_node:
        flock(other_node, fcntl.LOCK_EX)
        monkeypatch.setattr(fcntl, "flock", give_up_waiting)
        assert cli.main(command.split()) == cli.INTERRUPTED
    assert waited.is_set()
    assert [path.name for path in folder.iterdir()] == [locks.FOLDER_LOCK]
