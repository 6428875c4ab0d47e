"""Real workers, on what only they can show: the files that a case opens."""

import shutil

import pytest

from tests.kbench.toy import WORK

pytestmark = pytest.mark.slow

READS_DATA = """
import pathlib
FOLDER = pathlib.Path(__file__).resolve().parents[1] / "inputs"

class Data:
    clock, repeat = 0.0, 3
    def setup_cache(self):
        return float(next(FOLDER.glob("a*")).read_text())
    def timer(self):
        return self.clock
    def time_it(self, cached):
        self.clock += toy.COST["a"] * cached * float(next(FOLDER.glob("b*")).read_text())

def track_readme():
    return len((pathlib.Path(toy.__file__).parents[4] / "project/README").read_text())
"""


def value(toy, commit, name):
    (results,) = toy.results(commit)
    return results.get_result_value(name, [])[0]


def test_edited_data_give_true_values_and_the_parent_is_compared(toy):
    toy.append("benchmarks/suite.py", READS_DATA)
    commits = []
    for name, cost in (("", 1), ("a", 1), ("b", 2)):
        for each in name or "ab":
            toy.append(f"inputs/{each}", "0" if name else "1")
        commits.append(toy.step(a=cost))
        toy.run("asv", "run", "HEAD^!", "-b", "Data")
    assert [value(toy, x, "suite.Data.time_it") for x in commits] == pytest.approx([1, 10, 200])
    assert toy.marks("HEAD~2", "HEAD~1") == {}
    assert toy.marks("HEAD~1", "HEAD") == {"suite.Data.time_it": "+"}
    assert toy.marks("HEAD~2", "HEAD") == {"suite.Data.time_it": "x"}
    assert toy.regressions() == {("suite.Data.time_it", commits[2])}


def test_a_benchmark_that_opens_the_checkout_is_measured_at_each_commit(toy):
    toy.append("benchmarks/suite.py", READS_DATA)
    commits = [toy.step(), toy.step()]
    toy.run("asv", "run", "trunk", "-b", "readme")
    assert [value(toy, commit, "suite.track_readme") for commit in commits] == [6, 12]


def test_a_run_with_fewer_parameters_loses_no_other_result(toy):
    commit = toy.step(b=5)
    toy.run("asv", "run", "HEAD^!", "-b", WORK)
    suite = toy.path / "benchmarks/suite.py"
    suite.write_text(suite.read_text().replace('["a", "b"]', '["a"]'))
    toy.run("asv", "run", "HEAD^!", "-b", WORK)
    assert toy.stored(commit, "b")[0] == pytest.approx(5, rel=0.02)


VERSIONED = """
from kbench.harness import Benchmark
SIZE = 2

class Sized(Benchmark):
    def device_count(self):
        return 0
    def track_items(self):
        return 1000 * SIZE
"""


def test_an_edit_that_versions_toml_has_not_seen_is_never_carried_over(scratch):
    shutil.rmtree(suite := scratch.path / "benchmarks")
    scratch.append("benchmarks/__init__.py", "")
    scratch.append("benchmarks/sized.py", VERSIONED)
    scratch.append("benchmarks/workloads.toml", "")
    scratch.run("kbench", "versions", "--keep")
    commits = [scratch.commit("First")]
    scratch.run("asv", "run", "HEAD^!")
    (suite / "sized.py").write_text(VERSIONED.replace("SIZE = 2", "SIZE = 4"))
    commits.append(scratch.commit("Second"))
    scratch.run("asv", "run", "HEAD^!")
    assert [value(scratch, x, "sized.Sized.track_items") for x in commits] == [2000, 4000]
    assert "Nothing is slower" in scratch.run("kbench", "regressions")
