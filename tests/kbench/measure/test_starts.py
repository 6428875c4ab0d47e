"""How often an accelerator is started. The engine and the suite are real, and the device is not."""

import collections
import contextlib
import random
import types

import pytest

from kbench.measure import case_run as history
from kbench.measure import discovery as suite
from kbench.measure import run as batches
from kbench.measure.comparison import Comparison
from kbench.measure.plans import Conditions, Plan
from kbench.measure.runner import Runner
from kbench.measure.workers import Suite, Workers
from kbench.model.arms import Arm
from kbench.project import environment
from kbench.stats.design import gate
from kbench.system.hardware import Device
from kbench.system.processes import Reply
from kbench.worker.base import NEEDS_THE_BUILD
from tests.kbench.report.store import RATIO, ROOT, discover
from tests.kbench.scratch import installed_arm

OF_THE_LIBRARY = ("kernels.", "sparse.", "overhead.", "sharded_kernels.")


class NoisyWorker:
    """So noisy that no time is ever settled early."""

    def __init__(self, arm, log):
        self.arm, self.names, self.bias = arm, set(), random.lognormvariate(0, 0.5)
        log.append(self)

    def send(self, method, name=None, *args):
        timing = {"seconds": self.bias, "calls": 1, "repeat": 1}
        values = {"open": timing, "take_sample": timing, "read": 1, "tear_down": 1, "startup": 9.0}
        self.reply = Reply("ok", values.get(method, 0))
        if method == "programs":
            self.reply = Reply("ok", ({}, [(f"{self.arm.title}{x}", False) for x in name]))
        elif method in ("open", "read"):
            self.names.add(name)
            if self.arm.withheld and name.startswith(OF_THE_LIBRARY[1:]):
                self.reply = Reply(NEEDS_THE_BUILD, name)

    def receive(self, timeout):
        return self.reply

    def ask(self, timeout, *request):
        self.send(*request)
        return self.reply

    def output(self):
        return ""

    def close(self):
        pass


def cases_on(platform, monkeypatch, patterns=None):
    monkeypatch.setattr(environment, "device", lambda: Device(platform))
    conf = types.SimpleNamespace(benchmark_dir=ROOT / "benchmarks")
    cases = suite.Selection(conf, discover().values(), patterns).cases()
    return [case for case in cases if not case.missing_hardware(platform)]


@pytest.fixture
def arms(tmp_path):
    for name in "ab":
        (tmp_path / name / "library").mkdir(parents=True)
    return [Arm(name, "python", {}, name, tmp_path / name) for name in "ab"]


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_a_commit_and_its_control_start_the_device_at_most_sixty_times(platform, arms, monkeypatch):
    cases, started = cases_on(platform, monkeypatch), []
    runner = Runner.on(platform, lambda arm, *_: NoisyWorker(arm, started))
    terms, stored = Conditions(runner, 0, True, 0), 0
    for batch in runner.batches(cases):
        plans = [Plan(x, arms, x.operands(discover(), platform)) for x in batch]
        stored += sum(len(found) for _, found in history.measure(plans, terms))
    assert stored == len(cases) > 1000
    # On a machine of under eight devices these two start no back end.
    spared = ("overhead.Import.", "sharding.HostLocalToGlobal.")
    starts = sum(not any(name.startswith(spared) for name in x.names) for x in started)
    assert starts + 2 * batches.MOST_EXPLAINED_ON_A_DEVICE <= 60


def test_ratios_divide_device_times_and_peaks_must_be_asked_for(monkeypatch):
    cases = cases_on("gpu", monkeypatch)
    ratio = next(case for case in cases if case.benchmark == RATIO)
    assert {x.benchmark.split(".")[-1] for x in ratio.operands(discover(), "gpu")} == {
        "time_on_device"
    }
    assert not any(case.is_a_peak for case in cases)
    asked = collections.Counter(x.is_a_peak for x in cases_on("gpu", monkeypatch, ["Rope.*peak"]))
    assert list(asked) == [True]


def test_a_comparison_is_not_charged_for_starting(arms, monkeypatch):
    clock, started = types.SimpleNamespace(now=0.0), []

    def start(arm, number, cases):
        clock.now += 4.5  # Both sides start at once, in the 9 s that they report.
        return NoisyWorker(arm, started)

    monkeypatch.setattr("kbench.measure.comparison.monotonic", lambda: clock.now)
    cases = cases_on("gpu", monkeypatch, ["TinyCall.time_eager"])[:1]
    comparison = Comparison(arms, gate(0.05, 1), deduplicate=False)
    assert len(comparison.run(Runner.on("gpu", start), cases, seconds=5)[0].pairs) >= 4


@pytest.mark.slow
def test_real_workers_serve_several_families_in_turn(tmp_path, monkeypatch):
    """With the CPU in the place of a device that is slow to start."""
    patterns = ["TinyCall.*'arg", r"Argmax.time_to_completion\('vocabulary_f.*'xla", "DevicePut"]
    cases, started = cases_on("cpu", monkeypatch, patterns), []
    conf = types.SimpleNamespace(
        launch_method=None, benchmark_dir=ROOT / "benchmarks", env_dir=tmp_path
    )
    arms = [installed_arm(name, tmp_path) for name in "ab"]
    with contextlib.closing(Workers(Suite.of(conf))) as workers:
        runner = Runner(lambda *x: started.append(x) or workers.start(*x), False, True, True)
        (batch,), terms = runner.batches(cases), Conditions(runner, 0, True, 0)
        plans = [Plan(case, arms) for case in batch]
        found = {k: x for _, each in history.measure(plans, terms) for k, x in each.items()}
    assert all(x.value > 0 for results in found.values() for x in results.values())
    shared = {case.benchmark.split(".")[0] for case, x in found.items() if x[arms[0]].record.shared}
    assert (len(found), "dispatch" in shared, "overhead" in shared) == (7, True, False)
    assert len(started) <= 7
