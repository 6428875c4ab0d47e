"""Stand-ins for the commits and the workers, so that blame's search runs in one process."""

import json
import random
import types
from pathlib import Path

from kbench.history.blame.search import Search
from kbench.history.blame.timeline import Timeline
from kbench.measure.runner import LocalRunner
from kbench.model.arms import Arm
from kbench.model.cases import Case
from kbench.model.endings import Ending
from kbench.project.settings import Settings
from kbench.report.blame import BlameReport
from kbench.worker.protocol import Opened, Sampled
from tests.kbench.stand_in import StandInWorker, host_of

TIMED = {"type": "time", "unit": "seconds"}
FAILS, SKIPS = Ending("failed", "ValueError: off"), Ending("skipped", "no such op")


class Commits(Timeline):
    noun, width, most_built = "commit", 6, 128

    def __init__(self, count, broken):
        super().__init__(list(map(str, range(count))))
        self.broken = broken

    def title(self, place):
        return f"commit {place}"

    def _build(self, place):
        return None if place in self.broken else Arm("", "python", {}, str(place), Path(str(place)))


class Worker(StandInWorker):
    """`seconds` is the time of every call, or else how the case ends."""

    def __init__(self, seconds):
        self.seconds = seconds

    def open(self, case):
        return self.seconds if isinstance(self.seconds, Ending) else Opened(self.seconds, repeat=2)

    def take_sample(self, case, turn):
        return Sampled(self.seconds, calls=1)


def search(costs, broken=(), noise=0.002, seed=0, budget=600):
    """Returns the report. `costs` has each case's true time at every commit, or FAILS or SKIPS.

    `noise` is that of every case, or a mapping from the noisy cases to theirs.
    """
    chance = random.Random(seed)

    def start(arm, number, cases):
        name = cases[0].benchmark
        if isinstance(cost := costs[name][int(arm.commit)], Ending):
            return Worker(cost)
        spread = noise.get(name, 0.002) if isinstance(noise, dict) else noise
        return Worker(cost * chance.lognormvariate(0, spread))

    timeline = Commits(len(next(iter(costs.values()))), broken)
    no_causes = types.SimpleNamespace(causes=lambda *_: {})
    found = Search(timeline, LocalRunner(host_of(start)), 0.1, no_causes, Settings())
    list(found.run([Case(name, about=TIMED) for name in costs], budget))
    return BlameReport([found], suite_cases=40)


def blame(costs, **options):
    """Returns the JSON and the text."""
    report = search(costs, **options)
    return json.loads(report.json()), report.text()
