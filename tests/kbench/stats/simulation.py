"""The real engine on a simulated clock, with workers that replay recorded noise.

`noise.json` holds samples of equal builds in four processes that took turns, for several of the
suite's cases, on an idle machine and with one core busy. A sample is its time in thousandths of
the case's median, and the thousandths of that which were lost to other work.
"""

import dataclasses
import json
import random
from pathlib import Path

import pytest

from kbench.measure import blocks, experiment
from kbench.measure.plans import Plan
from kbench.model.arms import Arm
from kbench.model.cases import Case
from kbench.stats import rounds
from kbench.stats.call_cost import Sample
from kbench.stats.design import are_different
from kbench.worker.protocol import Opened, Sampled
from tests.kbench.stand_in import StandInWorker, host_of, measured

NOISE = json.loads(Path(__file__).with_name("noise.json").read_text())
CASE = Case("case", about={"type": "time", "unit": "seconds", "harness": {"shared_axes": []}})
LOADS = {"idle": 0.02, "busy": 0.8}
SECONDS_TO_START, SECONDS_BETWEEN_TURNS = 0.4, 0.0005


def recorded_samples(block):
    """By round and worker, as multiples of the case's median."""
    return [{i: Sample(x / 1000, 1, lost / 1000) for i, (x, lost) in enumerate(r)} for r in block]


@dataclasses.dataclass(frozen=True)
class Program:
    """One call in `period` takes `extra` times as long more."""

    seconds: float
    period: int = 1
    extra: float = 0.0
    is_random: bool = False

    def cost(self, first, calls):
        if self.is_random:
            slow = sum(random.random() < 1 / self.period for _ in range(calls))
        else:
            slow = (first + calls) // self.period - first // self.period
        return self.seconds * (calls + slow * self.extra)


class Machine:
    def __init__(self, recordings, programs):
        self.recordings, self.programs, self.now, self.number = recordings, programs, 0.0, None

    def start(self, arm, number, cases):
        if number != self.number:
            rounds = random.choice(self.recordings)
            offset = random.randrange(len(rounds))
            self.columns = random.sample([*zip(*rounds[offset:], *rounds[:offset], strict=True)], 4)
            self.number = number
        self.now += SECONDS_TO_START
        return Worker(self, self.programs[arm], self.columns.pop())


class Worker(StandInWorker):
    def __init__(self, machine, program, noise):
        self.machine, self.program, self.noise = machine, program, noise
        self.calls, self.turns = random.randrange(1000), 0

    def open(self, case):
        return Opened(self.program.seconds)

    def take_sample(self, case, turn):
        calls, warm_up = turn.calls, turn.warm_up
        factor, lost = (x / 1000 for x in self.noise[self.turns % len(self.noise)])
        untimed = self.program.cost(self.calls, warm_up)
        timed = self.program.cost(self.calls + warm_up, calls)
        self.calls, self.turns = self.calls + warm_up + calls, self.turns + 1
        self.machine.now += (untimed + timed) * factor + SECONDS_BETWEEN_TURNS
        return Sampled(timed * factor / calls, calls, lost)


def compared(load, before, after):
    """The ratio of two commits after `asv run`, and whether `asv compare` flags it."""
    arms = [Arm(name, "python", {}, name, Path(name)) for name in "ab"]
    recordings = random.choice(list(NOISE[load].values()))
    machine = Machine(recordings, dict(zip(arms, (before, after), strict=True)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rounds, "perf_counter", lambda: machine.now)
        patch.setattr(experiment, "monotonic", lambda: machine.now)
        patch.setattr(blocks.clocks.Load, "share", lambda *_: LOADS[load])
        patch.setattr(blocks, "_free_bytes", lambda _: 1 << 40)
        found = measured([Plan(CASE, arms)], host_of(machine.start), deduplicate=False)
    a, b = (found[CASE][arm] for arm in arms)
    ratio, is_sure = b.value / a.value, are_different(a.value, a.record, b.value, b.record)
    return ratio, is_sure and max(ratio, 1 / ratio) > 1.1
