import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import workloads
from benchmarks.harness.errors import WrongResultError
from kbench import cli
from kbench.peers import command, growth, limits, numpy_peers, sampling, table, targets
from kbench.peers.contenders import Contenders

TINY = {workload.op: workload for workload in workloads.load("overhead")}
VARIANTS = [
    *TINY.values(),
    dataclasses.replace(TINY["rope"], shape=(2, 8, 3), seq_axis=-1, feature_axis=1, context=9),
    dataclasses.replace(TINY["rope"], dtype="bfloat16", interleaved=False),
    dataclasses.replace(TINY["segmented_matmul"], dtype="bfloat16", sizes=(3, 0, 2)),
    dataclasses.replace(
        TINY["paged_write"], dtype="bfloat16", batch=2, tokens=2, layout="pages_first"
    ),
    dataclasses.replace(TINY["matvec"], format="bcsr"),
]


@pytest.fixture(autouse=True)
def private_state(monkeypatch, tmp_path):
    monkeypatch.setenv("KBENCH_LOCK", str(tmp_path / "lock"))
    monkeypatch.delenv("KBENCH_DATA_CACHE", raising=False)


@pytest.mark.parametrize("workload", VARIANTS, ids=lambda workload: workload.op)
def test_every_contender_gives_the_reference_result(workload):
    """A contender is checked as its sampler is made."""
    names = set(dict(Contenders(workload).all(large=True)))
    assert {"kernellib", "kernellib, xla", "JAX"} < names
    assert names & {"NumPy", "SciPy"}


def test_a_wrong_peer_is_refused(monkeypatch):
    monkeypatch.setattr(numpy_peers, "argmax", lambda _, x: [("NumPy", lambda: np.argmin(x, -1))])
    with pytest.raises(WrongResultError, match="NumPy"):
        dict(Contenders(TINY["argmax"]).all(large=False))


def test_turns_alternate_in_both_directions():
    order = []

    class Slow(str):
        def sample(self):
            order.append(self)
            return 1.0

    samples = sampling.take_turns({name: Slow(name) for name in "ab"}, seconds=0)
    assert "".join(order) == "abbaabbaab"
    assert samples == {"a": [1.0] * 5, "b": [1.0] * 5}


def test_targets_name_real_workloads_and_judge_the_fastest_form():
    assert set(targets.TARGETS) <= {workload.name for workload in workloads.load()}
    samples = {"kernellib": [1], "JAX": [30], "PyTorch": [20], "PyTorch, with values": [9]}
    rows = targets.judge("argmax.rows_bf16", samples, list(samples)[1:])
    assert [(row["speedup"], row["met"]) for row in rows] == [(30, True), (9, False)]


@pytest.mark.parametrize(("ours", "met"), [(12, True), (14, False)])
def test_other_workloads_may_trail_by_one_dispatch(ours, met):
    samples = {"kernellib": [ours], "NumPy": [3], "JAX": [50], targets.DISPATCH: [10]}
    assert targets.judge("other", samples, ["JAX", "NumPy"])[0]["met"] is met


def test_roofline_takes_the_binding_limit():
    machine = object.__new__(limits.Limits)
    machine._kind, machine.flops_per_second = "cpu", {"float32": 100.0}
    machine.bytes_per_second = {10: 50.0, 1000: 20.0}
    assert machine.least_seconds(0, 10, "float32") == 10 / 50
    assert machine.least_seconds(0, 5000, "float32") == 5000 / 20
    assert machine.least_seconds(700, 10, "bfloat16") == 7


@pytest.mark.parametrize("op", ["rope", "segmented_matmul", "paged_write", "matvec"])
def test_growth_multiplies_the_work_by_ten(op):
    workload = TINY[op]
    grown = dataclasses.replace(workload, **growth._GROW[op](workload))
    work = "bytes_moved" if op == "paged_write" else "flops"
    assert getattr(grown, work)() == 10 * getattr(workload, work)()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-b", "nothing"], "no workload matches"),
        (["-b", "("], "not a regular expression"),
        (["-b", "4096"], "KBENCH_LARGE=1"),
        (["--json", "no/such/folder/out.json"], "cannot write"),
    ],
)
def test_wrong_use_is_one_line(arguments, message, capsys):
    assert cli.main(["peers", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_runs_from_a_bare_tree_and_writes_json(tmp_path):
    blocked = ["asv", "asv_runner", "rich", "torch", "matplotlib", "jinja2", "virtualenv"]
    program = f"import sys; sys.modules.update(dict.fromkeys({blocked}))\n"
    program += "from kbench.cli import main; sys.exit(main(sys.argv[1:]))"
    path = tmp_path / "peers.json"
    arguments = ["peers", "-b", "argmax.vocabulary_f32", "--seconds=0", "--growth", "--json", path]
    printed = subprocess.check_output(
        [sys.executable, "-c", program, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"KBENCH_DEVICE": "cpu"},
        text=True,
    )
    report = json.loads(path.read_text())
    (result,) = report["results"]
    assert (report["version"], result["implementation"]) == (command.FORMAT_VERSION, "native")
    assert set(result["seconds"]) == {"kernellib", "kernellib, xla", "JAX", "NumPy"}
    assert (result["bytes"], result["growth"]["memory"]) == (4 * 102400 * 4 + 16, 10)
    assert table.row(result) in printed
