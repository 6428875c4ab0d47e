"""What commands print of stored results: the limits as rates, and nothing to a closed pipe."""

import csv
import json
import os
import re
import subprocess
import sys

import pytest

from kbench import plugin
from kbench.commands.asv import publish
from kbench.model.arms import Arm
from kbench.model.cases import Case
from kbench.model.changes import Change
from kbench.model.results import Result
from kbench.project.settings import Settings
from kbench.report import changes, progress
from kbench.system import safeguards
from tests.kbench.report.store import NATIVE, ROOT, TIME, Store, discover

READ, MULTIPLY = "limits.Xla.time_read_to_completion", "limits.Xla.time_float32_to_completion"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("limits"))
    store.add(0, {(READ,): 0.025, (MULTIPLY,): 8.0, (TIME, *NATIVE): 0.002})
    store.add(1, {(READ,): 0.05, (MULTIPLY,): 8.0, (TIME, *NATIVE): 0.002})
    return store


def run(store, module, *args, **options):
    command = [sys.executable, "-m", module, *args, "--config", store.config]
    variables = os.environ | {"PYTHONPATH": str(ROOT)} | options.pop("env", {})
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run(command, env=variables, text=True, **options)


def test_asv_compare_shows_rates_and_marks_a_lower_one_as_worse(store):
    table = run(store, "asv", "compare", *store.commits[:2]).stdout
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]
    assert ["+", "40.0GB/s", "20.0GB/s", "2", READ] in rows
    assert ["", "0.125TFLOP/s", "0.125TFLOP/s", "1", MULTIPLY] in rows
    assert re.search(r"2\.00ms +\| 2\.00ms .*Argmax", table)


def test_asv_show_gives_rates_with_their_interval_and_samples(tmp_path):
    store = Store(tmp_path)
    store.add_paired_history({READ: 1}, factors=[25, 25, 25])
    before = {path: path.read_bytes() for path in store.results.rglob("*.json")}
    text = run(store, "asv", "show", store.commits[0], "--details").stdout
    assert re.search(r"\n  40\.0±[\d.]+GB/s\n", text)
    low, high = map(float, re.search(r"ci_99: \((\S+)GB/s, (\S+)GB/s\)", text).groups())
    assert 38 < low < 40 < high < 42
    assert "samples: [[40.4, 39.6]]" in text
    assert before == {path: path.read_bytes() for path in before}


def test_a_runs_progress_shows_a_rate(monkeypatch):
    plugin.setup()
    lines = []
    monkeypatch.setattr(progress.log, "info", lines.append)
    (case,) = Case.all_of(discover()[MULTIPLY])
    progress.Progress(Settings(), False).show(case, {Arm("", "", {}): Result(8.0)}, "")
    assert lines[0].endswith(f"{MULTIPLY}  0.125TFLOP/s")


def test_kbench_compare_shows_a_rate():
    limit, kernel = (Case.all_of(discover()[name])[0] for name in (READ, TIME))
    assert [changes.row(Change(case=x, before=0.025, ratio=1), [])[3] for x in (limit, kernel)] == [
        "40.0 GB/s",
        "25.0 ms",
    ]


def test_the_report_and_the_csv_add_rates_to_the_stored_seconds(store):
    page = publish.write(store.project).report.read_text()
    data = json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', page, re.DOTALL)[1])
    charts = data["subjects"]["limits.Xla"]["charts"]["0"].values()
    assert [(x["unit"], x["work"]) for x in charts] == [("TFLOP/s", 1), ("GB/s", 1)]
    with (store.html / "results.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = [x for x in csv.DictReader(file) if x["commit"] == store.commits[0]]
    columns = "value", "unit", "gb_per_s", "tflop_per_s"
    found = {row["benchmark"]: [row[name] for name in columns] for row in rows}
    assert found[READ] == ["0.025", "seconds", "40.0", ""]
    assert found[MULTIPLY] == ["8.0", "seconds", "", "0.125"]


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize(
    ("command", "unbuffered"),
    [
        ("kbench regressions", ""),
        ("kbench regressions", "1"),
        ("kbench run --help", ""),
        ("asv show main~1", ""),
        ("asv compare main~2 main~1", "1"),
    ],
)
def test_a_command_ends_in_silence_when_its_reader_has_gone(
    store, closed_pipe, command, unbuffered
):
    done = run(store, *command.split(), stdout=closed_pipe, env={"PYTHONUNBUFFERED": unbuffered})
    assert (done.returncode, done.stderr) == (141, "")


def test_the_same_when_errors_go_down_that_pipe(store, closed_pipe):
    done = run(store, "kbench", "regressions", "unknown..", stdout=closed_pipe, stderr=closed_pipe)
    assert done.returncode == 141


def test_a_broken_pipe_to_a_child_is_still_an_error(closed_pipe):
    with pytest.raises(BrokenPipeError), safeguards.ending_with_the_reader():
        os.write(closed_pipe, b".")
