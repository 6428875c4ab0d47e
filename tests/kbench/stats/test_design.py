"""The sequential design, by simulation: each case stops at the first analysis that finishes it."""

import collections
import math
import statistics

import numpy as np
import pytest
from scipy import stats

from kbench.measure.comparison import judge
from kbench.model.cases import Case
from kbench.stats import design
from kbench.stats.call_cost import mean_costs
from kbench.stats.design import HISTORY, TARGETS, gate
from kbench.stats.estimates import of_pairs
from tests.kbench.stats.simulation import LOADS, NOISE, recorded_samples


def recorded_log_ratios():
    """Between each two workers of a recorded block, scaled to a standard deviation of 1."""
    found = []
    for load, cases in NOISE.items():
        for rounds in (rounds for blocks in cases.values() for rounds in blocks):
            rows = recorded_samples(rounds)
            logs = [math.log(x.seconds) for x in mean_costs(rows, LOADS[load]).values()]
            found += [a - b for a in logs for b in logs if a is not b]
    return np.array(found) / np.std(found)


NOISES = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "heavy tails": lambda rng, shape: rng.standard_t(3, shape),
    # One process in ten is in a slow mode, in either arm.
    "two modes": lambda rng, shape: (
        rng.normal(size=shape) + 8.0 * (rng.random(shape) < 0.1) - 8.0 * (rng.random(shape) < 0.1)
    ),
    # Smoothed, or two blocks could draw the very same value.
    "recorded": lambda rng, shape: (
        rng.choice(recorded_log_ratios(), shape) + rng.normal(0, 0.1, shape)
    ),
}


def simulate(rule, ratio, spread, count, noise="normal"):
    """The last estimate of each of `count` cases."""
    rng, found = np.random.default_rng(0), []
    for logs in (math.log(ratio) + spread * NOISES[noise](rng, (count, rule.most_blocks))).tolist():
        estimates = (of_pairs(logs[:n]) for n in range(rule.least_blocks, rule.most_blocks + 1))
        found.append(next(filter(rule.is_finished, estimates)))
    return found


def shares(rule, *args, **options):
    found = simulate(rule, *args, **options)
    counts = collections.Counter(map(rule.verdict, found))
    return collections.defaultdict(float, {key: n / len(found) for key, n in counts.items()})


@pytest.mark.parametrize(("analyses", "z"), [(1, 1.960), (2, 2.178), (5, 2.413), (20, 2.672)])
def test_the_boundary_is_the_one_that_pocock_published(analyses, z):
    assert stats.norm.isf(design.nominal_level(0.025, analyses)) == pytest.approx(z, abs=0.012)


@pytest.mark.parametrize("noise", NOISES)
def test_the_gate_passes_identical_code_and_finds_fifteen_percent(noise):
    rule = gate(0.05, 20)
    equal = shares(rule, 1, 0.015, 2000, noise)
    assert (equal["slower"] + equal["faster"] <= rule.alpha, equal["same"] > 0.95) == (True, True)
    assert shares(rule, 1.15, 0.02, 200, noise)["slower"] > 0.98
    assert shares(rule, 1 / 1.15, 0.02, 200, noise)["faster"] > 0.98


@pytest.mark.parametrize("noise", NOISES)
def test_history_keeps_its_false_alarm_rate_and_finds_a_fifth(noise):
    alarms = sum(map(HISTORY.is_significant, simulate(HISTORY, 1, 0.03, 2000, noise)))
    assert alarms <= 2000 * HISTORY.alpha
    slowed = simulate(HISTORY, 1.2, 0.015 if noise == "two modes" else 0.03, 400, noise)
    assert sum(HISTORY.is_significant(x) and x.log_ratio > math.log(1.1) for x in slowed) >= 380


@pytest.mark.slow
@pytest.mark.parametrize("rule", [gate(0.05, 1), gate(0.05, 1, 16), TARGETS])
def test_at_the_threshold_both_errors_keep_to_beta(rule):
    verdicts = shares(rule, 1 + rule.effect, 0.02, 6000)
    assert 0 < verdicts["slower"] <= rule.beta
    assert verdicts["same"] + verdicts["faster"] <= rule.beta


@pytest.mark.slow
@pytest.mark.parametrize("noise", NOISES)
def test_with_no_threshold_to_hide_behind_false_alarms_keep_to_alpha(noise):
    rule = gate(0.05, 1, 24)
    assert sum(map(rule.is_significant, simulate(rule, 1, 50, 10000, noise))) <= 10000 * rule.alpha


def test_noisier_cases_take_more_blocks_and_hopeless_ones_are_unsure():
    rule = gate(0.05, 20)
    runs = (simulate(rule, 1, spread, 100) for spread in (0.003, 0.02, 0.06))
    blocks = [statistics.fmean(estimate.blocks for estimate in run) for run in runs]
    assert rule.least_blocks == blocks[0] < blocks[1] < blocks[2]
    assert shares(rule, 1, 0.5, 100)["unsure"] > 0.95


def test_time_ends_an_unsure_case_but_not_before_it_could_be_flagged():
    few, enough = (of_pairs([0.0, 0.3, 0.1, 0.2] * n) for n in (1, 2))
    finished = [HISTORY.is_finished(*x) for x in ((few, 99), (enough, 9), (enough, 99))]
    assert finished == [False, False, True]


def test_more_cases_widen_the_interval():
    estimate = of_pairs([0.10, 0.12, 0.11, 0.13, 0.10])
    few, many = gate(0.05, 1), gate(0.05, 10000)
    assert (few.verdict(estimate), many.verdict(estimate)) == ("slower", "unsure")
    assert many.interval(estimate)[0] < few.interval(estimate)[0] < estimate.log_ratio


def test_a_sure_change_below_the_threshold_is_the_same():
    estimate = of_pairs([math.log(x) for x in (1.0301, 1.0299, 1.03, 1.0302)])
    assert [gate(x, 1).verdict(estimate) for x in (0.05, 0.01)] == ["same", "slower"]


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("log", [0.0, 1.0])
def test_too_few_blocks_settle_nothing(count, log):
    assert gate(0.05, 1).verdict(of_pairs([log] * count)) == "unsure"


@pytest.mark.parametrize(
    ("kind", "readings", "verdict"),
    [
        ("track", [(8, 8)], "same"),
        ("track", [(0, 0)], "same"),
        ("track", [(8, 16)], "unsure"),
        ("track", [(8, 16), (8, 16)], "slower"),
        ("track", [(8, 16), (8, 17)], "unsure"),
        ("track", [(100, 105), (100, 105)], "same"),
        ("track", [(100, 106), (100, 106)], "slower"),
        ("track", [(0, 1), (0, 1)], "slower"),
        ("track", [(1, 0), (1, 0)], "faster"),
        ("peakmemory", [(1000, 1004)], "same"),
        ("peakmemory", [(1000, 1200), (1003, 1198)], "slower"),
        ("peakmemory", [(1000, 1052), (1000, 1052)], "unsure"),
    ],
)
def test_a_repeatable_series_is_compared_directly(kind, readings, verdict):
    case = Case("series", about={"type": kind, "unit": "bytes"})
    assert judge(case, readings, gate(0.05, 100)).verdict == verdict
