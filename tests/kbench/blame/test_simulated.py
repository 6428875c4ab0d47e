"""Blame's search in one process, on stand-ins for the commits and the workers."""

import pytest

from kbench.history.blame import search as searching
from kbench.stats.design import ERROR_OF_RULING_OUT
from tests.kbench.blame.simulation import FAILS, SKIPS, blame


@pytest.mark.parametrize("seed", range(3))
def test_both_slowdowns_in_64_commits_are_named_past_a_broken_build(seed):
    slowed = [(1.3 if n >= 21 else 1) * (1.2 if n >= 47 else 1) for n in range(64)]
    # The broken commit is among the first to be tried.
    document, text = blame({"a": slowed, "b": [1] * 64}, broken={25}, noise=0.015, seed=seed)
    assert [(x["at"], x["benchmark"]) for x in document["culprits"]] == [("21", "a"), ("47", "a")]
    assert document["ranges"] == []
    first = document["culprits"][0]
    assert list(first) == ["at", "benchmark", "params", "ratio", "low", "high", "pairs", "causes"]
    assert 1 < first["low"] < 1.3 < first["high"]
    assert ("Stepped over commit 25" in text, "unmeasured" in text) == (True, False)


def test_what_cannot_be_told_apart_is_a_range():
    costs = {"a": [1, 2, 2, 2, 2, 2], "b": [1, 1, 1, 1.07, 1.07**2, 1.07**3]}
    document, text = blame(costs, broken={1})
    assert document["culprits"] == []
    ranges = {each["benchmark"]: each["among"] for each in document["ranges"]}
    assert ranges == {"a": ["1", "2"], "b": ["3", "4", "5"]}
    assert "(1 did not build)" in text


def test_a_noisy_history_with_no_slowdown_blames_nothing():
    for seed in range(10):
        assert blame({"a": [1] * 20}, noise=0.04, seed=seed)[0]["culprits"] == []


def test_a_clear_range_gives_its_evidence():
    document, text = blame({"a": [1] * 7, "new": [SKIPS] * 3 + [1] * 4}, broken={2})
    assert (document["verdict"], document["unmeasured"]) == ("clear", [])
    assert "a slowdown of more than 10% is ruled out in 2 of the suite's 40 cases" in text


def test_what_the_budget_left_unmeasured_is_named_and_not_judged():
    document, text = blame({"a": [1, 1, 2, 1, 1, 1, 1]}, budget=0)
    assert (document["verdict"], document["culprits"]) == ("not judged", [])
    assert document["unmeasured"] == ["1", "2", "3", "4", "5"]
    assert "5 commits of 7 went unmeasured" in text
    assert "commit 1; commit 2" in text
    assert "Not judged: 0 culprits" in text


def test_a_costly_case_that_the_budget_left_out_is_named_and_not_judged():
    document, _ = blame({"a": [1, 1], "b.time_compile": [1, 2]}, budget=0)
    assert document["verdict"] == "not judged"
    assert [each["benchmark"] for each in document["not_judged"]] == ["b.time_compile"]


@pytest.mark.parametrize("end", [0, 4])
def test_a_range_whose_end_does_not_build_is_not_judged(end):
    document, _ = blame({"a": [1] * 5}, broken={end})
    assert (document["verdict"], document["unmeasured"]) == ("not judged", [str(end)])


@pytest.mark.parametrize(("ending", "verdict"), [(FAILS, "failed"), (SKIPS, "lost")])
def test_the_commit_that_stopped_a_case_is_named_whatever_the_budget(ending, verdict):
    costs = {"a": [1] * 9 + [2] * 14 + [ending] * 17, "b": [1] * 31 + [ending] * 9}
    document, text = blame(costs, budget=0, broken={30})
    assert document["verdict"] == "slower"
    broken = [(x["benchmark"], x["among"], x["verdict"]) for x in document["broken"]]
    assert broken == [("a", ["23"], verdict), ("b", ["30", "31"], verdict)]
    assert [each["at"] for each in document["culprits"]] == ["9"]
    assert ending.cause in text


@pytest.mark.parametrize("costs", [[FAILS, 1, 1], [FAILS] * 3])
def test_a_case_that_fails_at_the_good_end_is_not_judged(costs):
    document, text = blame({"a": [1] * 3, "b": costs})
    assert document["verdict"] == "not judged"
    assert "b is not judged: it fails at commit 0: ValueError: off" in text


def test_a_noisy_slowdown_is_cleared_no_more_often_than_ruling_out_may_err():
    verdicts = [
        blame({"a": [1, 1], "noisy": [1, 1.3]}, noise={"noisy": 0.35}, seed=seed)[0]["verdict"]
        for seed in range(200)
    ]
    assert verdicts.count("clear") <= ERROR_OF_RULING_OUT * len(verdicts)


def test_a_suspect_that_stays_unsure_near_the_threshold_passes_with_its_bound():
    document, _ = blame({"a": [1, 1.1]}, noise=0.01)
    assert document["verdict"] == "clear"
    assert 0.1 < document["ruled_out"] < 0.2


def test_all_confirmations_together_keep_to_the_runs_false_alarm_rate(monkeypatch):
    alphas, run = [], searching.Comparison.run

    def noting(comparison, runner, cases):
        alphas.extend([comparison.design.alpha] * len(cases))
        return run(comparison, runner, cases)

    monkeypatch.setattr(searching.Comparison, "run", noting)
    document, _ = blame({name: [1, 1.5, 2, 3] for name in "abcd"})
    assert len(document["culprits"]) == len(alphas) == 12
    assert sum(alphas) <= 0.01


def test_a_speed_up_that_is_crossed_is_named_and_changes_no_verdict():
    document, text = blame({"a": [1] * 5 + [0.5] * 4, "b": [1] * 9})
    (faster,) = document["speed_ups"]
    assert (faster["among"], faster["benchmark"], document["verdict"]) == (["5"], "a", "clear")
    assert faster["ratio"] == pytest.approx(0.5, rel=0.02)
    assert "Faster: commit 5" in text


def test_a_search_that_finds_nothing_gives_the_ratios_between_its_ends():
    document, text = blame({"a": [1, 1, 1.03], "b": [2] * 3}, noise=0.0005)
    ratios = {each["benchmark"]: each["ratio"] for each in document["end_to_end"]}
    assert ratios == pytest.approx({"a": 1.03, "b": 1}, abs=0.005)
    heading, _, first, second, *_ = text.splitlines()
    assert heading == "Unconfirmed ratios: A is commit 0, and B is commit 2"
    assert (first.split()[0][:3], first.split()[-1], second.split()[-1]) == ("1.0", "a", "b")
