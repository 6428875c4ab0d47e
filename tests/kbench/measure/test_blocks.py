"""Windows and rounds, against stand-ins for the workers."""

import dataclasses
import itertools
import os
import subprocess
import sys
import threading

import pytest

from kbench.measure import blocks
from kbench.measure.turns import FAIR_ERROR
from kbench.model.arms import Arm
from kbench.model.cases import Case
from kbench.model.sampling import USUAL_REPEAT
from kbench.stats import rounds
from kbench.worker import base as worker
from kbench.worker.protocol import Opened, Sampled
from tests.kbench.stand_in import StandInWorker, host_of

CASE = Case("case", about={"type": "time", "unit": "seconds"})


class Machine:
    """It slows down with every process that is started, and each takes 1 GB."""

    def __init__(self):
        self.alive, self.most_alive, self.load = set(), 0, 1.0

    def start(self, arm, number, cases):
        self.load *= 1.5
        child = Worker(self, float(arm.title))
        self.alive.add(child)
        self.most_alive = max(self.most_alive, len(self.alive))
        return child


class Worker(StandInWorker):
    def __init__(self, machine, cost):
        self.machine, self.cost = machine, cost

    def open(self, case):
        return Opened(self.cost * self.machine.load, repeat=4)

    def take_sample(self, case, turn):
        return Sampled(self.cost * self.machine.load, calls=1)

    def tear_down(self):
        return 1 << 30

    def close(self):
        self.machine.alive.discard(self)


@pytest.mark.parametrize(
    ("free_gigabytes", "most_alive"), [(1, 2), (8, 4), (1000, blocks.MOST_ALIVE)]
)
def test_overlapping_windows_bound_the_memory_and_keep_the_ratios(
    monkeypatch, free_gigabytes, most_alive
):
    monkeypatch.setattr(blocks, "_free_bytes", lambda _: free_gigabytes << 30)
    machine, costs = Machine(), range(1, 31)
    jobs = [(CASE, Arm(str(cost), "python", {})) for cost in costs]
    taken = blocks.Block(host_of(machine.start), jobs, 0)
    taken.take([], None)
    assert (machine.most_alive, machine.alive) == (most_alive, set())
    assert [taken.values[job] / taken.values[jobs[0]] for job in jobs] == pytest.approx(costs)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("free_gigabytes", [1, 8, 1000])
def test_a_case_that_only_some_arms_run_does_not_set_them_apart_in_another(
    monkeypatch, free_gigabytes, platform
):
    class Burdened(Worker):
        def open(self, case):
            self.cost *= 1.1
            return super().open(case)

    monkeypatch.setattr(blocks, "_free_bytes", lambda _: free_gigabytes << 30)
    arms = [Arm("1", "python", {}) for _ in range(3)]
    shared, early, everywhere = (dataclasses.replace(CASE, index=n) for n in range(3))
    jobs = [(shared, arms[0]), *((early, x) for x in arms[:2]), *((everywhere, x) for x in arms)]
    taken = blocks.Block(host_of(lambda *_: Burdened(Machine(), 1), platform), jobs, 0)
    taken.take(arms, None)
    assert [taken.values[job] for job in jobs] == pytest.approx([1.1] * len(jobs))


@pytest.mark.parametrize(
    ("number", "repeat", "scatter", "cases", "seconds"),
    [
        (0, USUAL_REPEAT, 2.0, 200, 0.15),
        (0, USUAL_REPEAT, 2.0, 1000, 0.1),
        (0, (2, 256, 0.2), 2.0, 1000, 0.2),
        (2, USUAL_REPEAT, 1.05, 1000, 0.3),
        (2, USUAL_REPEAT, 2.0, 1000, 0.9),
        (2, (2, 256, 0.1), 2.0, 1000, 0.2),
    ],
)
def test_a_blocks_turns_last_by_its_number_its_scatter_and_the_size_of_the_run(
    monkeypatch, number, repeat, scatter, cases, seconds
):
    clock, costs = [0.0], itertools.cycle([scatter**-2, scatter**-1, 1, 1, 1, 1])

    class Scattered(Worker):
        def open(self, case):
            return Opened(next(costs), repeat)

        def take_sample(self, case, turn):
            clock[0] += 0.01
            return Sampled(next(costs), calls=1)

    monkeypatch.setattr(rounds, "perf_counter", lambda: clock[0])
    job = CASE, Arm("1", "python", {})
    host = host_of(lambda *_: Scattered(Machine(), 1), timed_cases=cases)
    taken = blocks.Block(host, [job], number)
    taken.take([], None)
    assert clock[0] == pytest.approx(seconds, abs=0.025)
    assert (taken.errors[job] > FAIR_ERROR) == (scatter == 2)


@pytest.mark.parametrize("delays", [(1, 1, 300), (300, 20, 1), (1, 1, 1)])
def test_a_worker_that_waited_for_a_core_as_it_warmed_up_does_not_read_slow(delays):
    class Cached(Worker):
        """Its first call of a turn finds the caches cold."""

        def open(self, case):
            return Opened(self.cost * 1e-4, repeat=4)

        def take_sample(self, case, turn):
            cold = 5e-4 / (turn.warm_up + turn.calls) ** 2
            return Sampled(1e-4 + cold, turn.calls)

    jobs = [(CASE, Arm(str(delay), "python", {})) for delay in delays]
    taken = blocks.Block(host_of(lambda arm, *_: Cached(Machine(), float(arm.title))), jobs, 0)
    taken.take([], None)
    assert [taken.values[job] for job in jobs] == pytest.approx([1e-4] * 3, rel=0.01)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux places threads")
def test_no_thread_stays_bound_after_its_placing():
    allowed, release = os.sched_getaffinity(0), threading.Event()
    newcomer = threading.Thread(target=release.wait)
    with worker.threads_in_place(1):
        assert os.sched_getaffinity(0) == {sorted(allowed)[1 % len(allowed)]}
        newcomer.start()
    masks = os.sched_getaffinity(0), os.sched_getaffinity(newcomer.native_id)
    release.set()
    assert masks == (allowed, allowed)


@pytest.mark.skipif(sys.platform != "linux", reason="it describes glibc's heap")
def test_forks_place_a_buffer_alike_in_one_set_and_elsewhere_in_the_next():
    program = """
import os
from kbench.worker.addresses import heap_padding
for seed in (1, 1, 2, 3):
    if not os.fork():
        padding = heap_padding(seed)
        print(id([bytes(100_000) for _ in range(50)][-1]), flush=True)
        os._exit(0)
    os.wait()
"""
    first, again, *others = subprocess.check_output([sys.executable, "-c", program]).split()
    assert first == again
    assert len({first, *others}) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="it describes Linux's mappings")
@pytest.mark.parametrize("stack", ["8192", "$(ulimit -Hs)"], ids=["downwards", "upwards"])
def test_each_fork_loads_a_library_at_an_address_of_its_own(stack, tmp_path):
    program = """
import importlib, mmap, os, pathlib, sys
from kbench.model.arms import Arm
from kbench.worker.base import Worker
from kbench.worker.protocol import Birth
gap, end = mmap.mmap(-1, 1 << 24), mmap.mmap(-1, 1 << 24)
gap.close()
Worker.__abstractmethods__ = frozenset()
for _ in range(4):
    if not os.fork():
        Worker(Birth(Arm("arm", sys.executable, {}), pathlib.Path.cwd(), 0))
        library = importlib.import_module("msgspec._core").__file__
        print(next(x.split("-")[0] for x in open("/proc/self/maps") if library in x), flush=True)
        os._exit(0)
    os.wait()
"""
    command = ["sh", "-c", f'ulimit -s {stack}; "$0" -c "$1"', sys.executable, program]
    assert len(set(subprocess.check_output(command, cwd=tmp_path).split())) == 4
