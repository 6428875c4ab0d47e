"""A cost that strikes only some of the processes, by simulation."""

import math
import random

import pytest

from kbench.measure.plans import Plan
from kbench.stats import block_model
from kbench.stats.design import HISTORY, gate, largest_doubt
from kbench.stats.estimates import of_pairs, of_stored
from tests.kbench.measure import simulation

SLOW = 9.0


def compared(rule, read):
    """The last estimate of `kbench compare`, and the log ratios that it saw."""
    logs = [read()]
    while not rule.is_finished(of_pairs(logs)):
        logs.append(read())
    return of_pairs(logs), logs


def is_clear(rule, estimate):
    verdict = rule.verdict(estimate)
    is_bounded = verdict == "unsure" and rule.rules_out(estimate, largest_doubt(rule.bound))
    return verdict in ("same", "faster") or is_bounded


def stored(read, commits=2):
    """The results of `asv run`. `read(commit, number)` is a process's time in that block."""
    case, arms = simulation.timed(), [simulation.arm(n + 1) for n in range(commits)]
    results = simulation.measure([Plan(case, arms)], lambda _, at, n: read(arms.index(at), n))
    return [results[case][arm] for arm in arms]


def between(a, b):
    return of_stored(a.value, a.record, b.value, b.record)


@pytest.mark.parametrize("share", [1 / 8, 1 / 4, 1 / 2])
def test_compare_passes_no_case_whose_slow_processes_it_saw(share):
    chance, rule = random.Random(0), gate(0.05, 500)

    def read():
        return chance.gauss(0, 0.01) + math.log(SLOW) * (chance.random() < share)

    runs = [compared(rule, read) for _ in range(200)]
    passed = [logs for estimate, logs in runs if is_clear(rule, estimate)]
    assert all(max(logs) < 1 for logs in passed)
    # Only those pass whose first blocks all missed the cost.
    assert len(passed) / 200 == pytest.approx((1 - share) ** rule.least_blocks, abs=0.06)


@pytest.mark.parametrize("commits", [2, 3, 8])
def test_stored_results_keep_the_slow_processes_in_their_value_and_their_error(commits):
    chance = random.Random(0)

    def read(commit, number):
        is_slow = commit == commits - 1 and number % 8 == 0
        return chance.lognormvariate(0, 0.01) * (SLOW if is_slow else 1)

    *_, parent, child = stored(read, commits)
    assert child.value / parent.value == pytest.approx(SLOW ** (1 / 8), rel=0.02)
    assert not HISTORY.rules_out(between(parent, child), 0.2)


def test_one_arms_slow_processes_do_not_lower_the_other():
    fit = block_model.fit([{"a": 1.0, "b": SLOW if n % 8 == 0 else 1.0} for n in range(24)])
    values = [math.exp(fit.levels[arm]) for arm in "ab"]
    assert values == pytest.approx([1, SLOW ** (1 / 8)], rel=0.01)


@pytest.mark.parametrize("usual", [0.0, -0.025])
def test_a_trim_that_is_negligible_at_one_threshold_passes_nothing_at_a_finer_one(usual):
    estimate = of_pairs([usual + 0.15, *[usual] * 7])
    assert [gate(x, 1).verdict(estimate) for x in (0.05, 0.01)] == ["same", "unsure"]


def test_an_outlier_does_not_hide_a_change_that_every_block_shows():
    estimate = of_pairs([0.69, 0.7, 0.68, 0.7, 0.69, 0.68, 0.7, -1.5])
    assert gate(0.05, 500).verdict(estimate) == "slower"


def test_equal_arms_whose_processes_have_a_slow_mode_are_still_cleared_soon():
    chance, rule = random.Random(0), gate(0.05, 500)

    def process():
        return chance.gauss(0, 0.02) + 0.24 * (chance.random() < 0.1)

    runs = [compared(rule, lambda: process() - process()) for _ in range(500)]
    assert all(is_clear(rule, estimate) for estimate, _ in runs)
    # With no trimming at all they would take about twice as many.
    assert sum(estimate.blocks for estimate, _ in runs) / 500 < 17
    pairs = [stored(lambda *_: math.exp(process())) for _ in range(100)]
    assert not any(HISTORY.is_significant(between(*pair)) for pair in pairs)
    assert sum(len(child.samples) for _, child in pairs) / 100 < 7
