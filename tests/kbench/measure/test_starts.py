"""How often an accelerator is started. The engine and the suite are real, and the device is not."""

import collections
import random
import types

import pytest

from kbench.measure import run
from kbench.measure.causes.largest_steps import MOST_EXPLAINED_ON_A_DEVICE
from kbench.measure.comparison import Comparison
from kbench.measure.plans import Plan, Terms
from kbench.measure.runner import LocalRunner
from kbench.measure.survey import Survey
from kbench.model.arms import Arm
from kbench.model.endings import NEEDS_THE_BUILD, Ending
from kbench.project.project import Project
from kbench.project.selection import Selection
from kbench.stats.design import gate
from kbench.system.hardware import Device
from kbench.worker.protocol import Opened, Sampled, Use, Watched, WatchedCase
from tests.kbench.report.store import RATIO, ROOT, TIME, discover
from tests.kbench.scratch import installed_arm
from tests.kbench.stand_in import (
    StandInWorker,
    experiment_on,
    host_of,
    measured,
    project_of,
    workers_of,
)

OF_THE_LIBRARY = ("kernels.", "sparse.", "overhead.", "sharded_kernels.")


class NoisyWorker(StandInWorker):
    """So noisy that no time is ever settled early."""

    def __init__(self, arm, log):
        self.arm, self.names, self.bias = arm, set(), random.lognormvariate(0, 0.5)
        log.append(self)

    def _unless_withheld(self, case, answer):
        self.names.add(case.benchmark)
        is_refused = self.arm.withheld and case.benchmark.startswith(OF_THE_LIBRARY[1:])
        return Ending(NEEDS_THE_BUILD, case.benchmark) if is_refused else answer

    def open(self, case):
        return self._unless_withheld(case, Opened(self.bias, repeat=1))

    def read(self, case):
        return self._unless_withheld(case, 1)

    def take_sample(self, case, turn):
        return Sampled(self.bias, calls=1)

    def watch(self, cases, are_programs):
        use = Use({}, frozenset(), "")
        programs = [WatchedCase(use, f"{self.arm.title}{case}") for case in cases]
        return Watched(programs, {}, {}, use, frozenset(), [])

    def startup_seconds(self):
        return 9.0


def cases_on(platform, monkeypatch, patterns=None):
    monkeypatch.setattr(Project, "device", lambda _: Device(platform))
    project = project_of(benchmark_dir=ROOT / "benchmarks")
    cases = Selection(project, discover().values(), patterns).cases()
    return [case for case in cases if not case.missing_hardware(platform)]


@pytest.fixture
def arms(tmp_path):
    for name in "ab":
        (tmp_path / name / "library").mkdir(parents=True)
        (tmp_path / name / "library/data").write_text(name)
    return [Arm(name, "python", {}, name, tmp_path / name) for name in "ab"]


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_a_commit_and_its_control_start_the_device_at_most_sixty_times(platform, arms, monkeypatch):
    cases, started = cases_on(platform, monkeypatch), []
    host, stored = host_of(lambda arm, *_: NoisyWorker(arm, started), platform), 0
    for batch in LocalRunner(host).batches(cases):
        plans = [Plan(x, arms, x.operands(discover(), platform)) for x in batch]
        stored += len(measured(plans, host))
    assert stored == len(cases) > 1000
    # On a machine of under eight devices these two start no back end.
    spared = ("overhead.Import.", "sharding.HostLocalToGlobal.")
    starts = sum(not any(name.startswith(spared) for name in x.names) for x in started)
    assert starts + 2 * MOST_EXPLAINED_ON_A_DEVICE <= 60


def test_two_workloads_with_one_program_are_no_twins(arms, monkeypatch):
    """They share a batch on an accelerator, and have other inputs."""

    class OneProgram(NoisyWorker):
        def watch(self, cases, are_programs):
            use = Use({}, frozenset(), "")
            return Watched([WatchedCase(use, "a") for _ in cases], {}, {}, use, frozenset(), [])

    cases = cases_on("gpu", monkeypatch, ["Argmax.time_to_completion.*'(xla|default)'"])
    host = host_of(lambda arm, *_: OneProgram(arm, []), "gpu")
    experiment = experiment_on(host, dict.fromkeys(cases, arms))
    assert len({experiment.twin(case) for case in cases}) == len(cases) / 2 > 1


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
    assert (
        len(comparison.changes(LocalRunner(host_of(start, "gpu")), cases, seconds=5)[0].pairs) >= 4
    )


@pytest.mark.slow
def test_real_workers_serve_several_families_in_turn(tmp_path, monkeypatch):
    """With the CPU in the place of a device that is slow to start."""
    patterns = ["TinyCall.*'arg", r"Argmax.time_to_completion\('vocabulary_f.*'xla", "DevicePut"]
    cases, started = cases_on("cpu", monkeypatch, patterns), []
    project = project_of(benchmark_dir=ROOT / "benchmarks", env_dir=tmp_path)
    arms = [installed_arm(name, tmp_path) for name in "ab"]
    with workers_of(project) as workers:
        host = host_of(lambda *x: started.append(x) or workers.start(*x), "gpu", quick=True)
        (batch,) = LocalRunner(host).batches(cases)
        found = measured([Plan(case, arms) for case in batch], host)
    assert all(x.value > 0 for results in found.values() for x in results.values())
    shared = {case.benchmark.split(".")[0] for case, x in found.items() if x[arms[0]].record.shared}
    assert (len(found), "dispatch" in shared, "overhead" in shared) == (7, True, False)
    assert len(started) <= 7


@pytest.mark.parametrize(("platform", "tasks"), [("cpu", 3), ("gpu", 1)])
def test_a_cluster_divides_a_family_unless_that_starts_a_device(platform, tasks, monkeypatch):
    plans = [Plan(case, []) for case in cases_on(platform, monkeypatch, ["Argmax.*'rows_f32"])]
    runner = types.SimpleNamespace(width=2, conditions=host_of(None, platform).conditions)
    divided = list(run.tasks_of(plans, Terms(0), Survey(), runner))
    assert len({task.name for task in divided}) == tasks
    assert sum(len(task.cases) for task in divided) == len(plans)
    with_the_ratios = next(x for x in divided if any(y.benchmark == RATIO for y in x.cases))
    assert any(case.benchmark == TIME for case in with_the_ratios.cases)
