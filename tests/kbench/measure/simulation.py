"""Runs of the real engine on simulated readings."""

import collections
import math
import random
from pathlib import Path
from unittest import mock

from kbench.measure.planning import Planner
from kbench.measure.plans import Plan
from kbench.model.arms import Arm
from kbench.model.cases import Case
from kbench.model.endings import Ending
from tests.kbench.stand_in import host_of, measured

SECONDS_OF_A_PROCESS = 0.3


def timed(name="time", **about):
    return Case(name, about={"type": "time", "unit": "seconds", **about})


def arm(commit, build=None):
    return Arm("", "python", {}, str(commit), Path(str(build or commit)))


class SimulatedExperiment:
    """`read(case, side, number)` is one process's value in that block, or None if it fails."""

    def __init__(self, read, sample_error, arms):
        self._read, self._sample_error = read, sample_error
        self.groups = {
            case: {x: next(y for y in own if y.build == x.build) for x in own}
            for case, own in arms.items()
        }
        self.rows = collections.defaultdict(dict)
        self.seconds = collections.defaultdict(float)
        self.endings, self.calls, self.calls_made, self.output = {}, {}, {}, {}

    def has(self, case):
        return True

    def shared_for(self, case):
        return ""

    def is_to_be_skipped(self, case):
        return False

    def twin(self, case):
        return case

    def ending(self, case, arm):
        return self.endings.get((case, self.groups[case][arm]))

    def readings(self, case):
        return self.rows[case]

    def inputs(self, case):
        return []

    def sample_variance(self, case):
        return self._sample_error**2

    def take_block(self, wanted, number):
        for case, arms in wanted.items():
            row = self.rows[case][number] = {}
            for group in dict.fromkeys(x for at, x in self.groups[case].items() if at in arms):
                self.seconds[case] += SECONDS_OF_A_PROCESS
                if (value := self._read(case, group, number)) is None:
                    self.endings[case, group] = Ending("failed", "it raised")
                else:
                    row[group], self.calls_made[case, group] = value, 400


def measure(plans, read, sample_error=0.005, quick=False):
    """The results, by case and side."""
    experiment = lambda _, grouping: SimulatedExperiment(read, sample_error, grouping.arms)  # noqa: E731
    with mock.patch("kbench.measure.run.Experiment", experiment):
        return measured(plans, host_of(None, quick=quick), deduplicate=False)


class Project:
    """A linear history, whose commits are numbers. Its results are kept in memory."""

    def __init__(self, cases):
        self.cases, self.results = cases, collections.defaultdict(dict)
        self.broken, self.same_build, self.built = set(), {}, set()

    def relatives(self, commit):
        stored, at = sorted(self.results), int(commit)
        return [str(x) for x in stored[::-1] if x < at], [str(x) for x in stored if x > at]

    def arm(self, commit):
        self.built.add(int(commit))
        return None if int(commit) in self.broken else arm(commit, self.same_build.get(int(commit)))

    def comparable(self, sources, case, commit):
        return self.results[int(commit)].get(case)

    def run(self, commits, read, **settings):
        """As `asv run`. `read(case, commit, number)` is one process's value in that block."""
        self.built, names = set(), list(map(str, commits))
        planner = Planner(self, self, None, names)
        arms = list(map(self.arm, names))
        plans = {x: planner.with_control(Plan(x, arms), names) for x in self.cases}
        plans = list(planner.with_anchors(plans).values())
        found = measure(plans, lambda case, at, n: read(case, int(at.commit), n), **settings)
        for case, results in found.items():
            for at, result in results.items():
                self.results[int(at.commit)][case] = result

    def readings(self, case):
        results = (self.results[commit][case] for commit in sorted(self.results))
        return [(result.value, result.record) for result in results]


def nightly_runs(truth, noise, heavy_tails, seed):
    """The stored series after one run for each commit, whose true times are `truth`.

    The machine's speed moves by 25% between runs and by 5% between blocks. A process is off by
    `noise`, or with `heavy_tails` one in ten is off by four times that. Its own samples show half.
    """
    rng, project = random.Random(seed), Project([timed()])
    for commit in range(len(truth)):
        load = rng.gauss(0, 0.25)
        drifts = collections.defaultdict(lambda load=load: load + rng.gauss(0, 0.05))

        def read(_, at, number, drifts=drifts):
            spread = 4 * noise if heavy_tails and rng.random() < 0.1 else noise
            return truth[at] * math.exp(drifts[number] + rng.gauss(0, spread))

        project.run([commit], read, sample_error=noise / 2)
    return project.readings(timed())
