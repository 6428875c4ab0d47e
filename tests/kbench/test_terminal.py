"""What a user reads while waiting, and when something is wrong."""

import threading

import pytest
from asv.console import log

from kbench import cli, plugin
from kbench.errors import KbenchError
from kbench.measure.events import Deduplicated, Measuring, Planned
from kbench.project import environment
from kbench.project.build_steps import build_cause
from kbench.project.settings import DATA_CACHE, Settings
from kbench.report import heartbeat, progress
from tests.kbench.life.world import World
from tests.kbench.scratch import git
from tests.kbench.stand_in import project_of

WORKLOADS = """
[double.small]
size = 8

[double.huge]
size = 16
large = true
"""
KERNELS = """
import jax
from kbench.harness import KernelBenchmark, Workload

class DoubleWorkload(Workload):
    op, implementations = "double", {"sum": None}
    size: int

    def arguments(self): return (jax.ShapeDtypeStruct((self.size,), "float32"),)
    def kernel(self, x, **options): return x + x
    def baseline(self, x): return 2 * x
    def reference(self, x): return 2 * x
    def flops(self): return self.size

class Double(KernelBenchmark):
    workload_type = DoubleWorkload
"""


@pytest.mark.slow
def test_a_large_case_is_listed_and_run_only_if_it_is_named_in_full(scratch):
    git(scratch.path, "clean", "-fdq", "benchmarks")
    for name, text in {"__init__.py": "", "ops.py": KERNELS, "workloads.toml": WORKLOADS}.items():
        scratch.append(f"benchmarks/{name}", text)
    scratch.commit("First")
    flags = "-E", "existing", "-b", "track_call_bytes.*sum"
    listed = scratch.run("kbench", "list", *flags)
    assert ("'small@" in listed, "'huge@" in listed) == (True, False)
    assert "Left out 1 case: a large case" in listed
    everything = scratch.run("kbench", "list", *flags, KBENCH_LARGE=1)
    (name,) = (line for line in everything.splitlines() if "'huge@" in line)
    assert f"{name}  64" in scratch.run_here("-b", name)
    assert "Every case was skipped" in scratch.run_here("-b", name, "--dry-run", KBENCH_LARGE=0)
    assert "named like double.small" in scratch.run("kbench", "peers", "-b", "nothing", expect=2)


def test_asv_says_why_it_has_no_environment(monkeypatch):
    plugin.setup()
    monkeypatch.setattr(log, "warning", (said := []).append)
    with pytest.raises(KbenchError, match="asv has no environment"):
        environment.first_environment(project_of(environment_type="nonesuch"), None)
    assert "Unknown environment type 'nonesuch'" in said[0]


@pytest.mark.parametrize(
    "output",
    [
        f"{'/a/long/folder' * 40}/native.cc:3: error: 'size' was not declared",
        "Traceback:\n  RuntimeError: cannot build it:\n\n    'size' was not declared\nnote: no pip",
    ],
)
def test_a_builds_error_keeps_its_reason(output):
    assert build_cause(output, Settings()).endswith("'size' was not declared")


def test_a_long_case_is_not_silent(monkeypatch):
    has_spoken, lines = threading.Event(), []

    def events():
        yield from (Planned({}, []), Deduplicated({}, True), Measuring("the whole model"))
        lines.clear()
        has_spoken.clear()
        assert has_spoken.wait(60)

    monkeypatch.setattr(heartbeat, "QUIET_SECONDS", 0.02)
    monkeypatch.setattr(progress.log, "info", lambda line: [lines.append(line), has_spoken.set()])
    progress.Progress(Settings(), False).follow(events(), "py3.11")
    assert lines[0].endswith("] still measuring the whole model")


def test_set_up_lines_shorten_the_environments_name(monkeypatch):
    plugin.setup()
    monkeypatch.setattr(log._logger, "info", (lines := []).append)
    name = "virtualenv-py3.11-jax0.10.2-KBENCH_DEVICEcpu-KBENCH_SETTINGS63880d63-OMP_NUM_THREADS1"
    for line in (f"Building 12345678 <main> for {name}", f"Measuring 2 commits, in {name}"):
        log.info(line)
    assert lines == [
        "Building 12345678 <main> for virtualenv-py3.11-jax0.10.2-…",
        f"Measuring 2 commits, in {name}",
    ]


def test_a_run_that_was_stopped_after_its_last_result_starts_no_worker(tmp_path):
    world = World(tmp_path, seed=0)
    for raises in (False, False, True):
        world.commit(seconds=1.0, items=1, raises=raises)
    assert world.run(world.commits)
    world._clock -= 3600  # The same run goes on.
    assert world.run(world.commits, killed_after=0, resumes=True)


def test_a_run_leaves_nothing_beside_the_configuration(tmp_path, monkeypatch):
    world = World(tmp_path, seed=0)
    world.commit(seconds=1.0, items=1)
    monkeypatch.setenv("KBENCH_LOCK", str(tmp_path / "env/lock"))
    monkeypatch.delenv(DATA_CACHE, raising=False)
    (tmp_path / "env").mkdir()
    config = tmp_path / "asv.conf.json"
    config.write_text(config.read_text().replace("{", '{"environment_type": "virtualenv", ', 1))
    git(tmp_path, "commit", "--quiet", "--all", "--message", "Name the environments")
    with world._command() as project:
        monkeypatch.setattr("kbench.commands.run.measure_range", interrupt)
        assert cli.main(["run", "HEAD^!"]) == cli.INTERRUPTED
    assert len(list(tmp_path.glob("env/unfinished/*"))) == 1
    assert git(tmp_path, "status", "--porcelain") == ""
    assert project.settings.get(DATA_CACHE) == str(tmp_path / "env/data")


def interrupt(*_):
    raise KeyboardInterrupt
