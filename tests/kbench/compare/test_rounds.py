"""Real servers and forks over a small suite. Its samplers report numbers, so nothing is timed."""

import itertools
import json
import os
import sys
import types

import pytest
from asv.benchmarks import Benchmarks

from kbench.compare import cases, pairs, rounds
from kbench.compare.server import Side
from kbench.errors import KbenchError

SUITE = """
import json, os, signal, time
SIDE = os.environ["SIDE"]
SERVER = os.getpid()
if SIDE in os.environ.get("NO_IMPORT", ""):
    raise ImportError("no suite today")

def note(event):
    with open(os.environ["EVENTS"], "a") as file:
        print(json.dumps([event, SIDE, SERVER, os.getpid(), hash("seed")]), file=file)

def earlier_servers():
    with open(os.environ["EVENTS"]) as file:
        return len({e[2] for e in map(json.loads, file) if e[1] == SIDE} - {SERVER})

class Sampled:
    params, param_names, together, timeout = [[
        "steady", "slower", "faster", "noisy", "biased", "new", "raises", "crashes", "hangs",
        "broken", "mended", "new_and_broken", "poisons", "poisoned",
    ]], ["implementation"], (), 30

    def time_it(self, name): pass
    def teardown(self, name): note("teardown")

    def sampler(self, series, name):
        self.name = name
        note("open " + name)
        if SIDE == "A" and name.startswith("new"):
            raise NotImplementedError("not in this commit")
        if name == "broken" or (SIDE, name) == ("A", "mended"):
            raise ValueError("wrong result")
        if name.startswith("poison"):
            assert not os.environ.get("POISON")
            os.environ["POISON"] = SIDE if SIDE == "B" else ""
        self.round = earlier_servers()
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

def track_bytes(): return {"A": 100, "B": 200}[SIDE]
def track_collectives(): return 0
def track_quotient(): return 1
def track_nothing(): return float("nan")
track_bytes.unit, track_quotient.unit = "bytes", "ratio"

class Plain:
    clock = 0
    def setup_cache(self): return 2
    def setup(self, cache): self.step = cache if SIDE == "B" else 1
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
    monkeypatch.setattr(pairs, "MOST_TURNS", pairs.ENOUGH_TURNS)

    def run(regex, budget=100, mode="slices", timeout=None, **variables):
        def choose(found):
            conf = types.SimpleNamespace(benchmark_dir=suite)
            chosen = list(cases.select(Benchmarks(conf, found, regex)))
            for case in chosen:
                case.timeout = timeout if timeout and "hangs" in case.name else case.timeout
            return chosen

        shared = {**os.environ, "EVENTS": str(events), **variables}
        shared.pop("PYTHONHASHSEED", None)
        sides = [Side(name, sys.executable, shared | {"SIDE": name}) for name in "AB"]
        comparison = rounds.Comparison(sides, suite, 0.05, mode, lambda _: None)
        found = comparison.run(choose, lambda _: budget)
        run.events = list(map(json.loads, events.read_text().splitlines()))
        return {case.plain_params().get("implementation", case.benchmark): case for case in found}

    return run


def test_each_kind_of_series_gets_its_verdict_and_only_doubt_gets_more_pairs(compare):
    found = compare("steady|slower|faster|noisy|track_|Plain")
    assert {name: (case.verdict, len(case.pairs)) for name, case in found.items()} == {
        "steady": ("same", 4),
        "slower": ("slower", 4),
        "faster": ("faster", 4),
        "noisy": ("same", 5),
        "all.Plain.time_it": ("slower", 4),
        "all.track_bytes": ("slower", 2),
        "all.track_collectives": ("same", 1),
        "all.track_quotient": ("skipped", 0),
        "all.track_nothing": ("skipped", 0),
    }
    assert found["slower"].estimate.ratio == pytest.approx(1.2)


def test_the_sides_take_turns_and_every_pair_has_new_interpreters(compare):
    compare("steady")
    samples = [event[1:] for event in compare.events if event[0] == "sample"]
    by_seed = [list(group) for _, group in itertools.groupby(samples, lambda event: event[3])]
    assert len(by_seed) == 4
    assert len({server for _, server, _, _ in samples}) == 8
    orders = ["".join(side for side, *_ in group) for group in by_seed]
    assert [order[2:8] for order in orders] == ["BABABA", "ABABAB"] * 2
    assert sum(event[0] == "teardown" for event in compare.events) == 8


def test_whole_processes_never_overlap(compare):
    assert compare("slower", mode="processes")["slower"].verdict == "slower"
    spells = [key for key, _ in itertools.groupby(compare.events, lambda e: (e[1], e[3]))]
    assert len(set(spells)) == len(spells)
    assert "".join(side for side, _ in spells) == "BAAB" * 2


@pytest.mark.slow
def test_a_bias_that_forks_share_is_not_taken_for_evidence(compare, monkeypatch):
    monkeypatch.setattr(rounds, "LOOKS", (4, 6))
    case = compare("biased")["biased"]
    assert (case.verdict, len(case.pairs)) == ("unsure", 6)
    assert case.estimate.low < 1 < case.estimate.high


def test_what_the_budget_does_not_reach_is_unsure(compare):
    case = compare("steady", budget=1e-9)["steady"]
    assert (case.verdict, case.estimate) == ("unsure", None)


@pytest.mark.slow
def test_a_failure_is_laid_on_its_case_and_side_and_the_rest_go_on(compare):
    found = compare("steady|new|raises|crashes|hangs|broken|mended|poison", timeout=1)
    assert {
        name: (case.verdict, case.ending and case.ending.at, case.is_regression)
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
    assert found["new"].ending.cause == "not in this commit"
    assert "died of SIGKILL" in found["crashes"].ending.cause
    assert "no answer within 1 s" in found["hangs"].ending.cause
    for server in {event[2] for event in compare.events}:
        with pytest.raises(ProcessLookupError):
            os.kill(server, 0)


def test_a_suite_that_does_not_import(compare):
    case = compare("steady", NO_IMPORT="B")["steady"]
    assert case.is_regression
    assert "no suite today" in case.ending.cause
    with pytest.raises(KbenchError, match="does not import: ImportError: no suite today"):
        compare("steady", NO_IMPORT="AB")
