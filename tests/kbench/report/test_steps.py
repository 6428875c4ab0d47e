import itertools
import json
import math
import random

import pytest

from kbench.errors import KbenchError
from kbench.model.results import Record
from kbench.stats import levels
from kbench.stats.change_points import find_levels
from tests.kbench.report.store import ARGMAX, BYTES, RATIO, ROOT, TIME, discover

THRESHOLDS = json.loads((ROOT / "asv.conf.json").read_text())["regressions_thresholds"]
TIMES = 0.1


def shared_machine(rng, count):
    """6% of noise, and one result in twenty up to 65% slower."""
    return [
        math.exp(rng.gauss(0, 0.06) + (rng.random() < 0.05) * rng.uniform(0.1, 0.5))
        for _ in range(count)
    ]


def open_rises(readings):
    """Each as the place where it began, and the first place after it."""
    pairs = (
        pair for each in levels.stretches(readings, TIMES) for pair in itertools.pairwise(each)
    )
    rises = (new for old, new in pairs if new.value > old.value and not new.is_undone)
    return [(level.last_before, level.places[0]) for level in rises]


def standing(values):
    return {place for _, place in open_rises([(value, None) for value in values])}


def paired(values, error=0.01, origin="a"):
    return [
        (x, Record(0, f"{origin}{i}", origin, error=error, freedom=20))
        for i, x in enumerate(values)
    ]


@pytest.mark.parametrize(
    ("readings", "expected"),
    [
        (paired([1, 1.01, 0.99, 1.2]), {3}),
        (paired([1, 1.2], error=0.1), set()),
        (paired([1, 1.08, 1.08], error=0.001), set()),
        (paired([1, 1.03, 1.09, 1.12, 1.13]), {3}),
        (paired([1.04, 1.04, 1, 1.14, 1.13, 1.1]), {3}),
        (paired([1, 1.2, 1]), set()),
        (paired([1, 1, 0.5, 1, 1]), set()),
        (paired([1, 1, 0.5, 0.5, 1]), {4}),
        (paired([1, 1, 1.25, 1.25, 1.08, 1.08]), set()),
        (paired([1, 1.2]) + paired([5, 5], origin="b"), {1}),
        ([(1, None), *paired([5, 6])], {2}),
    ],
)
def test_paired_results_are_judged_by_their_own_errors_and_never_across_a_break(readings, expected):
    assert {place for _, place in open_rises(readings)} == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1] * 5 + [1.2] * 3, [(4, 5)]),
        ([1] * 5 + [1.02, 1.11, 1.11], [(5, 6)]),
        ([1] * 5 + [1.02, 1.04, 1.06, 1.08, 1.11, 1.11], [(4, 10)]),
        ([1] * 40 + [1.05, 1.12], []),
    ],
)
def test_a_creep_is_laid_on_a_range_of_commits_and_a_sudden_step_on_one(values, expected):
    assert open_rises(paired(values)) == expected


def starts(values, threshold=TIMES):
    return [level.places[0] for level in find_levels(dict(enumerate(values)), threshold)[1:]]


@pytest.mark.parametrize("commits", [2, 3, 6, 20])
def test_noise_is_seldom_a_regression(commits):
    rng = random.Random(commits)
    series = (tuple(shared_machine(rng, commits)) for _ in range(200))
    assert sum(bool(standing(values)) for values in series) <= 2


@pytest.mark.parametrize(
    ("commits", "factor"), [(6, 2.5), (20, 1.3), pytest.param(200, 1.3, marks=pytest.mark.slow)]
)
def test_a_step_in_that_noise_is_found(commits, factor):
    rng, middle, found = random.Random(commits), commits // 2, 0
    for _ in range(20):
        values = shared_machine(rng, commits)
        values[middle:] = [value * factor for value in values[middle:]]
        # Slow outliers just before a step cannot be told from it.
        found += any(abs(at - middle) <= 2 for at in standing(values))
    assert found >= 18


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1], []),
        ([1, 1.5], []),
        ([1, 3], [1]),
        ([1] * 19 + [1.96], []),
        ([3.6, 0.8, 146, 133], [2]),
        ([1] * 10 + [1.08] * 10, []),
        ([1] * 10 + [1.12] * 10, [10]),
        ([1] * 10 + [1.5], []),
        ([1] * 10 + [1.5] * 2, [10]),
        ([1] * 10 + [9] + [1] * 10, []),
        ([1] * 10 + [1.5] * 2 + [1] * 10, []),
        ([1] * 10 + [3] * 2 + [1] * 10, []),
        ([1] * 40 + [3] * 20 + [1] * 40, [40, 60]),
        ([1] * 10 + [0.5] * 10, [10]),
        ([1] * 30 + [1.3, 1, 1.08, 0.88, 1, 1.24, 1.6, 1.47] + [1.3] * 30, [35]),
    ],
)
def test_fewer_commits_need_a_larger_step(values, expected):
    assert starts(values) == expected


def test_every_change_of_an_exact_series_is_a_step():
    assert starts([0, 0, 1, 10**9, 10**9 + 1], threshold=0) == [2, 3, 4]


def test_a_step_that_was_undone_does_not_stand():
    assert standing((1,) * 6 + (2,) * 6 + (1,) * 6 + (3,) * 6) == {18}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (TIME, 0.1),
        (RATIO, 0.1),
        (BYTES, 0),
        (f"{ARGMAX}.time_compile", 0.15),
        (f"{ARGMAX}.peakmem_process", 0.05),
    ],
)
def test_each_kind_of_series_has_its_threshold(name, expected):
    unit = discover()[name]["unit"]
    assert levels.threshold(THRESHOLDS, f"{name}('a.time_compile')", unit) == expected


def test_every_time_in_the_suite_has_a_threshold_for_times():
    times = [name for name, each in discover().items() if each["unit"] in levels.NOISY_UNITS]
    assert len(times) > 50
    assert [name for name in times if levels.threshold(THRESHOLDS, name, "seconds") < TIMES] == []


@pytest.mark.parametrize("thresholds", [{"(": 0.1}, {".*": "much"}])
def test_a_bad_threshold_is_named(thresholds):
    with pytest.raises(KbenchError, match="regressions_thresholds"):
        levels.threshold(thresholds, TIME, "seconds")
