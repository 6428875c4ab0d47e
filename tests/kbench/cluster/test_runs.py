"""Runs on a cluster give what one machine gives."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import urllib.error
import urllib.request

import psutil
import pytest

from kbench.system import cores
from tests.kbench.cluster.processes import Cluster, measuring_in, wait_until
from tests.kbench.scratch import ROOT, cases
from tests.kbench.toy import SIZE, WORK

pytestmark = pytest.mark.slow

WHERE = """
import json, os, pathlib, subprocess, sys
import toy

def track_where():
    checkout = pathlib.Path(os.environ["ASV_ENV_DIR"], "project")
    child = subprocess.check_output(["python", "-c", "import toy; print(toy.__file__)"], text=True)
    seen = {"paths": [__file__, toy.__file__, sys.prefix, child.strip(), str(checkout)]}
    seen |= {"cores": sorted(os.sched_getaffinity(0)), "variables": dict(os.environ)}
    pathlib.Path(os.environ["EVENTS"]).with_name(f"seen{os.getpid()}").write_text(json.dumps(seen))
    return len((checkout / "README").read_text())
"""


def test_two_workers_give_one_machines_verdicts(toy, two_cores):
    toy.step(), toy.step(a=1.001), (slow := toy.step(b=1.3)), toy.step(b=1.3, size=9)
    expected = {(f"{WORK}('b')", slow)}
    for flags in ([], ["--workers=2"]):
        output = toy.run("kbench", "run", "ALL", "-b", "time_", *flags)
        assert re.search(rf"{slow[:8]} a=1.0 b=1.3: 1 worse, 0 better", output)
        assert toy.regressions() == expected
        assert toy.marks("HEAD~2", "HEAD~1") == {f"{WORK}('b')": "+"}
        assert toy.marks("HEAD~3", "HEAD~2") == toy.marks("HEAD~1", "HEAD") == {}
        assert toy.stored(slow, "b")[0] == pytest.approx(1.3, rel=0.02)
        share = toy.results(slow)[0].env_vars.get("KBENCH_SHARE")
        shutil.rmtree(toy.path / ".asv/results")
    assert re.fullmatch(rf"\d+ of {os.cpu_count()} cores", share)
    assert re.search(r"\[#{5}\.{5}  50%, \d+ s left, 2 workers\]", output)
    assert re.search(r"^ +512 +\d", toy.run("kbench", "plan"), re.MULTILINE)


def test_a_part_of_a_host_is_a_series_of_its_own(toy, two_cores):
    commit = toy.step()
    for workers in ("", "1", "2"):
        toy.run("asv", "run", "HEAD", "-b", "track_", KBENCH_WORKERS=workers)
    shares = sorted(x.env_vars.get("KBENCH_SHARE", "") for x in toy.results(commit))
    is_whole = not cores.share()
    assert (len(shares), shares[0] == "") == (2 if is_whole else 3, True)


def test_workers_get_all_that_they_need_and_no_secret(toy, cluster, tmp_path):
    toy.append("benchmarks/where.py", WHERE)
    config = json.loads((toy.path / "asv.conf.json").read_text())
    config["matrix"] = {"env_nobuild": {"FLAVOUR": ["mild"]}}
    (toy.path / "asv.conf.json").write_text(json.dumps(config))
    commits = toy.step(), toy.step(a=2), toy.step(a=2)
    cluster.add_workers({}, {}, nanny=True)
    shell = {"KBENCH_SCHEDULER": cluster.address, "TOKEN": "secret", "TOY_MODE": "fast"}
    toy.run("asv", "run", "HEAD~1", FLAVOUR="mild", **shell)
    toy.run("asv", "run", "HEAD^!", FLAVOUR="mild", LOAD=5, **shell)

    lengths = [cases(toy.results(x)[0], "where.track_where")[()] for x in commits]
    assert lengths == [6, 12, 18]
    assert toy.results(commits[0])[0].params["machine"].startswith("pool-")
    assert toy.stored(commits[2])[2].origin == toy.stored(commits[0])[2].origin
    assert toy.marks("HEAD~2", "HEAD")[f"{WORK}('a')"] == "+"
    for seen in (json.loads(path.read_text()) for path in [*tmp_path.glob("seen*")] or [None]):
        assert all(path.startswith(str(cluster.folder / "worker ")) for path in seen["paths"])
        assert len(seen["cores"]) == len(os.sched_getaffinity(0)) // 2
        assert seen["variables"].items() >= {"FLAVOUR": "mild", "TOY_MODE": "fast"}.items()
        assert not seen["variables"].keys() & {"TOKEN", "OMP_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_"}
    assert not measuring_in(cluster.folder)
    assert not list(cluster.folder.rglob("kbench-*"))


def test_a_failure_for_want_of_an_ignored_file_says_so(toy, cluster):
    toy.append(".gitignore", ".env\n")
    toy.append("benchmarks/.env", "TOKEN=secret")
    reads = "def track_it(): return len(open(__file__.replace('reads.py', '.env')).read())"
    toy.append("benchmarks/reads.py", reads)
    toy.step()
    cluster.add_workers({})
    output = toy.start("asv", "run", "HEAD", "-b", "track_it", KBENCH_SCHEDULER=cluster.address)
    printed, _ = output.communicate()
    assert "Workers do not get what git ignores: benchmarks/.env;" in printed
    assert ".env was not sent to the worker, since git ignores it" in printed


def test_a_control_is_timed_beside_its_commits(toy, cluster):
    """The workers' speeds differ, and change between the runs."""
    toy.step()
    (first,) = cluster.add_workers({"LOAD": "1"})
    toy.run("kbench", "run", "HEAD", "--scheduler", cluster.address)
    first.terminate(), first.wait()
    cluster.add_workers({"LOAD": "3"})
    commit = toy.step(b=1.5)
    toy.run("kbench", "run", "HEAD^!", "--scheduler", cluster.address)
    assert [toy.stored(commit, x)[0] for x in "ab"] == pytest.approx([1, 1.5], rel=0.02)


def test_compare_and_blame_on_workers(toy, cluster):
    good, _, slow, _ = toy.step(), toy.step(a=1.001), toy.step(b=1.5), toy.step(a=0.999, b=1.5)
    cluster.add_workers({}, {})
    flags = "--scheduler", cluster.address, "--json=../found.json"
    assert "2 workers: " in toy.run("kbench", "compare", good, "HEAD", *flags, expect=1)
    found = json.loads((toy.path.parent / "found.json").read_text())["results"]
    assert [(x["verdict"], x["params"]) for x in found if x["verdict"] != "same"] == [
        ("slower", {"kind": "b"})
    ]
    assert ", 2 workers] Screening" in toy.run("kbench", "blame", good, "HEAD", *flags, expect=1)
    (culprit,) = json.loads((toy.path.parent / "found.json").read_text())["culprits"]
    assert (culprit["at"], culprit["params"]) == (slow, {"kind": "b"})


def test_a_worker_with_another_jax_gets_no_task(scratch, tmp_path, two_cores, certificate):
    scratch.commit("Good")
    plant = "import jax; _argmax = argmax\n"
    plant += (
        "def argmax(x, axis, **options): return _argmax(jax.lax.sort(x) * 0 + x, axis, **options)"
    )
    slow = scratch.commit("Sort", plant)
    (about := tmp_path / "other/jax-0.9.9.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Name: jax\nVersion: 0.9.9\n")
    case = r"Argmax.time_to_completion\('vocabulary_f32@.*'xla'"
    with contextlib.closing(Cluster(tmp_path / "cluster", scratch.environ())) as cluster:
        cluster.start()
        lock = tmp_path / "taken with the first task"
        cluster.add_workers({"PYTHONPATH": f"{about.parent}:{ROOT}", "KBENCH_LOCK": str(lock)})
        command = "kbench", "run", "ALL", "-b", case, "--scheduler", cluster.address
        named = r"tls://127.0.0.1:\d+:? (gets no task: )?it has jax 0.9.9 in the place of 0\.1"
        assert re.search(f"no worker can take a task.*{named}", scratch.run(*command, expect=2))
        cluster.add_workers({})
        output = scratch.run(*command)
    assert re.search(named, output)
    assert (", 1 worker]" in output, lock.exists()) == (True, False)
    assert re.search(rf"{slow[:8]} Sort: 1 worse.*added sort", output, re.DOTALL)


def test_a_worker_with_other_settings_gets_no_task(toy, cluster):
    commit = toy.step()
    cluster.add_workers({"XLA_FLAGS": "--fast"}, {"LOAD": "2"})
    output = toy.run("asv", "run", "HEAD", KBENCH_SCHEDULER=cluster.address)
    assert "gets no task: it has the setting XLA_FLAGS --fast in the place of (none)" in output
    assert toy.stored(commit)[0] == pytest.approx(2, rel=0.02)


@pytest.fixture
def documented(tmp_path):
    """The blocks of docs/cluster.md, and the variables of one who has made its certificate."""
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/cluster.md").read_text(), re.DOTALL)
    (home := tmp_path / "home").mkdir()
    subprocess.run(["sh", "-ec", blocks[1]], env=os.environ | {"HOME": str(home)}, check=True)
    return blocks, {"DASK_CONFIG": home / ".config/dask"}


def test_the_documented_tls(toy, tmp_path, documented):
    toy.step()
    _, variables = documented
    with contextlib.closing(Cluster(tmp_path / "tls", toy.environ(**variables))) as cluster:
        cluster.start()
        cluster.add_workers({})
        command = "kbench", "run", "HEAD", "-b", "track_", "--scheduler", cluster.address
        assert "needs certificates" in toy.run(*command, expect=2)
        assert "Nothing failed" in toy.run(*command, **variables)


def test_the_documented_slurm_recipe_outlives_a_job(toy, tmp_path, documented):
    """`sbatch` is a stand-in that starts the job here. The first job's walltime ends in a task."""
    commit, (blocks, variables) = toy.step(), documented
    (tools := tmp_path / "tools").mkdir()
    job = 'setsid sh -c "sleep 2; exec bash $0.job" >"$0.log" 2>&1 &'
    first = '[ -e "$0.job" ] || export HANG=a'
    for name, text in {
        "sbatch": f'{first}\ncp "$1" "$0.job"\n{job}\necho $! | tee -a "$0.jobs"',
        "scancel": "kill -9 -$1; true",
    }.items():
        (tools / name).write_text(f"#!/bin/sh\n{text}\n")
        (tools / name).chmod(0o755)
    (tools / "recipe.py").write_text(blocks[3])
    on_loopback = {"DASK_JOBQUEUE__SLURM__INTERFACE": "lo", "JOBS": 1, "PYTHONPATH": ROOT}
    on_loopback["DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT"] = "1s"
    shell = toy.environ(**variables, **on_loopback, GPU=1)
    shell["PATH"] = f"{tools}:{shell['PATH']}"
    command = [sys.executable, tools / "recipe.py", "run", "HEAD"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=toy.path, env=shell, **streams) as run:
        try:
            wait_until(lambda: any(kind == "a" for kind, *_ in toy.calls()))
            os.killpg(int((tools / "sbatch.jobs").read_text()), signal.SIGKILL)
            output, _ = run.communicate(timeout=300)
        finally:
            run.send_signal(signal.SIGINT)
    assert (run.returncode, "it runs again" in output) == (0, True), output
    script = (tools / "sbatch.job").read_text()
    assert "tls://127.0.0.1" in script
    assert ("#SBATCH --gpus=1" in script, "--exclusive" in script) == (True, False)
    assert re.findall(r"--memory-limit (\S+)", script)[-1] == "0"
    assert toy.stored(commit)[0] == pytest.approx(1, rel=0.02)


ADAPTIVE = """
import subprocess, sys
from distributed import LocalCluster, Security

if __name__ == "__main__":
    places = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "security": Security()}
    with LocalCluster(n_workers=0, threads_per_worker=1, **places) as cluster:
        cluster.adapt(minimum=0, maximum=1, wait_count=30)
        command = ["kbench", "run", "HEAD", "-btrack_", "--scheduler", cluster.scheduler_address]
        sys.exit(subprocess.run(command).returncode)
"""


def test_an_adaptive_cluster_starts_a_worker(toy, tmp_path, certificate):
    commit = toy.step()
    (tmp_path / "adaptive.py").write_text(ADAPTIVE)
    command = [sys.executable, tmp_path / "adaptive.py"]
    subprocess.run(command, cwd=toy.path, env=toy.environ(), check=True, timeout=300)
    assert cases(toy.results(commit)[0], SIZE) == {(): 8}


def test_a_local_cluster_shuts_others_out(toy, two_cores):
    toy.step()
    run = toy.start("kbench", "run", "HEAD", "--workers=2", HANG="a")
    try:
        wait_until(toy.calls)
        family = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
        ports = set()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                ports |= {x.laddr for x in process.net_connections() if x.status == "LISTEN"}
        assert {host for host, _ in ports} == {"127.0.0.1"}
        kinds = [what_answers(port) for _, port in ports]
        assert (kinds.count("refusal"), set(kinds)) == (5, {"refusal", "empty site"})
    finally:
        run.terminate()
        run.communicate()


def what_answers(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError):
        paths = json.load(direct.open(f"http://127.0.0.1:{port}/sitemap.json", timeout=9))["paths"]
        return "empty site" if set(paths) <= {"/sitemap.json", "/statics/(.*)"} else repr(paths)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        with context.wrap_socket(socket.create_connection(("127.0.0.1", port), 9)) as connection:
            return "a greeting" if connection.recv(1) else "refusal"
    except (ssl.SSLError, ConnectionError):
        return "refusal"
