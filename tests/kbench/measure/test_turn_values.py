"""One value for each process, from turns whose true costs are known."""

import math
import random
import statistics

import pytest

from kbench.measure import turn_values

COSTS = {"a": 1.0, "b": 1.2, "c": 1.0}


def rounds(seconds, slowed, names="ab", seed=0):
    draw = random.Random(seed)
    return [{x: seconds * COSTS[x] * slowed(draw) for x in names} for _ in range(60)]


def seldom_undisturbed(draw):
    """A call on two cores, of which one is taken: most turns cost twice as much, some less."""
    return draw.uniform(1, 2) if draw.random() < 0.25 else draw.uniform(1.98, 2.02)


def often_disturbed(draw):
    return draw.uniform(1, 3) if draw.random() < 0.55 else draw.uniform(1, 1.01)


def misses(estimate, *args):
    found = (estimate(rounds(*args, seed=seed)) for seed in range(40))
    return [x["b"].log - x["a"].log - math.log(1.2) for x in found]


def rms(values):
    return math.sqrt(statistics.fmean(x * x for x in values))


@pytest.mark.parametrize("names", ["ab", "abc"])
def test_long_calls_that_are_seldom_undisturbed_are_compared_by_rounds(names):
    assert rms(misses(turn_values.fastest_thirds, 0.005, seldom_undisturbed, names)) > 0.05
    assert rms(misses(turn_values.of_turns, 0.005, seldom_undisturbed, names)) < 0.01


def test_an_undisturbed_third_is_kept_where_there_is_one():
    assert rms(misses(turn_values.by_rounds, 0.005, often_disturbed)) > 0.05
    assert rms(misses(turn_values.of_turns, 0.005, often_disturbed)) < 0.02


@pytest.mark.parametrize(
    "taken",
    [
        rounds(0.0001, seldom_undisturbed),
        rounds(0.005, seldom_undisturbed)[:11],
        rounds(0.005, seldom_undisturbed, "a"),
    ],
    ids=["short calls", "few rounds", "one side"],
)
def test_otherwise_the_fastest_third_stands(taken):
    assert turn_values.of_turns(taken) == turn_values.fastest_thirds(taken)


@pytest.mark.parametrize("names", ["ab", "abc"])
def test_the_errors_by_rounds_are_the_real_ones(names):
    def even(draw):
        return draw.lognormvariate(0, 0.1)

    found = [turn_values.by_rounds(rounds(0.005, even, names, seed)) for seed in range(200)]
    claimed = rms(math.hypot(x["a"].error, x["b"].error) for x in found)
    assert claimed == pytest.approx(statistics.stdev(x["b"].log - x["a"].log for x in found), 0.2)


def test_rounds_keep_the_scale_and_drop_a_process_that_has_ended():
    taken = [{"a": 2.0, "b": 4.0, "c": 1.0}, {"a": 1.0, "b": 2.0}, {"a": 3.0, "b": 6.0}]
    values = {key: math.exp(x.log) for key, x in turn_values.by_rounds(taken).items()}
    assert values == pytest.approx({"a": 1.0, "b": 2.0})
    assert turn_values.by_rounds([*taken, {}]) == turn_values.of_turns([*taken, {}]) == {}
