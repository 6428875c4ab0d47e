"""Times on a made-up clock, which also tells how asv's attributes were applied."""

import gc
import os
import random
import time

import toy


class Clocked:
    now = calls = setups = 0

    def timer(self):
        return self.now

    def spend(self, seconds):
        self.now += seconds
        self.calls += 1


class Steady(Clocked):
    params, param_names = [[1, 2]], ["size"]

    def time_it(self, size):
        self.spend(0.02 * size * toy.V)


class SetupBeforeEachSample(Clocked):
    repeat, warmup_time = 5, 0

    def setup(self):
        self.is_fresh = True

    def time_it(self):
        self.spend(toy.V if self.is_fresh else 1000)
        self.is_fresh = False


class WithoutGarbageCollection(Clocked):
    repeat, warmup_time = 3, 0

    def time_it(self):
        self.spend(1000 if gc.isenabled() else toy.V)


class Counted(Clocked):
    """Notes its calls and set-ups, when the process ends."""

    rounds, warmup_time = 3, 0

    def setup(self):
        self.setups += 1

    def teardown(self):
        with open(
            f"{os.environ['NOTES']}/{toy.V} {type(self).__name__} {os.getpid()}", "w"
        ) as file:
            print(self.calls, self.setups, file=file)

    def work(self):
        self.spend(1)


class NumberAndRepeat(Counted):
    number, repeat = 3, 4
    time_it = Counted.work


class LeastRuns(Counted):
    number, repeat, min_run_count = 1, (1, 50, 0.0), 7
    time_it = Counted.work


class Once(Counted):
    number = repeat = min_run_count = 1
    time_it = Counted.work


class WarmedUp(Clocked):
    number, repeat, warmup_time = 1, 3, 0.3

    def time_it(self):
        self.began = getattr(self, "began", time.monotonic())
        self.spend(toy.V if time.monotonic() - self.began > 0.25 else 1000)


class RareCost(Clocked):
    """From the second commit on, one call in so many takes as long as all of them together."""

    params = ("2", "5", "20", "50", "200", "at random")

    def time_it(self, period):
        usual = 5e-5 if period == "200" else 1e-3
        is_slow = random.random() < 0.1 if period == "at random" else not self.calls % int(period)
        extra = usual * (10 if period == "at random" else int(period))
        self.spend(usual + (extra if is_slow and toy.V > 1 else 0))
