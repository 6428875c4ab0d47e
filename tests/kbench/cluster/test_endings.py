"""Whatever ends a run on a cluster, it says why, keeps its results, leaves nothing and resumes."""

import fcntl
import re
import signal

import pytest

from tests.kbench.cluster.processes import free_port, measuring_in, wait_until
from tests.kbench.scratch import ROOT, cases
from tests.kbench.toy import SIZE, WORK

pytestmark = pytest.mark.slow

KILLER = """
import os, pathlib, signal

def track_killer():
    pid = os.getpid()
    while b"KBENCH_RUN=" in pathlib.Path(f"/proc/{pid}/environ").read_bytes():
        pid = int(pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    if not pathlib.Path(os.environ["EVENTS"]).with_name("mended").exists():
        os.kill(pid, signal.SIGKILL)  # The Dask worker.
    return 1
"""
OF_A_RUN = "worker */dask-*/worker-*/kbench-*"
NO_ROOM = "import shutil, types; shutil.disk_usage = lambda _: types.SimpleNamespace(free=0)"


def hanging_run(toy, *flags, **variables):
    """A run that has stored the case b, and waits in the case a."""
    commit = toy.step()
    run = toy.start("kbench", "run", "HEAD", "-b", "time_", *flags, **variables)
    wait_until(lambda: any(kind == "a" for kind, *_ in toy.calls()))
    wait_until(lambda: any(WORK in x.get_all_result_keys() for x in toy.results(commit)))
    return commit, run


def resumes(toy, commit, *flags, **variables):
    before = toy.stored(commit, "b")
    toy.calls()
    assert "Resuming" in toy.run("kbench", "run", "HEAD", "-b", "time_", *flags, **variables)
    assert {kind for kind, *_ in toy.calls()} == {"a"}
    assert (toy.stored(commit, "b"), toy.stored(commit, "a")[0]) == (before, pytest.approx(1, 0.02))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_local_cluster_ends_with_its_client(toy, tmp_path, two_cores, number):
    (folder := tmp_path / "tmp").mkdir()
    commit, run = hanging_run(toy, "--workers=2", HANG="a", TMPDIR=folder)
    assert len(measuring_in(folder)) > 4
    run.send_signal(number)
    output, _ = run.communicate()
    if number == signal.SIGINT:
        assert (run.returncode, output.splitlines()[-1]) == (130, "kbench: interrupted")
        assert "Traceback" not in output
    wait_until(lambda: not (measuring_in(folder) or list(folder.iterdir())), 10)
    resumes(toy, commit, "--workers=2")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_workers_drop_the_tasks_of_a_client_that_has_gone(toy, cluster, number):
    workers = cluster.add_workers({"HANG": "a"}, {"HANG": "a"})
    _, run = hanging_run(toy, "--scheduler", cluster.address)
    assert measuring_in(cluster.folder)
    assert list(cluster.folder.glob(OF_A_RUN))
    run.send_signal(number)
    assert "Traceback" not in run.communicate()[0]
    wait_until(lambda: not (measuring_in(cluster.folder) or [*cluster.folder.glob(OF_A_RUN)]), 10)
    assert [worker.poll() for worker in workers] == [None, None]
    if number == signal.SIGINT:
        toy.run("kbench", "run", "HEAD", "-b", "track_", "--scheduler", cluster.address)


def test_a_killed_workers_task_runs_again_elsewhere(toy, cluster):
    commit = toy.step()
    (doomed,) = cluster.add_workers({"HANG": "a"})
    run = toy.start("kbench", "run", "HEAD", "--scheduler", cluster.address)
    wait_until(toy.calls)
    doomed.kill()
    wait_until(lambda: not measuring_in(cluster.folder), 10)
    cluster.add_workers({})
    output, _ = run.communicate()
    assert run.returncode == 0, output
    assert re.search(rf"Lost the worker at \S+ in {WORK}\('a'\) \(it died\); it runs again", output)
    assert [toy.stored(commit, x)[0] for x in "ab"] == pytest.approx([1, 1], rel=0.02)


@pytest.mark.parametrize("lost", ["workers", "scheduler"])
def test_a_run_that_loses_its_cluster_stops_and_resumes(toy, cluster, lost):
    cluster.add_workers({"HANG": "a"}, {"HANG": "a"})
    commit, run = hanging_run(toy, "--scheduler", cluster.address, KBENCH_WAIT=2)
    for process in cluster.workers if lost == "workers" else [cluster.scheduler]:
        process.kill()
    output, _ = run.communicate()
    said = {"workers": "the cluster had no worker for 2 s", "scheduler": "lost the scheduler"}
    assert (run.returncode, said[lost] in output.splitlines()[-1]) == (2, True), output
    assert "Traceback" not in output
    wait_until(lambda: not measuring_in(cluster.folder))  # A worker gives its task 30 s to end.
    if lost == "workers":
        cluster.add_workers({}, {})
        resumes(toy, commit, "--scheduler", cluster.address)
    assert toy.stored(commit, "b")[0] == pytest.approx(1, rel=0.02)


def test_a_task_that_kills_its_workers_fails_alone(toy, cluster, tmp_path):
    toy.append("benchmarks/killer.py", KILLER)
    commit = toy.step()
    cluster.add_workers({}, {}, nanny=True)
    command = "kbench", "run", "HEAD", "--scheduler", cluster.address
    assert "killer.track_killer: it lost 2 workers" in toy.run(*command, expect=1)
    (results,) = toy.results(commit)
    assert set(results.get_all_result_keys()) == {WORK, SIZE}
    assert None not in cases(results, WORK).values()

    toy.calls()
    (tmp_path / "mended").touch()
    assert "Resuming" in toy.run(*command)
    assert (cases(toy.results(commit)[0], "killer.track_killer"), toy.calls()) == ({(): 1}, [])


def test_a_worker_whose_machine_is_unfit_hands_its_task_on(toy, cluster, tmp_path):
    commit = toy.step()
    (full := tmp_path / "full").mkdir()
    (full / "sitecustomize.py").write_text(NO_ROOM)
    with open(tmp_path / "busy", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        cluster.add_workers({"KBENCH_LOCK": lock.name}, {"PYTHONPATH": f"{full}:{ROOT}"})
        output = toy.run("kbench", "run", "HEAD", "--scheduler", cluster.address, expect=2)
    assert "gets no task: another benchmark run has its host" in output
    assert re.search("gets no task: the disk that holds .* is full", output)
    assert not toy.results(commit)
    toy.run("kbench", "run", "HEAD", "--scheduler", cluster.address)
    assert toy.stored(commit)[0] == pytest.approx(1, rel=0.02)


def test_a_paused_worker_is_not_waited_for(toy, cluster):
    toy.step()
    cluster.add_workers({"DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE": "1e-9"})
    output = toy.run("kbench", "run", "HEAD", "--scheduler", cluster.address, expect=2)
    assert output.splitlines()[-1].endswith("start it with --memory-limit 0")


def test_a_scheduler_that_cannot_be_reached(toy, certificate):
    toy.step()
    address = f"tls://127.0.0.1:{free_port()}"
    (line,) = toy.run("kbench", "run", "--scheduler", address, expect=2).splitlines()
    assert line.startswith(f"kbench: cannot reach the scheduler at {address}: ")
    assert line.endswith(("Connection refused", "no answer"))
    assert not (toy.path / ".asv/results").exists()
