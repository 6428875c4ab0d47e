"""Results that `asv run` stored at 18a9f2b, under today's list of benchmarks."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.kbench.report.store import discover
from tests.kbench.scratch import Scratch, shared_folder

STORED = Path(__file__).parent / "18a9f2b/results"
TIME, PUT = "kernels.rope.Rope.time_to_completion", "dispatch.DevicePut.time_to_completion"


@pytest.fixture
def repo(tmp_path, tmp_path_factory):
    """The files as they were written, but for the commits that they name."""
    repo = Scratch(tmp_path / "a repo", shared_folder(tmp_path_factory))
    results = repo.path / ".asv/results"
    shutil.copytree(STORED, results)
    (results / "benchmarks.json").write_text(json.dumps(discover() | {"version": 2}))
    repo.stored = []
    for released in ("961a197c", "18a9f2be"):
        (path,) = results.glob(f"desk/{released}-*")
        commit, text = repo.commit(released), path.read_text()
        repo.stored.append(json.loads(text)["results"])
        path.unlink()
        moved = path.with_name(path.name.replace(released, commit[:8]))
        moved.write_text(re.sub(rf"{released}\w+", commit, text))
    return repo


def test_asv_compare_has_every_stored_value(repo):
    table = repo.run("asv", "compare", "HEAD~1", "HEAD")
    before, after = (stored[PUT][0][0] for stored in repo.stored)
    assert re.search(rf"{after / before:.2f} +\| {PUT}", table)
    measured = sum(x == x for values, *_ in repo.stored[0].values() for x in values)
    assert len(re.findall(r"^\|[-+ ]+\| \d[^|]*\| \d", table, re.MULTILINE)) == measured
    assert "failed" not in table


def test_asv_show_has_every_stored_benchmark(repo):
    shown = repo.run("asv", "show", "HEAD")
    assert [name for name in repo.stored[1] if name not in shown] == []
    assert f"{repo.stored[1][PUT][0][0] * 1e6:.3g}" in shown
    assert "failed" not in shown


def test_the_site_and_the_report_have_every_stored_value(repo):
    repo.run("kbench", "report")
    site = repo.path / ".asv/html"
    (graph,) = site.glob(f"graphs/arch*/**/{TIME}.json")
    for (_, plotted), stored in zip(json.loads(graph.read_text()), repo.stored, strict=True):
        assert sorted(filter(None, plotted)) == sorted(x for x in stored[TIME][0] if x == x)
    assert '"failed"' not in (site / "results.csv").read_text()
    assert "no rates" not in (site / "report.html").read_text()
