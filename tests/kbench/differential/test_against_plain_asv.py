"""One ordinary suite under plain asv and under the plugin, which may change only the precision."""

import collections
import itertools
import json
import math
import os
import re
import shutil
import socket
import sys
from pathlib import Path

import jax
import pytest
from asv.results import iter_results

from tests.kbench.scratch import ROOT, Scratch, git, record_in

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("longest")]

SETUP = """
import setuptools
setuptools.setup(
    name="toy", version="{v}", py_modules=["toy", "only_in_{v}"], scripts=["toy-script"],
    entry_points=dict(console_scripts=["toy-entry = toy:main"]),
    data_files=[("share/toy", ["data/n.txt"]), ("lib/python{python}/site-packages", ["toy.pth"])],
)
"""
PIP = "python -m pip"
CONFIG = {
    "version": 1,
    "project": "toy",
    "repo": ".",
    "branches": ["trunk"],
    "environment_type": "virtualenv",
    "matrix": {"req": {"jax": [jax.__version__]}},
    "benchmark_dir": "suite",
    "build_command": [f"{PIP} wheel --no-deps --no-build-isolation -w {{build_cache_dir}} ."],
    "install_command": [
        f"in-dir={{env_dir}} {PIP} install --no-deps --force-reinstall {{wheel_file}}",
        "python -c \"import shutil, sys; shutil.copy('data/n.txt', sys.prefix + '/copied.txt')\"",
    ],
    "uninstall_command": [],
    "regressions_thresholds": {".": 100},  # Seeking the cause of every step would take minutes.
}
PLUGIN = {"plugins": [".kbench.plugin"]}
# Planted in a time or a peak, by commit.
RATIOS = {
    "timing.Steady.time_it": [1, 2, 3],
    "timing.SetupBeforeEachSample.time_it": [1, 2, 3],
    "timing.WarmedUp.time_it": [1, 2, 3],
    "timing.WithoutGarbageCollection.time_it": [1, 2, 3],
    "with_jax.FirstCall.time_it": [1, 1, 1],
}
HARNESS = """
import os, site
from kbench.harness import Benchmark
class Files(Benchmark):
    def track_data(self):
        return int(open(site.PREFIXES[0] + "/share/toy/n.txt").read())
    def track_script(self):
        return int(os.popen("toy-script").read())
"""
CHECKOUT = """
import os
def track_files():
    return len(os.listdir(os.environ["ASV_BUILD_DIR"] + "/data"))
"""
Run = collections.namedtuple("Run", "values records notes config")


class Project(Scratch):
    def __init__(self, path):
        self.path, self.shared, self._runs = path / "toy", path, itertools.count()
        shutil.copytree(Path(__file__).with_name("suite"), self.path / "suite")
        (self.path / "kbench").symlink_to(ROOT / "kbench")
        (self.path / ".gitignore").write_text("/kbench\n/suite\n/*.json\n__pycache__\n")
        git(self.path, "init", "--quiet", "--initial-branch=trunk")
        self.commits = [self._version(v) for v in (1, 2, 3)]
        self.append("asv.conf.json", json.dumps(CONFIG))
        self.run("asv", "machine", "--yes")

    def _version(self, v):
        files = {
            "setup.py": SETUP.format(v=v, python="{}.{}".format(*sys.version_info)),
            "toy.py": f"V = {v}\ndef main():\n    print(V)\n",
            f"only_in_{v}.py": "",
            "toy-script": f"#!python\nimport toy\nprint(toy.V if toy.V == {v} else 0)\n",
            "toy.pth": f"import os; os.environ['TOY_FROM_PTH'] = '{v}'\n",
            "data/n.txt": str(v),
        }
        for name, text in files.items():
            (self.path / name).unlink(missing_ok=True)
            self.append(name, text)
        return self.commit(f"V = {v}")

    def measure(self, *flags, expect=0, **settings):
        folder = self.shared / f"run-{next(self._runs)}"
        (notes := folder / "notes").mkdir(parents=True)
        places = {"env_dir": str(self.shared / "env"), "results_dir": str(folder / "results")}
        config = self.path / f"{folder.name}.json"
        config.write_text(json.dumps(CONFIG | places | settings))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        # As after activating: asv would take a version manager's shim for this Python.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        variables = {"NOTES": notes, "PORT": port, "PATH": path}
        self.output = self.run("asv", "run", "--config", config, *flags, expect=expect, **variables)
        values, records = collections.defaultdict(dict), collections.defaultdict(dict)
        for results in iter_results(str(folder / "results")):
            for name in results.get_all_result_keys():
                params = results.get_result_params(name)
                stats = results.get_result_stats(name, params)
                for index, value in enumerate(results.get_result_value(name, params)):
                    values[name, index][results.commit_hash] = value
                    records[name, index][results.commit_hash] = record_in(stats[index])
        order = git(self.path, "rev-list", "--reverse", "trunk").split()
        values, records = (
            {key: [own[commit] for commit in order if commit in own] for key, own in each.items()}
            for each in (values, records)
        )
        return Run(values, records, notes, config)


def suite_of(folder, **modules):
    (suite := folder / "suite").mkdir()
    for name, text in {"__init__": "", **modules}.items():
        (suite / f"{name}.py").write_text(text)
    return str(suite)


def outcome(value):
    return "failed" if value is None else "skipped" if math.isnan(value) else "ran"


def comparable(run, is_wanted=lambda name: True):
    """Counts as they are, and of the rest only whether it ran."""
    return {
        key: [
            x if re.search(r"\.(track|mem)_", key[0]) and outcome(x) == "ran" else outcome(x)
            for x in values
        ]
        for key, values in run.values.items()
        if is_wanted(key[0])
    }


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("differential"))


@pytest.fixture(scope="module")
def runs(project):
    """The plugin's and plain asv's. The plugin makes the environment, and pins asv_runner in it."""
    return project.measure("ALL", expect=2, **PLUGIN), project.measure("ALL", expect=2)


def test_counts_skips_and_failures_are_equal(runs):
    ours, plain = map(comparable, runs)
    assert ours == plain
    assert len(plain) > 50
    for name, _ in plain:
        if name.startswith("environment.track_") and "other_commits" not in name:
            assert ours[name, 0] == [1, 2, 3], name
    assert ours["environment.track_modules_of_other_commits", 0] == [10, 100, 1000]
    unusual = {name.removeprefix("outcomes."): x for (name, _), x in ours.items()}
    unusual = {name: x for name, x in unusual.items() if {"failed", "skipped"} & {*x}}
    assert unusual == {
        "CacheFails.track_it": [1, "failed", 3],
        "CacheTimesOut.track_it": [1, 2, "failed"],
        "SkipsInSetup.time_it": ["skipped", "ran", "ran"],
        "SkipsInSetup.track_it": ["skipped", 2, 3],
        "TeardownFails.track_it": [1, 2, "failed"],
        "time_is_not_implemented": ["ran", "failed", "ran"],
        "time_skips_in_its_body": ["ran", "skipped", "ran"],
        "time_too_slow_in_all": ["ran", "ran", "failed"],
        "track_crashes": [1, "failed", 3],
        "track_hangs": [1, "failed", 3],
        "track_not_a_number": [1, 2, "skipped"],
        "track_nothing": ["failed", 2, 3],
        "track_skipped_parameter": ["skipped"] * 3,
    }


def test_planted_ratios_agree(runs):
    ours, plain = (run.values for run in runs)
    for name, ratios in RATIOS.items():
        assert ours[name, 0] == pytest.approx(plain[name, 0], rel=1e-3), name
        assert [x / ours[name, 0][0] for x in ours[name, 0]] == pytest.approx(ratios, rel=1e-3)
    assert ours["with_jax.FirstCall.time_it", 0][0] == pytest.approx(70)
    peak, raw = ("outcomes.peakmem_buffer", 0), ("environment.timeraw_import", 0)
    assert ours[peak] == pytest.approx(plain[peak], rel=0.05)
    assert ours[raw] == pytest.approx(plain[raw], rel=0.25)


def test_a_process_makes_the_calls_and_set_ups_that_the_attributes_ask_for(runs):
    wanted = {"NumberAndRepeat": "12 12", "LeastRuns": "7 7", "Once": "1 1"}
    watched = {"NumberAndRepeat": "3 3", "LeastRuns": "1 1", "Once": "1 1"}
    for run in runs:
        noted = collections.defaultdict(list)
        for path in run.notes.iterdir():
            noted[tuple(path.name.split()[:2])].append(path.read_text().strip())
        if run is runs[0]:  # The plugin also watches one sample of the newest commit, untimed.
            for name, counts in watched.items():
                noted["3", name].remove(counts)
        assert {key: set(own) for key, own in noted.items()} == {
            (v, name): {counts} for v in "123" for name, counts in wanted.items()
        }
        assert {len(own) for own in noted.values()} == {3}, "a process for each of its rounds"
    assert [x.calls for x in runs[0].records["timing.NumberAndRepeat.time_it", 0]] == [12] * 3


def test_a_rare_cost_that_doubles_the_mean_is_flagged(project, runs):
    table = project.run("asv", "compare", "--config", runs[0].config, *project.commits[:2])
    flagged = re.findall(r"^\| \+ .*\| +([\d.]+) +\| timing.RareCost", table, re.MULTILINE)
    assert len(flagged) == 6, table
    assert all(1.7 <= float(ratio) <= 2.3 for ratio in flagged), table


@pytest.mark.parametrize("modules", ["environment|resources", "with_jax"])
def test_forks_mean_the_same(project, runs, modules, tmp_path):
    """Without `with_jax` the suite can fork. With it, its cases get new interpreters unasked."""
    suite = shutil.copytree(project.path / "suite", tmp_path / "suite")
    if modules != "with_jax":
        (suite / "with_jax.py").unlink()
    else:  # So that the server gets as far as starting JAX.
        text = (suite / "with_jax.py").read_text().replace("import toy\n", "")
        (suite / "with_jax.py").write_text(text.replace("toy.V", "__import__('toy').V"))
    settings = PLUGIN | {"launch_method": "forkserver", "benchmark_dir": str(suite)}
    forked = project.measure("ALL", "-b", rf"^({modules})\.", **settings)
    assert comparable(forked) == comparable(runs[1], re.compile(modules).match)


def test_a_harness_class_that_never_imports_the_project_reads_its_commits_files(project, tmp_path):
    run = project.measure("ALL", **PLUGIN, benchmark_dir=suite_of(tmp_path, harness=HARNESS))
    assert list(run.values.values()) == [[1, 2, 3]] * 2


def test_one_build_is_measured_again_only_by_what_reads_the_checkout(project, tmp_path):
    """With uv, whose metadata holds the time of the installation."""
    project.append("data/other.txt", "Not in the wheel.")
    project.commit("Change the checkout alone")
    suite = suite_of(tmp_path, checkout=CHECKOUT, other="def track_it():\n    return 1\n")
    install = ["in-dir={env_dir} python -m uv pip install --offline --reinstall {wheel_file}"]
    settings = {"install_command": install, "matrix": {"req": {"uv": []}}, "benchmark_dir": suite}
    try:
        run = project.measure("HEAD~2..HEAD", **PLUGIN | settings)
    finally:
        git(project.path, "reset", "--quiet", "--hard", project.commits[-1])
    assert "2 commits, 1 distinct builds" in project.output
    assert run.values["checkout.track_files", 0] == [1, 2]
    assert [record.shared for record in run.records["other.track_it", 0]] == [True, True]
