"""Blame's search in one process, on stand-ins for the commits and the workers."""

import json
import random
from pathlib import Path

import pytest

from kbench.analysis.blame import Search
from kbench.analysis.timeline import Timeline
from kbench.engine.arms import Arm
from kbench.engine.runner import Runner
from kbench.model.cases import Case
from kbench.output.blame import BlameReport
from kbench.system.processes import Reply

TIMED = {"type": "time", "unit": "seconds"}


class Commits(Timeline):
    noun, width, most_built = "commit", 6, 128

    def __init__(self, count, broken):
        super().__init__(list(map(str, range(count))))
        self.broken = broken

    def title(self, place):
        return f"commit {place}"

    def _build(self, place):
        return None if place in self.broken else Arm("", "python", {}, str(place), Path(str(place)))


class Worker:
    def __init__(self, seconds):
        self.seconds = seconds

    def send(self, method, *args):
        sample = {"seconds": self.seconds, "calls": 1, "repeat": 2}
        self.reply = Reply("ok", sample if method in ("open", "take_sample") else 1)

    def receive(self, timeout):
        return self.reply

    def output(self):
        return ""

    def close(self):
        pass


def blame(costs, broken=(), noise=0.002, seed=0):
    """`costs` has each case's true time at every commit. Returns the JSON and the text."""
    chance = random.Random(seed)

    def start(arm, number, cases):
        return Worker(costs[cases[0].benchmark][int(arm.commit)] * chance.lognormvariate(0, noise))

    timeline = Commits(len(next(iter(costs.values()))), broken)
    search = Search(timeline, Runner(start), 0.1, explain=lambda *_: {})
    search.run([Case(name, about=TIMED) for name in costs], budget=600)
    report = BlameReport([search])
    return json.loads(report.json()), report.text()


@pytest.mark.parametrize("seed", range(3))
def test_both_slowdowns_in_64_commits_are_named_past_a_broken_build(seed):
    slowed = [(1.3 if n >= 21 else 1) * (1.2 if n >= 47 else 1) for n in range(64)]
    # The broken commit is among the first to be tried.
    document, text = blame({"a": slowed, "b": [1] * 64}, broken={25}, noise=0.015, seed=seed)
    assert [(x["at"], x["benchmark"]) for x in document["culprits"]] == [("21", "a"), ("47", "a")]
    assert document["ranges"] == []
    first = document["culprits"][0]
    assert list(first) == ["at", "benchmark", "params", "ratio", "low", "high", "causes"]
    assert 1 < first["low"] < 1.3 < first["high"]
    assert ("Stepped over commit 25" in text, "unmeasured" in text) == (True, False)


def test_what_cannot_be_told_apart_is_a_range():
    costs = {"a": [1, 2, 2, 2, 2, 2], "b": [1, 1, 1, 1.07, 1.07**2, 1.07**3]}
    document, text = blame(costs, broken={1})
    assert document["culprits"] == []
    ranges = {each["benchmark"]: each["among"] for each in document["ranges"]}
    assert ranges == {"a": ["1", "2"], "b": ["3", "4", "5"]}
    assert "(1 did not build)" in text


def test_a_noisy_history_with_no_slowdown_blames_nothing():
    for seed in range(10):
        assert blame({"a": [1] * 20}, noise=0.04, seed=seed)[0]["culprits"] == []
