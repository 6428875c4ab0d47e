"""Results that `asv run` stored at each release, under today's list of benchmarks."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.kbench.report.store import discover
from tests.kbench.scratch import Scratch, shared_folder

TIME, PUT = "kernels.rope.Rope.time_to_completion", "dispatch.DevicePut.time_to_completion"
# By release, the commits that it measured. The second of d5a0d90's slows rope, and breaks argmin.
COMMITS = {
    "18a9f2b": ("961a197c", "18a9f2be"),
    "d5a0d90": ("d5a0d906", "29c1e06d"),
    "6314b25": ("bd397a4b", "6314b257"),
}


@pytest.fixture
def repo(request, tmp_path, tmp_path_factory):
    """The files as they were written, but for the commits that they name."""
    repo = Scratch(tmp_path / "a repo", shared_folder(tmp_path_factory))
    results, repo.stored = repo.path / ".asv/results", []
    for release in request.param.split():
        shutil.copytree(Path(__file__).parent / release / "results", results, dirs_exist_ok=True)
        for released in COMMITS[release]:
            (path,) = results.glob(f"desk/{released}-*")
            commit, text = repo.commit(released), path.read_text()
            repo.stored.append(json.loads(text)["results"])
            path.unlink()
            moved = path.with_name(path.name.replace(released, commit[:8]))
            moved.write_text(re.sub(rf"{released}\w+", commit, text))
    (results / "benchmarks.json").write_text(json.dumps(discover() | {"version": 2}))
    return repo


each_release = pytest.mark.parametrize("repo", COMMITS, indirect=True)


@each_release
def test_asv_compare_has_every_stored_value(repo):
    table = repo.run("asv", "compare", "HEAD~1", "HEAD")
    before, after = (stored[PUT][0][0] for stored in repo.stored)
    ratio = re.search(rf"([\d.]+) +\| {PUT}", table)[1]  # asv drops a ratio's trailing zeros.
    assert float(ratio) == round(after / before, 2)
    measured = sum(x == x for values, *_ in repo.stored[0].values() for x in values)
    assert len(re.findall(r"^\|[-+! ]+\| \d", table, re.MULTILINE)) == measured
    assert table.count("failed") == failures(repo)


def failures(repo):
    return sum(values.count(None) for values, *_ in repo.stored[-1].values())


@each_release
def test_asv_show_has_every_stored_benchmark(repo):
    shown = repo.run("asv", "show", "HEAD")
    assert [name for name in repo.stored[1] if name not in shown] == []
    assert f"{repo.stored[1][PUT][0][0] * 1e6:.3g}" in shown
    assert ("failed" in shown) == bool(failures(repo))


@each_release
def test_the_site_and_the_report_have_every_stored_value(repo):
    repo.run("kbench", "report")
    site = repo.path / ".asv/html"
    (graph,) = site.glob(f"graphs/arch*/**/{TIME}.json")
    for (_, plotted), stored in zip(json.loads(graph.read_text()), repo.stored, strict=True):
        assert sorted(filter(None, plotted)) == sorted(x for x in stored[TIME][0] if x == x)
    assert (site / "results.csv").read_text().count('"failed"') == failures(repo)
    assert "no rates" not in (site / "report.html").read_text()


@pytest.mark.parametrize("repo", ["18a9f2b d5a0d90"], indirect=True)
def test_two_releases_meet_at_a_break_and_stored_causes_are_read(repo):
    assert re.search(rf"\| x .*{PUT}", repo.run("asv", "compare", "HEAD~2", "HEAD~1"))
    text = repo.run("kbench", "regressions", expect=1)
    assert "Wrong results in 1 case. 1 slowdown: rope 5.03\xd7 slower." in text
    assert re.search(
        r"5\.03\xd7 .*Cause: kernellib/\S+:\d+: added .*Rope.time_to_completion", text, re.DOTALL
    )
    assert "WrongResultError" in text


@pytest.mark.slow
@each_release
def test_an_unedited_suite_continues_the_stored_series(repo, request, tmp_path):
    release = request.node.callspec.params["repo"]
    workload = "bhds_f32" if release == "d5a0d90" else "bhsd_f32"
    commit, count = repo.commit("Next"), f"Rope.track_call_bytes.*{workload}.*baseline"
    repo.run("asv", "run", "HEAD^!", "--machine=desk", "-b", PUT, "-b", count, HOME=tmp_path)
    (results,), table = repo.results(commit), repo.run("asv", "compare", "HEAD~1", "HEAD")
    assert len(re.findall(rf"^\| +\| \d.* 1\.00 +\| \S*({PUT}|{count})", table, re.MULTILINE)) == 2
    (stats,) = results.get_result_stats(PUT, [])
    if release == "6314b25":
        assert "across a break in" not in table
        assert stats["record"]["origin"] in json.dumps(repo.stored[-1][PUT])
    else:  # An earlier method timed it, and so only the count is on the same scale.
        assert "across a break in 1 result." in table
