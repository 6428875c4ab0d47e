"""Anchors: which commit a run times again, and what that does for a year of nightly runs."""

import itertools
import math
import statistics

import pytest

from kbench.measure import planning
from kbench.measure.plans import Plan
from kbench.stats import levels
from kbench.stats.design import are_different
from tests.kbench.measure.simulation import Project, arm, measure, nightly_runs, timed

CASE, THRESHOLD = timed(), 0.1
FLAT, CREEP = [1.0] * 365, [1.2 ** (day / 364) for day in range(365)]
SLOW = pytest.mark.slow
# A process's noise, and whether it has heavy tails.
NOISES = [
    (0.02, True),
    pytest.param(0.01, False, marks=SLOW),
    pytest.param(0.04, False, marks=SLOW),
]


def listed(readings):
    """Each regression, as the last commit before it and the first after it."""
    (stretch,) = levels.stretches(readings, THRESHOLD)
    rises = (new for old, new in itertools.pairwise(stretch) if new.value > old.value)
    return [(level.last_before, level.places[0]) for level in rises if not level.is_undone]


def is_flagged(old, new):
    return new[0] > 1.1 * old[0] and are_different(*old, *new)


@pytest.mark.parametrize(("noise", "heavy_tails"), NOISES)
def test_a_creep_of_a_fifth_in_a_year_is_listed_and_blames_no_one_commit(noise, heavy_tails):
    years = [nightly_runs(CREEP, noise, heavy_tails, seed) for seed in range(3)]
    assert all(map(listed, years))
    assert all(is_flagged(year[0], year[-1]) for year in years)
    assert statistics.median(end - start for year in years for start, end in listed(year)) > 50


@pytest.mark.parametrize(("noise", "heavy_tails"), NOISES)
def test_a_flat_year_is_not_listed_and_does_not_wander(noise, heavy_tails):
    for year in (nightly_runs(FLAT, noise, heavy_tails, seed) for seed in range(3)):
        assert listed(year) == []
        assert not is_flagged(year[0], year[-1])
        assert statistics.stdev(math.log(value) for value, _ in year) < 0.04


def test_controls_alone_miss_the_creep(monkeypatch):
    monkeypatch.setattr(planning, "LINKS_BEFORE_ANCHORING", math.inf)
    year = nightly_runs(CREEP, 0.02, True, seed=0)
    assert (listed(year), is_flagged(year[0], year[-1])) == ([], False)


def test_a_sudden_step_is_laid_on_its_own_commit():
    series = (nightly_runs([1] * 20 + [1.2] * 3, 0.02, True, seed) for seed in range(20))
    assert sum(listed(readings) == [(19, 20)] for readings in series) >= 19


def run(project, commits, time=lambda commit: 1.0):
    """Returns the stored commits that were timed again."""
    seen = set()
    project.run(commits, lambda _, commit, number: seen.add(commit) or time(commit))
    return seen - set(commits)


@pytest.fixture
def project():
    """Commits 0 to 5, each from a run of its own."""
    project = Project([CASE])
    for commit in range(6):
        run(project, [commit])
    return project


def test_the_first_commit_is_timed_again_once_the_chain_of_controls_is_long():
    project = Project([CASE])
    assert [run(project, [x]) for x in range(6)] == [set(), {0}, {1}, {2}, {0, 3}, {0, 4}]


def test_a_range_counts_one_link_for_each_stretch():
    project = Project([CASE])
    again = [run(project, range(start, start + 24)) for start in range(0, 120, 24)]
    assert again == [set(), {23}, {47}, {71}, {23, 95}]


def test_a_commit_with_the_controls_build_needs_no_anchor(project):
    project.same_build[6] = 5
    assert (run(project, [6]), project.built) == (set(), {5, 6})
    assert run(project, [7]) == {0, 6}


def test_earlier_commits_are_anchored_to_a_descendant():
    project = Project([CASE])
    assert [run(project, [x]) for x in range(9, 3, -1)][-1] == {5, 9}


@pytest.mark.parametrize("fate", ["does not build", "fails", "removed", "across a break"])
def test_the_control_takes_the_place_of_a_lost_anchor(project, fate):
    if fate == "does not build":
        project.broken.add(0)
    elif fate == "removed":
        del project.results[0]
    elif fate == "across a break":
        project.results[0][CASE] = measure([Plan(CASE, [arm(0)])], lambda *_: 9.0)[CASE].popitem()[
            1
        ]
    run(project, [6], lambda commit: 3.0 if commit else None)
    assert [run(project, [x]) for x in (7, 8, 9)] == [{6}, {7}, {5, 8}]
    assert levels.breaks(project.readings(CASE)[1:]) == []
    assert project.results[9][CASE].value == pytest.approx(1)


def test_series_that_began_at_many_commits_need_two_anchors():
    project = Project([timed("a"), timed("b")])
    for commit in range(12):
        project.cases += [timed(f"from {commit}")] * (commit in (1, 2, 3))
        run(project, [commit])
        assert len(project.built - {commit, commit - 1}) <= 2
    assert [x.record.anchor for x in project.results[11].values()] == ["0", "0", "3", "3", "3"]


def test_an_odd_reading_of_the_anchor_is_no_step(project):
    run(project, [6], lambda commit: 1.0 if commit else 0.5)
    assert 1 < project.results[6][CASE].value < 1.02


@pytest.mark.slow
def test_asv_run_times_the_anchor_and_stores_nothing_for_it(toy):
    commits = []
    for number in range(5):
        commits.append(toy.step(a=1 + 0.04 * number))
        toy.calls()
        toy.run("asv", "run", "HEAD^!", "-b", "'a'", LOAD=1 + number)
        if not number:
            anchor = toy.stored(commits[0])
    assert {commit for _, commit, _ in toy.calls()} == {commits[0], *commits[3:]}
    assert toy.stored(commits[0]) == anchor
    value, _, record = toy.stored(commits[4])
    assert (value, record.anchor) == (pytest.approx(1.16, rel=0.02), commits[0])
    assert list(toy.marks(commits[0], commits[4]).values()) == ["+"]
