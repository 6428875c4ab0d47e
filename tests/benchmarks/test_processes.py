"""Workers fork, so each scenario runs in a process in which JAX has not started."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import jax
import psutil
import pytest

from benchmarks import processes, sharding
from kbench.harness import Skip, measured_by
from kbench.harness.errors import MeasurementError

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload([__name__])


def report(parent, scenario, args):
    os.environ["KBENCH_DEVICE"] = "cpu"
    parent.send(scenario(*args))
    parent.recv()


@pytest.fixture
def in_new_process():
    """Gives a scenario's result and its process, which lives until the test ends."""
    started = []

    def run(scenario, *args):
        ours, theirs = context.Pipe()
        process = context.Process(target=report, args=(theirs, scenario, args))
        process.start()
        theirs.close()
        started.append((process, ours))
        assert ours.poll(120)
        return ours.recv(), psutil.Process(process.pid)

    yield run
    for process, _ in started:
        process.kill()
        process.join()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def sample_the_benchmark():
    return sharding.HostLocalToGlobal().sampler("time_to_completion", 2).sample()


def test_two_processes_stay_on_loopback_and_end_with_a_killed_parent(in_new_process):
    seconds, parent = in_new_process(sample_the_benchmark)
    assert seconds > 0
    children = parent.children()
    assert len(children) == 2
    sockets = [socket for child in children for socket in child.net_connections()]
    assert psutil.CONN_LISTEN in {socket.status for socket in sockets}
    assert {socket.laddr.ip.removeprefix("::ffff:") for socket in sockets} == {"127.0.0.1"}

    parent.kill()
    deadline = time.monotonic() + 60
    while any(map(is_alive, children)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not any(map(is_alive, children))


def sample_the_rank():
    def build():
        assert (jax.device_count(), jax.local_device_count()) == (8, 4)
        return measured_by(lambda: 1.0 + jax.process_index())

    del os.environ["KBENCH_DEVICE"]
    os.environ["http_proxy"] = "http://127.0.0.1:1"
    jax.config.update("jax_platforms", "cpu")
    return processes.InTwoProcesses(build, device_count=8).sample()


def test_each_process_has_half_of_the_devices_and_the_slower_counts(in_new_process):
    seconds, parent = in_new_process(sample_the_rank)
    assert seconds == 2.0
    assert len(parent.children()) == 2


def fail_beside_a_stuck_worker(how):
    def start(fails):
        if fails and how == "raises":
            raise ValueError("planted")
        if fails and how == "skips":
            raise Skip("planted")
        if fails and how == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)

    if how == "hangs":
        processes.REPLY_SECONDS = 0.05
    with pytest.raises((MeasurementError, Skip)) as caught:
        processes.Workers(start, (False,), (True,)).ask()
    return caught.value


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("raises", MeasurementError, "ValueError: planted"),
        ("skips", Skip, "planted"),
        ("crashes", MeasurementError, "died"),
        ("hangs", MeasurementError, "timed out"),
    ],
)
def test_one_failure_is_named_and_ends_every_worker(in_new_process, how, kind, words):
    error, parent = in_new_process(fail_beside_a_stuck_worker, how)
    assert isinstance(error, kind)
    assert words in str(error)
    assert parent.children() == []


def test_a_started_back_end_is_never_forked():
    jax.devices()
    with pytest.raises(MeasurementError, match="cannot survive a fork"):
        processes.Workers(print, ())


def test_a_fork_may_start_jax_by_asking_for_its_platform():
    """As a case does under asv's forkserver, where no plugin has named the device."""
    program = """
import os
from kbench.harness import devices
os.environ.pop("KBENCH_DEVICE", None)
if not os.fork():
    print(devices.platform(), len(devices.start()), flush=True)
    os._exit(0)
os.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"cpu", b"1"]
