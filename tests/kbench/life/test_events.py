"""Single events of a project's life, and what the results then say."""

import json
import re

import pytest

from kbench.model.verdicts import Status
from kbench.report import regressions
from tests.kbench.life.world import COUNT, SECRET, TIME, World


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path, seed=0)
    world.commit(seconds=1.0, items=1000)
    return world


def step(world, seconds=1.0, items=1000, **how):
    world.commit(seconds, items)
    world.run(world.commits[-1:], **how)
    return world.verdict()


def values(verdict, name):
    (series,) = (each for each in verdict.series if each.name == name)
    return [point.result.number for point in series.points]


def listed(verdict):
    steps = (step for entry in verdict.slowdowns for step in entry.steps)
    return {(step.series.name, step.commit.position, round(step.ratio, 1)) for step in steps}


def reasons(verdict):
    found = json.loads(regressions.as_json(verdict))["not_judged"]
    assert (verdict.status == Status.NOT_JUDGED) == bool(found)
    return [each["reason"] for each in found]


@pytest.mark.parametrize(
    ("edit", "time", "count"),
    [({"size": 2}, 2, 2000), ({"rows": 2}, 2, 1000), ({"outside": 2}, 1, 2000)],
)
@pytest.mark.parametrize("slower", [1, 3])
def test_after_an_edit_values_are_true_and_the_parent_still_judges(
    world, edit, time, count, slower
):
    world.run(world.commits)
    world.edit_suite(**edit)
    verdict = step(world, seconds=slower)
    assert values(verdict, TIME) == pytest.approx([1, time * slower], rel=0.03)
    assert values(verdict, COUNT) == [1000, count]
    assert listed(verdict) == ({(TIME, 1, 3.0)} if slower > 1 else set())
    assert verdict.status == (Status.SLOWER if slower > 1 else Status.CLEAR)


def test_a_control_still_corrects_drift_after_a_remark_is_edited(world):
    world.run(world.commits)
    world.edit_suite(remark=1)
    assert values(step(world, seconds=2, drift=1.25), TIME) == pytest.approx([1, 2], rel=0.03)


def test_other_compiler_flags_are_not_taken_for_drift(world):
    world.run(world.commits)
    world.build_variables["CFLAGS"] = "-O0"
    assert values(step(world, seconds=2, drift=3), TIME) == pytest.approx([1, 6], rel=0.03)


def test_a_new_version_of_a_benchmark_is_judged_against_the_parent(world):
    world.run(world.commits)
    world.edit_suite(factor=5)
    assert listed(step(world, seconds=2)) == {(TIME, 1, 2.0)}


def test_a_slowdown_is_closed_by_a_fix_that_follows_an_edit(world):
    world.run(world.commits)
    assert step(world, seconds=2, items=3000).status == Status.SLOWER
    world.edit_suite(size=7)
    assert step(world, seconds=2, items=3000).status == Status.SLOWER
    assert step(world).status == Status.CLEAR


def test_measuring_a_commit_again_with_another_suite_keeps_both_its_steps(world):
    world.commit(2.0, 1000)
    world.commit(4.0, 1000)
    world.run(world.commits)
    world.edit_suite(size=3)
    world.run(world.commits[1:2])
    assert listed(world.verdict()) == {(TIME, 1, 2.0), (TIME, 2, 2.0)}


def test_a_commit_after_a_quick_parent_is_judged(world):
    world.run(world.commits, quick=True)
    assert listed(step(world, seconds=2)) == {(TIME, 1, 2.0)}


@pytest.mark.parametrize("how", [{"quick": True}, {"fails": True}])
@pytest.mark.parametrize("edit", [{}, {"factor": 2}])
def test_a_weaker_result_leaves_the_stored_one(world, how, edit):
    world.run(world.commits)
    step(world, seconds=2, items=2000)
    world.edit_suite(**edit)
    world.run(world.commits[-1:], **how)
    world.edit_suite(factor=1)
    world.run(world.commits, bench=["just-discover"])
    assert listed(world.verdict()) == {(TIME, 1, 2.0), (COUNT, 1, 2.0)}


@pytest.mark.parametrize("flag", ["skip_successful", "skip_existing_commits"])
def test_a_quick_result_does_not_count_as_existing(world, flag):
    world.run(world.commits)
    assert reasons(step(world, quick=True)) == ["break"]
    world.run(world.commits, **{flag: True})
    assert world.verdict().status == Status.CLEAR


def test_appending_to_a_result_of_another_suite_loses_nothing(world):
    world.run(world.commits)
    before = world.result_file(world.commits[0]).read_text()
    world.edit_suite(size=2)
    world.run(world.commits, append_samples=True)
    stored = json.loads(world.result_file(world.commits[0]).read_text())
    assert stored["results"] == json.loads(before)["results"]


def test_appending_to_a_time_of_an_earlier_method_loses_nothing(world):
    world.run(world.commits, bench=["time"])
    path = world.result_file(world.commits[0])
    path.write_text(path.read_text().replace('"method": 3', '"method": 2'))
    before = json.loads(path.read_text())["results"]
    world.run(world.commits, bench=["time"], append_samples=True)
    assert json.loads(path.read_text())["results"] == before


@pytest.mark.parametrize(("edit", "time"), [({}, 2), ({"size": 3}, 7.5)])
def test_results_without_a_fingerprint_go_on_only_under_an_unedited_suite(world, edit, time):
    world.run(world.commits)
    path = world.result_file(world.commits[0])
    text = re.sub(r', "suite": \{.*?\}(, "edition": "\w+")?', "", path.read_text())
    path.write_text(re.sub(r'"run": \d+', '"run": 1', text))
    assert '"code"' not in path.read_text()
    world.edit_suite(**edit)
    verdict = step(world, seconds=2, drift=1.25)
    assert values(verdict, TIME) == pytest.approx([1, time], rel=0.03)
    assert [len(series.breaks()) for series in verdict.series] == [len(edit)] * 2
    assert listed(verdict) == {(TIME, 1, 2.0)}


def test_a_file_that_is_named_after_a_secret_is_continued_and_loses_the_secret(world):
    world.run(world.commits)
    path = world.result_file(world.commits[0])
    stored = json.loads(path.read_text())
    stored["env_vars"] = {"TOY_API_KEY": SECRET, "KBENCH_SETTINGS": "12345678"}
    path.unlink()
    path.with_name(f"{path.stem}-TOY_API_KEY{SECRET}.json").write_text(json.dumps(stored))
    assert values(step(world, seconds=2, drift=1.25), TIME) == pytest.approx([1, 2], rel=0.03)
    world.run(world.commits[:1], bench=["track"])
    assert sorted(path.parent.glob("*-*")) == sorted(map(world.result_file, world.commits))
    assert listed(world.verdict()) == {(TIME, 1, 2.0)}


def test_one_commit_is_not_judged(world):
    world.run(world.commits)
    assert world.verdict().status == Status.NOT_JUDGED


@pytest.mark.parametrize("workers", [0, 5])
def test_a_run_that_was_killed_is_not_judged_until_it_is_finished(world, workers):
    world.run(world.commits)
    assert reasons(step(world, seconds=1.01, killed_after=workers)) == ["unfinished", "missing"]
    world.run(world.commits, skip_successful=True)
    assert world.verdict().status == Status.CLEAR


def test_a_missing_series_is_not_judged_until_it_is_accepted(world):
    world.run(world.commits)
    step(world, bench=["track"])
    verdict = step(world, bench=["track"])
    assert reasons(verdict) == ["missing"]
    assert "Compared 1 of the suite's 2 cases" in "\n".join(regressions.lines(verdict))
    world.accept(world.commits[1])
    assert world.verdict().status == Status.CLEAR


def test_a_benchmark_that_has_never_run_is_named_and_changes_no_status(world):
    world.run(world.commits, bench=["track"])
    verdict = step(world, bench=["track"])
    assert verdict.status == Status.CLEAR
    assert f"Never run: 1 benchmark ({TIME})." in "\n".join(regressions.lines(verdict))


def test_a_damaged_file_stops_no_run_and_is_never_overwritten(world):
    world.run(world.commits)
    step(world)
    (path := world.result_file(world.commits[1])).write_text("{")
    assert reasons(step(world)) == ["damaged"]
    world.run(world.commits[1:2])
    assert world.verdict().status == Status.CLEAR
    assert path.with_suffix(".damaged").read_text() == "{"


def test_a_count_that_rises_by_just_over_its_threshold_is_listed(world):
    world.run(world.commits)
    assert listed(step(world, items=1200)) == {(COUNT, 1, 1.2)}


def test_a_carriage_return_in_a_subject_is_text(world):
    world.run(world.commits)
    step(world, seconds=2)
    assert world.publish().slowdowns[0].commit.subject == "Commit\r1"
    world.accept(world.commits[1])
    assert world.verdict().status == Status.CLEAR
