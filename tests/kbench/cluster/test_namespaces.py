"""A cluster whose machines have networks of their own, and no folder in common.

The scheduler has a link to the client and to each worker, and forwards nothing between them.
"""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys

import pytest

from tests.kbench.cluster.processes import wait_until
from tests.kbench.scratch import ROOT

pytestmark = pytest.mark.slow

HEAD = "10.9.0.1"
ADDRESS = f"tls://{HEAD}:8786"
QUIET = "--no-dashboard --dashboard-address=127.0.0.1:0"
DASK = f"{shlex.quote(sys.executable)} -m dask"


class Machine:
    """A process that holds namespaces, in which commands can run."""

    def __init__(self, stack, folder, variables):
        self._stack, self.folder = stack, folder
        folder.mkdir()
        self._variables = variables | {"PYTHONPATH": str(ROOT)}
        self._variables["DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP"] = "11s"  # The least that it takes.
        holding = ["unshare", "--net", "--mount", "sh", "-c", "echo; exec sleep 3600"]
        holder = self._started(holding, stdout=subprocess.PIPE)
        holder.stdout.readline()
        self.pid = holder.pid
        self.do("ip link set lo up")

    def _started(self, command, **options):
        process = subprocess.Popen(command, start_new_session=True, **options)
        self._stack.enter_context(process)
        self._stack.callback(self._end, process)
        return process

    def _end(self, process):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def start(self, script, **variables):
        entering = ["nsenter", f"--target={self.pid}", "--net", "--mount", f"--wd={self.folder}"]
        with (self.folder / "log").open("a") as log:
            streams = {"stdout": log, "stderr": log, "env": self._variables | variables}
            return self._started([*entering, "sh", "-ec", script], **streams)

    def do(self, script):
        assert self.start(script).wait() == 0, self.log

    @property
    def log(self):
        return (self.folder / "log").read_text()


@pytest.fixture
def machines(toy, tmp_path, two_cores, certificate):
    """The scheduler's, the client's and two workers'. Each of the last three is on `linkN`."""
    probe = ["unshare", "--net", "--mount", "ip", "link", "add", "type", "veth"]
    if subprocess.run(["env", *probe], capture_output=True).returncode:
        pytest.skip("this user cannot make network namespaces")
    with contextlib.ExitStack() as stack:
        head, *others = (Machine(stack, tmp_path / f"host{n}", toy.environ()) for n in range(4))
        head.do(f"ip address add {HEAD} dev lo; echo 0 >/proc/sys/net/ipv4/ip_forward")
        for number, other in enumerate(others, 1):
            link, near = f"link{number}", f"10.9.{number}.1"
            head.do(f"ip link add name {link} type veth peer name cable netns {other.pid}")
            head.do(f"ip address add {near}/24 dev {link}; ip link set {link} up")
            other.do(f"ip address add 10.9.{number}.2/24 dev cable; ip link set cable up")
            other.do(f"ip route add default via {near}")
        head.start(f"exec {DASK} scheduler --host={ADDRESS} {QUIET}")
        wait_until(lambda: "Scheduler at" in head.log)
        yield head, *others


def add_worker(machine, toy, **variables):
    for folder in (toy.path, toy.shared / "env"):
        folder.mkdir(exist_ok=True)
        machine.do(f"mount -t tmpfs none {shlex.quote(str(folder))}")
    worker = f"{DASK} worker {ADDRESS} --nthreads=1 --no-nanny {QUIET}"
    machine.start(f"exec {worker}", TMPDIR=str(machine.folder), **variables)


def start_run(client, toy):
    toy.run("kbench", "list")  # It makes the environment, while a package index can be reached.
    command = f"{shlex.quote(sys.executable)} -m kbench run ALL --scheduler {ADDRESS}"
    return client.start(f"cd {shlex.quote(str(toy.path))}; exec {command}")


def test_a_task_whose_link_is_cut_runs_on_a_worker_that_never_reached_the_first(toy, machines):
    head, client, doomed, other = machines
    toy.step()
    slow = toy.step(b=1.5)
    add_worker(doomed, toy, HANG="a")
    wait_until(lambda: "Registered to" in doomed.log)
    run = start_run(client, toy)
    wait_until(lambda: any(kind == "a" for kind, *_ in toy.calls()))
    add_worker(other, toy)
    head.do("ip link set link2 down")
    assert run.wait(300) == 0, client.log
    assert re.search(r"Lost the worker at tls://10\.9\.2\.2:\d+ in .*it runs again", client.log)
    assert [toy.stored(slow, kind)[0] for kind in "ab"] == pytest.approx([1, 1.5], rel=0.02)


def test_workers_that_cannot_reach_each_other_both_work_until_the_client_is_cut_off(toy, machines):
    head, client, *workers = machines
    toy.append("benchmarks/suite.py", "class Other(Work):\n    params = [['a']]\n")
    toy.step()
    for worker in workers:
        add_worker(worker, toy, HANG="a")
    wait_until(lambda: all("Registered to" in worker.log for worker in workers))
    run, hanging = start_run(client, toy), set()
    wait_until(lambda: hanging.update(x for x in toy.calls() if x[0] == "a") or len(hanging) > 1)
    head.do("ip link set link1 down")
    assert run.wait(300) == 2, client.log
    assert client.log.splitlines()[-1].startswith("kbench: lost the scheduler")
    assert not re.search("Traceback|Exception", client.log), client.log
