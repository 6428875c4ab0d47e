"""No commit is measured on a file that another has written."""

import dataclasses

import pytest

pytestmark = pytest.mark.slow

CACHED = """
import os, pathlib
FILE = pathlib.Path({folder!r}, "data")
class Cached:
    def setup_cache(self):
        FILE.write_text(os.environ["COST"])
    def track_first(self):
        return int(FILE.read_text())
    def track_second(self):
        return int(FILE.read_text())
"""
IMPORTED = """
import os, pathlib
FILE = pathlib.Path({folder!r}, "data")
FILE.write_text(os.environ["COST"])
def track_it():
    return int(FILE.read_text())
"""
FIXTURES = """
import os, pathlib, pytest
now = [0.0]
pytestmark = pytest.mark.benchmark(timer=lambda: now[0])

def timed(benchmark, folder):
    (file := folder / "data").write_text(os.environ["COST"])
    def spend():
        note(folder.name, os.environ["COST"])
        now[0] += int(file.read_text())
    benchmark.pedantic(spend, rounds=4)

def test_fixed(benchmark):
    timed(benchmark, pathlib.Path("tests"))

def test_temporary(benchmark, tmp_path):
    timed(benchmark, tmp_path)
"""


def arms(project, **variables):
    each = (project._arm(COST=cost, **variables) for cost in "12")
    return [dataclasses.replace(arm, commit=arm.variables["COST"]) for arm in each]


@pytest.fixture
def cached(project):
    project.write("bench/__init__.py", "")
    project.write("bench/a.py", CACHED.format(folder=str(project.home)))
    project.keys["benchmark_dir"] = "bench"
    return project


def test_a_setup_cache_is_made_again_for_each_commit(cached):
    assert cached.together(*arms(cached)) == {"track_first": [1, 2], "track_second": [1, 2]}


def test_a_file_that_an_import_writes(cached):
    cached.write("bench/a.py", IMPORTED.format(folder=str(cached.home)))
    assert cached.together(*arms(cached)) == {"track_it": [1, 2]}


def test_workers_that_share_a_host_refuse_it(cached):
    for causes in cached.together(*arms(cached, KBENCH_HAS_NEIGHBOURS="1")).values():
        assert all("it keeps data at a fixed path" in cause for cause in causes)


def test_only_a_fixture_with_a_fixed_path_ends_the_interleaving(project):
    project.write("tests/test_a.py", FIXTURES, "pytest_benchmark")
    assert project.together(*arms(project)) == {"test_fixed": [1, 2], "test_temporary": [1, 2]}
    calls = [line.split() for line in project.noted()]
    fixed = [cost for folder, cost in calls if folder == "tests"][-8:]
    temporary = [cost for folder, cost in calls if folder != "tests"][-8:]
    assert (len(set(fixed[:4])), len(set(temporary[:4]))) == (1, 2)
