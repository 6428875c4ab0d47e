import hashlib
import subprocess
import sys

import pytest

from kbench.model.cases import Case

NEVER_ASKS = "it never asks for the benchmark fixture, so pytest-benchmark would time nothing"
TIMED = """
import pytest
from helpers import clock, spend

pytestmark = pytest.mark.benchmark(timer=clock, group="all")

@pytest.mark.parametrize("cost", [2, pytest.param(3, id="a b/c")])
def test_plain(benchmark, unit, cost):
    spend(100)
    assert benchmark(spend, seconds=cost * unit) == cost * unit

class TestGroup:
    def test_method(self, benchmark):
        benchmark.extra_info["size"] = 1
        benchmark(spend, 4)

def test_wrong(benchmark):
    assert benchmark(spend, 1) == 2

@pytest.mark.skipif(True, reason="needs a GPU")
def test_skipped(benchmark):
    pass

def test_reads_statistics(benchmark):
    benchmark(spend, 1)
    assert benchmark.stats["mean"] < 9

def test_unused(benchmark):
    pass

def test_no_benchmark():
    raise AssertionError
"""
HELPERS = """
now = [0.0]
def clock():
    return now[0]
def spend(seconds):
    now[0] += seconds
    return seconds
"""
PEDANTIC = """
import pytest

@pytest.fixture
def resource():
    note("open")
    yield
    note("close")

def test_with_setup(benchmark, resource):
    def setup():
        note("setup")
        return (1,), {"b": 2}
    def target(a, b):
        note("call", a, b)
        return a + b
    teardown = lambda *args, **kwargs: note("teardown", args, kwargs)
    note(benchmark.pedantic(target, setup=setup, teardown=teardown, rounds=3, warmup_rounds=1))

def test_iterations(benchmark):
    note(benchmark.pedantic(lambda x: note("call", x) or x, args=(5,), rounds=2, iterations=3))

def test_once(benchmark):
    benchmark.pedantic(note, args=("cold",))
"""
INDIRECT = """
import asyncio, pytest
from helpers import clock, spend

timed = pytest.mark.benchmark(timer=clock)

@timed
def test_in_a_thread(benchmark):
    async def work():
        return spend(3)
    async def main():
        loop = asyncio.get_running_loop()
        call = lambda: asyncio.run_coroutine_threadsafe(work(), loop).result()
        assert await asyncio.to_thread(benchmark, call) == 3
    asyncio.run(main())

@pytest.fixture
def bench(request):
    return request.getfixturevalue("benchmark")

def test_through_a_fixture(bench):
    bench._timer = clock
    bench(spend, 4)

@timed
def test_by_name(request):
    assert request.config.cache.get("seen", None) is None
    request.config.cache.set("seen", 1)
    request.getfixturevalue("benchmark")(spend, 5)

def test_never(request):
    pass

def test_unrelated(tmp_path):
    raise AssertionError
"""
SHAPES = """
import pytest

@pytest.mark.parametrize("shape", {})
def test_a(benchmark, shape):
    note(shape)
    benchmark.pedantic(int)
"""
SETTINGS = """
[tool.pytest.ini_options]
addopts = "--cov=everything -n 8 --benchmark-skip"
filterwarnings = ["error"]
option_of_a_missing_plugin = 1
"""


def test_fixtures_parameters_marks_and_assertions_hold(project):
    project.write("tests/test_speed.py", TIMED, "pytest_benchmark")
    project.write("tests/helpers.py", HELPERS)
    project.write(
        "tests/conftest.py", "import pytest\nunit = pytest.fixture(lambda: 5, name='unit')"
    )
    project.write("pyproject.toml", SETTINGS)
    assert "tests.test_speed.TestGroup.test_method" in project.cases()
    assert project.measure() == {
        "test_plain('2')": 10,
        "test_plain('a b/c')": 15,
        "test_method": 4,
        "test_wrong": ("failed", "AssertionError: assert 1 == 2"),
        "test_skipped": ("skipped", "needs a GPU"),
        "test_reads_statistics": (
            "failed",
            "UnsupportedError: kbench cannot honour benchmark.stats",
        ),
        "test_no_benchmark": ("skipped", NEVER_ASKS),
        "test_unused": ("failed", "UsageError: the benchmark ended before it timed anything"),
    }
    assert {x.name for x in project.home.iterdir()} <= {"tests", "pyproject.toml", "env"}


def test_pedantic_makes_the_calls_that_pytest_benchmark_makes(project):
    project.write("test_exact.py", PEDANTIC, "pytest_benchmark")
    order = [f"test_exact.py::test_{name}" for name in ("iterations", "once", "with_setup")]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *order], env={}, check=True)
    real = project.noted()
    assert all(seconds > 0 for seconds in project.measure().values())
    assert project.noted() == real


def test_a_conftests_error_and_options(project):
    project.write("test_a.py", "def test_a(benchmark): benchmark(int)", "pytest_benchmark")
    project.write("conftest.py", "import absent")
    with pytest.raises(AssertionError, match="No module named 'absent'"):
        project.cases()
    hooks = """
    def pytest_addoption(parser):
        parser.addoption("--slow", action="store_true")
    def pytest_collection_modifyitems(config, items):
        items[:] = items if config.getoption("--slow") else []
    def pytest_benchmark_update_json(output_json):
        pass
    """
    project.write("conftest.py", hooks)
    assert not project.cases()
    project.keys["kbench"]["pytest_args"] = ["--slow"]
    assert list(project.cases()) == ["test_a.test_a"]


def test_the_fixture_in_a_thread_and_by_name(project):
    project.write("test_a.py", INDIRECT, "pytest_benchmark")
    project.write("helpers.py", HELPERS)
    assert project.measure() == {
        "test_in_a_thread": 3,
        "test_through_a_fixture": 4,
        "test_by_name": 5,
        "test_never": ("skipped", NEVER_ASKS),
    }
    assert not (project.home / ".pytest_cache").exists()


def test_a_case_is_identified_by_its_values(project):
    def about(shapes):
        project.keys["kbench"] = {}
        project.write("test_a.py", SHAPES.format(shapes), "pytest_benchmark")
        return next(iter(project.cases().values())).about

    before, after = about("[(1, 2), 7]"), about("[(3, 4), (1, 2), 7]")
    assert after["params"] == [["'shape0'", "'shape1'", "'7'"]]
    assert after["values"][1:] == before["values"]
    assert (after["values"][0] not in before["values"], after["values"][2]) == (True, "")
    project.cases = lambda: {"shape0": Case.all_of(before)[0]}
    project.measure()
    assert project.noted() == ["(1, 2)"]


def test_flags_that_change_what_is_timed_change_the_version(project):
    def version(*flags):
        project.keys["kbench"]["pytest_args"] = list(flags)
        return project.cases()["test_a.test_a"].about["version"]

    code = "def test_a(benchmark): benchmark(int)\n"
    project.write("test_a.py", code, "pytest_benchmark")
    stored = hashlib.sha256(f"{code}('', False)".encode()).hexdigest()
    assert version("--benchmark-min-rounds=3", "--benchmark-timer=time.perf_counter") == stored
    flags = "--benchmark-timer=time.process_time", "--benchmark-disable-gc", "--benchmark-warmup=on"
    assert len({stored, *map(version, flags)}) == 4
