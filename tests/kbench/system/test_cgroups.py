"""The limits of a container, from made-up trees and from a real control group."""

import contextlib
import functools
import math
import os
import re
import sys
import tempfile
from pathlib import Path

import pytest

from kbench.measure import blocks
from kbench.measure.host import Conditions
from kbench.system import cgroups, cores
from kernellib.backends.native import quota
from tests.kbench.cluster.processes import wait_until
from tests.kbench.scratch import cases
from tests.kbench.toy import WORK
from tests.kernellib.processes import python

GIB = 1 << 30
VERSION_1 = "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n"
TREES = {
    "no limit": ("0::/a", {"a/cpu.max": "max 100000", "a/memory.max": "max"}, math.inf, math.inf),
    "a limit on the pod, above the container": (
        "0::/pod/one",
        {"pod/one/cpu.max": "400000 100000", "pod/cpu.max": "150000 100000"}
        | {"pod/memory.max": 4 * GIB, "pod/memory.current": 3 * GIB}
        | {"pod/memory.stat": f"anon 5\ninactive_file {GIB}\n"},
        1.5,
        2 * GIB,
    ),
    "version 1, where only the container's own group is mounted": (
        VERSION_1,
        {"cpu/cpu.cfs_quota_us": 25000, "cpu/cpu.cfs_period_us": 50000}
        | {"memory/memory.limit_in_bytes": 2 * GIB, "memory/memory.usage_in_bytes": GIB}
        | {"memory/memory.stat": "inactive_file 9\ntotal_inactive_file 0\n"},
        0.5,
        GIB,
    ),
    "version 1 with no limit": (
        VERSION_1,
        {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000},
        math.inf,
        math.inf,
    ),
}


@pytest.mark.parametrize(("listing", "files", "allowed", "free"), TREES.values(), ids=TREES)
def test_the_tracker_and_the_kernels_read_the_limits(tmp_path, listing, files, allowed, free):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert (cgroups.cpu_quota(tmp_path).cores, cgroups.free_bytes(tmp_path)) == (allowed, free)
    assert quota.cores(tmp_path) == {1.5: 2, 0.5: 1, math.inf: None}[allowed]


def test_a_system_without_control_groups_has_no_limit(tmp_path):
    assert (cgroups.cpu_quota(tmp_path), quota.cores(tmp_path)) == (cgroups.NO_QUOTA, None)


def test_a_run_takes_the_whole_cores_of_its_quota():
    assert [cores.within(8, x) for x in (math.inf, 16, 2.9, 1, 0.5)] == [8, 8, 2, 1, 0.5]


def test_no_more_processes_start_than_the_group_has_memory_for(monkeypatch):
    monkeypatch.setattr(blocks, "_free_on_the_host", lambda: 1000 * GIB)
    monkeypatch.setattr(cgroups, "free_bytes", lambda: 16 * GIB)
    assert blocks.processes_that_fit(GIB, Conditions()) == 8
    assert blocks.processes_that_fit(GIB, Conditions(share_of_host=0.1, share_of_cgroup=0.5)) == 4


@pytest.fixture
def enter_a_container(two_cores):
    """Python code that moves its process into groups below this one's, of one core and 1 GiB."""
    listing = Path("/proc/self/cgroup").read_text()
    limits = {"cpu": ("cpu.cfs_quota_us", 100_000), "memory": ("memory.limit_in_bytes", GIB)}
    with contextlib.ExitStack() as stack:
        code = "import os, pathlib\n"
        for controller, (name, limit) in limits.items():
            try:
                (own,) = re.findall(rf"[:,]{controller}(?:,\w+)?:/(.*)", listing)
                group = Path(tempfile.mkdtemp(dir=Path("/sys/fs/cgroup", controller, own)))
                stack.callback(wait_until, functools.partial(is_removed, group))
                (group / name).write_text(str(limit))
            except (OSError, ValueError):
                pytest.skip("it needs to make control groups of version 1")
            code += f"pathlib.Path('{group}/cgroup.procs').write_text(str(os.getpid()))\n"
        yield code


def is_removed(group):
    with contextlib.suppress(OSError):  # Its last process may still be ending.
        group.rmdir()
    return not group.exists()


@pytest.mark.slow
def test_a_run_in_a_container_is_filed_apart_and_finds_a_slowdown(toy, enter_a_container):
    toy.append("benchmarks/suite.py", "def track_cores(): return len(os.sched_getaffinity(0))\n")
    toy.step(), (slow := toy.step(b=1.3)), toy.step(b=1.3, size=9)
    toy.append("inside.py", f"{enter_a_container}import sys\n")
    toy.append("inside.py", f"os.execv({sys.executable!r}, [{sys.executable!r}, *sys.argv[1:]])")
    share = f"1 of {os.cpu_count()} cores"
    selection = "run", "ALL", "-b", "time_|cores"
    output = toy.run("inside", "-m", "kbench", *selection, KBENCH_SHARE="")
    assert f"This run has {share}, so its results are a series of their own" in output
    assert toy.regressions() == {(f"{WORK}('b')", slow)}
    (results,) = toy.results(slow)
    assert (results.env_vars["KBENCH_SHARE"], cases(results, "suite.track_cores")) == (
        share,
        {(): 1},
    )
    toy.run("kbench", *selection)
    assert len(toy.results(slow)) == 2


BUSY_THREADS = """
import pathlib, jax, kernellib as kl
def seconds():
    tasks = pathlib.Path("/proc/self/task").glob("*/schedstat")
    return {path: int(path.read_text().split()[0]) for path in tasks}
jax.config.update("jax_cpu_enable_async_dispatch", False)
search, x = jax.jit(lambda x: kl.argmax(x, -1)), jax.numpy.ones((4096, 4096))
search(x).block_until_ready()
before = seconds()
for _ in range(100):
    search(x).block_until_ready()
spent = [now - before.get(path, 0) for path, now in seconds().items()]
print(max(spent) / sum(spent))
"""


def test_under_a_quota_of_one_core_a_kernel_uses_one_thread(enter_a_container):
    assert float(python(enter_a_container + BUSY_THREADS).stdout) > 0.9
