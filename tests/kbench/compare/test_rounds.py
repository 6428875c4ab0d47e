"""Real servers and forks over a small suite. Its samplers report numbers, so nothing is timed."""

import itertools
import json
import os
import subprocess
import sys

import pytest

from kbench.measure.comparison import Comparison, left_out
from kbench.measure.runner import LocalRunner
from kbench.model.arms import Arm
from kbench.project.selection import Selection
from kbench.stats.design import gate
from tests.kbench.report.store import DISCOVER
from tests.kbench.stand_in import host_of, project_of, workers_of

SUITE = """
import json, os, signal, time
import sys, types
sys.modules["kbench.harness.library"] = types.SimpleNamespace(import_libraries=bool)  # No JAX.
SERVER = os.getpid()
SIDE = None

def side():
    global SIDE
    SIDE = os.environ["_".join(["ASV", "COMMIT"])]  # Spelt out, the server would not import this.
    if SIDE in os.environ.get("NO_IMPORT", ""):
        raise ImportError("no library today")
    return SIDE

def note(event):
    with open(os.environ["EVENTS"], "a") as file:
        print(json.dumps([event, side(), SERVER, os.getpid(), hash("seed")]), file=file)

def earlier_processes():
    with open(os.environ["EVENTS"]) as file:
        return len({e[3] for e in map(json.loads, file) if e[1] == SIDE} - {os.getpid()})

class Sampled:
    params, param_names, repeat, timeout = [[
        "steady", "slower", "faster", "noisy", "biased", "new", "raises", "crashes", "hangs",
        "broken", "mended", "new_and_broken", "poisons", "poisoned",
    ]], ["implementation"], 6, 30

    def time_it(self, name): pass
    time_it.harness = dict(order=0, shared_axes=["implementation"])
    def device_count(self, name): return 0
    def before_case(self, series, name): pass
    def teardown(self, name): note("teardown")

    def timed_sampler(self, series, name):
        self.name = name
        note("open " + name)
        if SIDE == "A" and name.startswith("new"):
            raise NotImplementedError("not in this commit")
        if name == "broken" or (SIDE, name) == ("A", "mended"):
            raise ValueError("wrong result")
        if name.startswith("poison"):
            assert not os.environ.get("POISON")
            os.environ["POISON"] = SIDE if SIDE == "B" else ""
        self.round = earlier_processes()
        return self

    def sample(self):
        note("sample")
        if SIDE == "A":
            return 1.0
        if self.name in ("raises", "new_and_broken"):
            raise ValueError("wrong result")
        if self.name == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.name == "hangs":
            time.sleep(600)
        swing = (-1) ** self.round
        ratios = dict(slower=1.2, faster=0.5, noisy=1 + 0.02 * swing, biased=1.3**swing)
        return ratios.get(self.name, 1.0)

def track_bytes(): return {"A": 100, "B": 200}[side()]
def track_collectives(): return 0
def track_quotient(): return 1
def track_nothing(): return float("nan")
track_bytes.unit, track_quotient.unit = "bytes", "ratio"
track_quotient.quotient = {"of": "track_bytes"}

class Plain:
    clock = 0
    def setup_cache(self): return 2
    def setup(self, cache): self.step = cache if side() == "B" else 1
    def timer(self): return self.clock
    def time_it(self, cache): self.clock += self.step
"""


@pytest.fixture
def compare(tmp_path, monkeypatch):
    suite, events = tmp_path / "suite", tmp_path / "events"
    suite.mkdir()
    (suite / "__init__.py").touch()
    (suite / "all.py").write_text(SUITE)
    events.touch()
    monkeypatch.setenv("KBENCH_DEVICE", "cpu")
    project = project_of(benchmark_dir=suite, env_dir=tmp_path, launch_method="forkserver")
    listed = subprocess.check_output([sys.executable, "-c", DISCOVER, suite])

    def run(regex, budget=100, whole=False, timeout=None, most_blocks=64, **variables):
        benchmarks = Selection(project, json.loads(listed), [regex])
        for about in benchmarks.values() if timeout else ():
            about["timeout"] = timeout
        skipped = {x: change for x in benchmarks.cases() if (change := left_out(x, "cpu", None))}
        cases = [case for case in benchmarks.cases() if case not in skipped]
        shared = {**os.environ, "EVENTS": str(events), **variables}
        shared.pop("PYTHONHASHSEED", None)
        arms = [Arm(name, sys.executable, shared, name) for name in "AB"]
        with workers_of(project) as workers:
            runner = LocalRunner(host_of(workers.start, whole_processes=whole))
            design = gate(0.05, len(cases), most_blocks)
            changes = [*Comparison(arms, design).changes(runner, cases, budget), *skipped.values()]
        run.events = list(map(json.loads, events.read_text().splitlines()))
        return {x.case.plain_params().get("implementation", x.case.benchmark): x for x in changes}

    return run


def test_each_kind_of_series_gets_its_verdict_and_only_doubt_gets_more_pairs(compare):
    found = compare("steady|slower|faster|noisy|track_|Plain")
    assert {name: (case.verdict, len(case.pairs)) for name, case in found.items()} == {
        "steady": ("same", 4),
        "slower": ("slower", 4),
        "faster": ("faster", 4),
        "noisy": ("same", 6),
        "all.Plain.time_it": ("slower", 4),
        "all.track_bytes": ("slower", 2),
        "all.track_collectives": ("same", 1),
        "all.track_quotient": ("skipped", 0),
        "all.track_nothing": ("skipped", 0),
    }
    assert found["slower"].ratio == pytest.approx(1.2)


def test_the_arms_take_turns_and_every_set_has_another_layout(compare):
    compare("steady")
    samples = [event[1:] for event in compare.events if event[0] == "sample"]
    by_seed = [list(group) for _, group in itertools.groupby(samples, lambda event: event[3])]
    assert len(by_seed) == 4
    assert len({server for _, server, _, _ in samples}) == 4
    assert len({process for _, _, process, _ in samples}) == 8
    orders = ["".join(arm for arm, *_ in group)[2:] for group in by_seed]
    assert {order[i : i + 2] for order in orders for i in range(0, 12, 2)} == {"AB", "BA"}
    assert sum(event[0] == "teardown" for event in compare.events) == 8


def test_whole_processes_never_overlap(compare):
    assert compare("slower", whole=True)["slower"].verdict == "slower"
    spells = [key for key, _ in itertools.groupby(compare.events, lambda e: (e[1], e[3]))]
    assert len(set(spells)) == len(spells)
    assert sorted(arm for arm, _ in spells) == list("AAAABBBB")


@pytest.mark.slow
def test_the_bias_of_a_process_is_not_taken_for_evidence(compare):
    case = compare("biased", most_blocks=6)["biased"]
    assert (case.verdict, len(case.pairs)) == ("unsure", 6)
    assert case.low < 1 < case.high


def test_what_the_budget_does_not_reach_is_unsure(compare):
    case = compare("steady", budget=1e-9)["steady"]
    assert (case.verdict, case.ratio) == ("unsure", None)


@pytest.mark.slow
def test_a_failure_is_laid_on_its_case_and_arm_and_the_rest_go_on(compare):
    found = compare("steady|new|raises|crashes|hangs|broken|mended|poison", timeout=3)
    assert {
        name: (case.verdict, case.ended_at or None, case.is_regression)
        for name, case in found.items()
    } == {
        "steady": ("same", None, False),
        "poisons": ("same", None, False),
        "poisoned": ("same", None, False),
        "new": ("skipped", "A", False),
        "new_and_broken": ("failed", "B", True),
        "raises": ("failed", "B", True),
        "crashes": ("failed", "B", True),
        "hangs": ("failed", "B", True),
        "broken": ("failed", "both", False),
        "mended": ("failed", "A", False),
    }
    assert found["new"].reason == "not in this commit"
    assert "died of SIGKILL" in found["crashes"].reason
    assert "timed out" in found["hangs"].reason
    for server in {event[2] for event in compare.events}:
        with pytest.raises(ProcessLookupError):
            os.kill(server, 0)


def test_a_library_that_does_not_import(compare):
    finding = compare("steady", NO_IMPORT="B")["steady"]
    assert finding.is_regression
    assert "no library today" in finding.reason
