"""Plain asv commands on the engine, over a toy project whose true times are known."""

import itertools
import json
import math
import pstats
import re
import signal
import time

import psutil
import pytest
from asv._stats import is_different

from tests.kbench.toy import SIZE, WORK

A, B = f"{WORK}('a')", f"{WORK}('b')"


def test_commits_are_measured_together_and_equal_builds_once(toy):
    first, same, slower = toy.step(), toy.step(), toy.step(a=1.2, size=16)
    output = toy.run("asv", "run", "ALL")
    assert "3 commits, 2 distinct builds" in output
    ratio = re.search(rf"{re.escape(A)} .* (\d\.\d+)x at {slower[:8]}", output)[1]
    assert float(ratio) == pytest.approx(1.2, rel=0.02)
    assert "left]" in output
    assert "n/a" not in output

    calls = [(commit, process) for kind, commit, process in toy.calls() if kind == "a"]
    calls = calls[: [commit for commit, _ in calls].index(same)]  # The rest seek the cause.
    assert {commit for commit, _ in calls} == {first, slower}
    spells = len(list(itertools.groupby(calls)))
    assert spells >= 2 * len(set(calls)), "each process is to be interrupted by the other's turns"

    (value, samples, record), copy, changed = map(toy.stored, (first, same, slower))
    assert copy == (value, samples, record)
    assert (record.shared, changed[2].shared) == (True, False)
    assert 0 < record.resolution < 0.1
    assert (len(samples), len(toy.stored(slower, "b")[1])) == (7, 2), "only doubt gets more sets"
    assert is_different(samples, changed[1], None, None), "asv's own rank test can flag it"
    assert toy.marks(first, same) == {}
    assert toy.marks(same, slower) == {A: "+", SIZE: "+"}
    assert toy.regressions() == {(A, slower), (SIZE, slower)}
    shown = toy.run("asv", "show", same, "--details")
    why = "since they install the same files"
    assert (
        f"{A}: shared with other commits {why}, replicates: 7, smallest visible change: " in shown
    )


def test_a_control_joins_runs_under_different_loads(toy):
    commits = [toy.step(), toy.step(b=1.001), toy.step(a=1.2), toy.step(a=1.2)]
    for commit, load in zip(commits, (1, 3, 0.5, 9), strict=True):
        toy.calls()
        toy.run("asv", "run", f"{commit}^!", LOAD=load)
    assert toy.calls() == [], "the last build is its control's"
    events = (toy.path.parent / "events").read_text()
    assert len(set(re.findall(rf"watched a {commits[3]} (\d+)", events))) == 1
    values, _, records = zip(*map(toy.stored, commits), strict=True)
    assert values == pytest.approx([1, 1, 1.2, 1.2], rel=0.02)
    assert [record.raw for record in records] == pytest.approx([1, 3, 0.6, 0.6], rel=0.02)
    assert toy.marks(commits[0], commits[1]) == {}
    assert toy.marks(commits[0], commits[3]) == {A: "+"}
    assert toy.regressions() == {(A, commits[2])}


@pytest.mark.slow
def test_older_commits_are_joined_to_a_descendant(toy):
    old, new = toy.step(), toy.step(a=1.5)
    toy.run("asv", "run", f"{new}^!")
    toy.run("asv", "run", f"{old}^!", LOAD=4)
    assert toy.stored(old)[0] == pytest.approx(1, rel=0.02)
    assert toy.marks(old, new) == {A: "+"}


def test_results_of_the_released_method_get_a_break_and_no_step(toy):
    old = [toy.step(), toy.step()]
    toy.run("asv", "run", "ALL")
    for path in (toy.path / ".asv/results").glob("*/*-*.json"):
        text = json.loads(path.read_text())
        del text["result_columns"][text["result_columns"].index("stats_record") :]
        path.write_text(json.dumps(text))
    new = [toy.step(size=9), toy.step(a=1.3, size=9)]
    assert "2 series have a break" in toy.run("kbench", "run", "HEAD~2..HEAD", LOAD=5)
    assert toy.marks(old[1], new[0]) == {SIZE: "+"}, "the earlier commit was timed again"
    assert toy.regressions() == {(SIZE, new[0]), (A, new[1])}
    index = json.loads((toy.path / ".asv/html/index.json").read_text())
    (revision,) = index["benchmarks"][WORK]["breaks"]
    assert index["revision_to_hash"][str(revision)] == new[0]


@pytest.mark.slow
def test_a_long_range_is_taken_in_joined_stretches(toy):
    commits = [toy.step(a=1 + 0.3 * (i >= 24)) for i in range(26)]
    output = toy.run("asv", "run", "ALL", "-b", A)
    assert "Measuring 24 commits" in output
    assert toy.regressions() == {(A, commits[24])}


AS_IF_ELSEWHERE = """
import sys
from asv import main
from kbench.commands.asv import run
from kbench.measure.runner import LocalRunner
run.COMMITS_AT_ONCE, LocalRunner.measures_here = 2, False
sys.exit(main.main())
"""
WAITS_FOR_A_BUILD = """
import os, time
def track_whether_it_was_built():
    for _ in range(300):
        if os.path.exists(os.environ["EVENTS"] + " of the third"):
            return 1
        time.sleep(0.1)
    return 0
"""


@pytest.mark.slow
def test_the_next_stretch_is_built_while_other_machines_measure(toy):
    toy.append("elsewhere.py", AS_IF_ELSEWHERE)
    toy.append("benchmarks/waiting.py", WAITS_FOR_A_BUILD)
    first = toy.step()
    toy.step(size=9)
    toy.append("install.py", "import os\nif 'a=3' in open('toy/__init__.py').read():\n")
    toy.append("install.py", "    open(os.environ['EVENTS'] + ' of the third', 'w')\n")
    third = toy.step(a=3)
    toy.step(a=3.001)
    toy.run("elsewhere", "run", "ALL", "-b", A, "-b", "waiting")
    (results,) = toy.results(first)
    assert results.get_result_value("waiting.track_whether_it_was_built", []) == [1]
    assert toy.regressions() == {(A, third)}


@pytest.mark.slow
def test_a_run_ends_with_what_changed_and_what_it_cost(toy):
    toy.step(), toy.step()
    assert "2 of the 4 results took a measurement" in toy.run("asv", "run", "ALL", "-b", "time_")
    slow = toy.step(b=1.5)
    output = toy.run("asv", "run", "HEAD^!", "-b", "time_")
    assert re.search(rf"At {slow[:8]}, 1 case rose, by up to 1\.(49|5\d)x, and 0 fell", output)
    assert re.search(r"Measured 2 cases and carried 0 over.*\n.*It took \d+ s: .*measuring", output)
    toy.step(b=1.5)
    output = toy.run("asv", "run", "HEAD^!", "-b", "time_")
    assert ("Measured 0 cases and carried 2 over" in output, "rose" in output) == (True, False)


@pytest.mark.slow
def test_remeasuring_turns_sharing_off(toy):
    commits = {toy.step(), toy.step()}
    toy.run("asv", "run", "ALL", "-b", A, KBENCH_REMEASURE=1)
    assert {commit for _, commit, _ in toy.calls()} == commits
    assert not any(toy.stored(commit)[2].shared for commit in commits)
    assert "must be 0 or 1" in toy.run("asv", "run", expect=1, KBENCH_REMEASURE="yes")


@pytest.mark.slow
def test_quick_steps_dry_run_rounds_and_parallel(toy):
    commits = [toy.step(a=1 + i) for i in range(5)]
    toy.run("asv", "run", "ALL", "--dry-run", "--quick", "--steps=2", "-j2", "-b", A)
    assert len({commit for _, commit, _ in toy.calls()}) == 2
    assert [toy.results(commit) for commit in commits] == [[]] * 5
    toy.run("asv", "run", "HEAD^!", "--quick", "-b", A)
    assert len(toy.calls()) == 1
    assert "total" in toy.run("asv", "run", "HEAD^!", "-a", "rounds=5", "-b", A, "--durations")
    assert len(toy.stored(commits[-1])[1]) == 5


@pytest.mark.slow
def test_the_skip_flags(toy):
    good, failing = toy.step(), toy.step(a=None)
    toy.run("asv", "run", "ALL", "-b", A, expect=2)

    def measured(*flags, expect=0):
        toy.calls()
        toy.run("asv", "run", "ALL", *flags, expect=expect)
        return {call[:2] for call in toy.calls()}

    assert measured("--skip-existing-commits") == set()
    assert measured("--skip-existing") == {("b", good), ("b", failing)}
    assert measured("--skip-existing") == set()
    assert measured("--skip-existing-successful", expect=2) == {("a", good), ("a", failing)}
    assert measured("--skip-existing-failed", "-b", A) == {("a", good)}


@pytest.mark.slow
def test_appended_samples_are_put_on_the_stored_scale(toy):
    commits = [toy.step(), toy.step(b=2)]
    toy.run("asv", "run", "ALL", "-b", A)
    before = toy.stored(commits[1])[1]
    toy.run("asv", "run", "ALL", "-b", A, "--append-samples", LOAD=7)
    value, samples, _ = toy.stored(commits[1])
    assert samples[:2] == before
    assert [value, *samples] == pytest.approx([1] * 5, rel=0.02)


@pytest.mark.slow
def test_python_same_stores_only_when_told_the_commit(toy):
    commit = toy.step(a=2)
    assert f"{A}  2.0" in toy.run("asv", "run", "--python=same", ASV_PYTHONPATH=toy.path)
    assert toy.results(commit) == []
    toy.run("kbench", "run", "--python=same", "--set-commit-hash=HEAD", ASV_PYTHONPATH=toy.path)
    assert toy.stored(commit)[0] == pytest.approx(2, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_loses_only_the_case_in_progress_and_leaves_nothing(toy, tmp_path, how):
    commits = [toy.step(), toy.step(a=2)]
    (temporary := tmp_path / "tmp").mkdir()
    with toy.start("asv", "run", "ALL", HANG="b", TMPDIR=temporary) as process:
        assert any(A in line for line in process.stdout)
        while "call b" not in (tmp_path / "events").read_text():
            time.sleep(0.05)
        others = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(how)
    assert len(others) > 2
    alive = psutil.wait_procs(others, timeout=20)[1]
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    assert list(temporary.glob("kbench*")) == []

    kept = toy.stored(commits[1])
    assert kept[0] == pytest.approx(2, rel=0.02)
    assert math.isnan(toy.stored(commits[1], "b")[0])
    toy.calls()
    toy.run("asv", "run", "ALL", "--skip-existing-commits")
    assert {kind for kind, *_ in toy.calls()} == {"b"}
    assert toy.stored(commits[1]) == kept


@pytest.mark.slow
def test_kbench_run_resumes_and_ends_with_a_short_summary(toy):
    toy.step()
    broken, slower = toy.step(broken=True), toy.step(a=2)
    failing = toy.step(a=2, b=None)
    with toy.start("kbench", "run", "ALL", HANG="b") as process:
        assert any(A in line for line in process.stdout)
        process.kill()
    toy.calls()
    output = toy.run("kbench", "run", "ALL", expect=1)
    assert "Resuming" in output
    assert {kind for kind, *_ in toy.calls()} == {"b"}
    summary = output.rpartition("\n\n")[2]
    assert f"{slower[:8]} a=2 b=1.0: 1 worse, 0 better\n" in summary
    ratio = re.search(rf"slower +(\S+) .* {re.escape(A)}", summary)[1]
    assert float(ratio) == pytest.approx(2, rel=0.02)
    assert f"commit {broken[:8]}: does not build" in summary
    assert f"commit {failing[:8]}: {B}: TypeError" in summary
    assert (toy.path / ".asv/html/report.html").as_uri() in summary


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--skip-save",)])
def test_find_and_continuous(toy, flags):
    commits = [toy.step(a=1 + 0.2 * (i >= 5), b=i + 1, broken=i == 1) for i in range(8)]
    assert f"found: {commits[5][:8]}" in toy.run("asv", "find", "HEAD", A, *flags)
    assert bool(toy.results(commits[0])) == (not flags)
    assert "DECREASED" in toy.run("asv", "continuous", commits[4], commits[5], "-b", A, expect=1)
    assert "NOT SIGNIFICANTLY" in toy.run("asv", "continuous", commits[5], commits[6], "-b", A)


@pytest.mark.slow
def test_profile_list_and_rm(toy):
    commit = toy.step()
    toy.run("asv", "profile", A, commit, "--output=profile")
    assert "time_work" in pstats.Stats(str(toy.path / "profile")).get_stats_profile().func_profiles
    toy.run("asv", "run", "--profile")
    assert toy.results(commit)[0].has_profile(WORK)
    assert toy.run("kbench", "list").splitlines()[-3:] == [A, B, SIZE]
    assert toy.run("kbench", "list", "-b", B).splitlines()[-1] == B
    before = toy.stored(commit)
    toy.run("asv", "rm", "-y", f"benchmark={SIZE}")
    assert toy.stored(commit) == before


@pytest.mark.slow
def test_a_run_in_which_nothing_builds_stores_failures(toy):
    broken, _ = toy.step(broken=True), toy.step()
    assert "does not build" in toy.run("asv", "run", f"{broken}^!", expect=2)
    assert toy.stored(broken) == (None, None, None)
