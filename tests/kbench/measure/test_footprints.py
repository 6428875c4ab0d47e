"""A footprint spares watching a build, and a stale or damaged one costs only time."""

import dataclasses

import pytest

from kbench.measure import keys
from kbench.measure.host import Host
from kbench.model.cases import Case
from kbench.worker.protocol import SuiteRequests
from tests.kbench.scratch import installed_arm, library_of
from tests.kbench.stand_in import experiment_on, project_of, workers_of

SUITE = """
import os, pathlib
from kbench.harness import Benchmark, Skip, lazy_import

kl = lazy_import("kernellib")
ON_IMPORT = pathlib.Path({folder!r}, "on import").read_text()

class Call(Benchmark):
    def device_count(self):
        return 0

    def setup(self):
        if os.path.exists({folder!r} + "/skip"):
            raise Skip("not today")

    def lowered_program(self, series):
        self.prepare()
        when_watched = pathlib.Path({folder!r}, "when watched").read_text()
        names = "first", ON_IMPORT, when_watched, os.environ.get("CHOICE", "first")
        return repr([getattr(kl.toy, name)() for name in names])

    def track_it(self):
        return kl.toy.second()
"""
TOY = "def first():\n    return 1\ndef second():\n    return 2\n"


class Bench:
    """Two builds, which differ in `second`. As it is made, the suite calls only `first`."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "suite").mkdir()
        (folder / "suite/__init__.py").touch()
        (folder / "suite/calls.py").write_text(SUITE.format(folder=str(folder)))
        for name in ("on import", "when watched"):
            (folder / name).write_text("first")
        self.arms = [self.arm("a", TOY), self.arm("b", TOY.replace("2", "3"))]

    def arm(self, name, toy, **files):
        arm = installed_arm(name, self.folder / "builds")
        for file, text in {"__init__": "from . import toy", "toy": toy, **files}.items():
            (library_of(arm) / f"{file}.py").write_text(text)
        return arm

    def workers(self):
        places = {"benchmark_dir": self.folder / "suite", "env_dir": self.folder / "env"}
        return workers_of(project_of(launch_method="forkserver", **places))

    def case(self, host):
        with host.worker(self.arms[0], []) as worker:
            (benchmark,) = worker.ask(600, SuiteRequests.discover)
        return Case.all_of(benchmark)[0]

    def run(self):
        """Returns how many keys the builds have, and in how many the case was watched."""
        with self.workers() as workers:
            case, started, start = self.case(Host(workers)), [], workers.start
            workers.start = lambda *args: started.append(args) or start(*args)
            found = keys.find(Host(workers), {case: self.arms})[case]
        assert len(found) == len(self.arms)
        return len(set(found.values())), len(started)


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def edit_the_suite(bench):
    path = bench.folder / "suite/calls.py"
    path.write_text(path.read_text().replace('names = "first"', 'names = "second"'))


def set_a_variable(bench):
    bench.arms = [
        dataclasses.replace(arm, variables=arm.variables | {"CHOICE": "second"})
        for arm in bench.arms
    ]


@pytest.mark.parametrize(
    "change",
    [
        edit_the_suite,
        set_a_variable,
        lambda bench: (bench.folder / "on import").write_text("second"),
        lambda bench: (bench.folder / "when watched").write_text("second"),
    ],
)
def test_a_stale_footprint_is_passed_over(bench, change):
    assert bench.run() == (1, 1)
    change(bench)
    assert bench.run() == (2, 2)


def test_a_later_run_watches_nothing_unless_the_cache_is_damaged(bench):
    bench.arms.append(bench.arm("c", TOY.replace("1", "4")))
    assert [bench.run(), bench.run()] == [(2, 2), (2, 0)]
    (path,) = bench.folder.glob("env/footprints/*/*")
    whole = path.read_bytes()
    for damaged in (whole[:-9], b"\xff", whole.replace(b'"own":"', b'"own":"","was":"')):
        assert damaged != whole
        path.write_bytes(damaged)
        assert bench.run() == (2, 2)


@pytest.mark.parametrize(
    "first",
    [
        "from . import other; return getattr(other, 'size'.upper())",
        "from . import other; import inspect; return inspect.getsource(other.idle)",
        "from . import other; return vars(other)['size'.upper()]",
    ],
)
def test_what_is_reached_without_being_named_is_in_the_footprint(bench, first):
    toy, other = f"def first():\n    {first}", "SIZE = {0}\ndef idle():\n    return {0}"
    bench.arms = [bench.arm(name, toy, other=other.format(name)) for name in "12"]
    assert bench.run() == (2, 2)


def test_a_module_that_did_not_compile_is_in_the_footprint(bench):
    toy = "def first():\n    try: from . import other\n    except SyntaxError: return 1"
    bench.arms = [bench.arm("mended", toy, other=""), bench.arm("broken", toy, other="(")]
    assert bench.run() == (2, 2)


def test_a_skip_that_no_longer_happens_shares_no_result(bench):
    (bench.folder / "skip").touch()
    assert bench.run() == (1, 1)
    (bench.folder / "skip").unlink()
    with bench.workers() as workers:
        wanted = {(case := bench.case(Host(workers))): bench.arms}
        experiment = experiment_on(Host(workers), wanted)
        assert experiment.is_to_be_skipped(case)
        experiment.take_block(wanted, 0)
    assert experiment.readings(case)[0] == dict(zip(bench.arms, (2, 3), strict=True))
