import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import workloads
from kbench import cli
from kbench.harness.errors import WrongResultError
from kbench.model.roofline import Roofs
from kbench.peers import tables as table
from kbench.peers import targets
from kbench.peers.commands import peers
from kbench.peers.worker import interleaving, selection, sweep
from kbench.peers.worker.contenders import Contenders
from kernellib.backends.native import ffi
from tests.benchmarks.small_workloads import BLOCKS, MXFP4, WITH_OPTIONS

TINY = {workload.op: workload for workload in workloads.load("overhead")}
VARIANTS = [
    *TINY.values(),
    *WITH_OPTIONS,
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
    assert {"kernellib", "kernellib, xla", "JAX"} <= names
    assert names & {"NumPy", "SciPy"} or workload.op == "grouped_matmul_gradient"


def test_torch_compile_is_a_peer_where_it_is_installed():
    pytest.importorskip("torch")
    assert "torch.compile" in dict(Contenders(TINY["rope"]).of_other_libraries())


@pytest.mark.parametrize(
    "weights",
    [
        {"quantised": "int8"},
        {"quantised": "int4", "quantize_lhs": False},
        {"quantised": "uint4", "offsets": True},
        MXFP4,
    ],
)
def test_llama_cpp_is_a_peer_where_it_is_installed(weights):
    pytest.importorskip("llama_cpp")
    workload = dataclasses.replace(TINY["grouped_matmul"], **BLOCKS | weights, sizes=())
    assert "llama.cpp" in dict(Contenders(workload).of_other_libraries())


def test_a_wrong_peer_is_refused(monkeypatch):
    wrong = [("NumPy", lambda: np.argmin(*TINY["argmax"].inputs(), -1))]
    monkeypatch.setattr(type(TINY["argmax"]), "numpy_peers", lambda *_: wrong)
    with pytest.raises(WrongResultError, match="NumPy"):
        dict(Contenders(TINY["argmax"]).all(large=False))


def test_every_round_has_one_sample_of_each():
    order = []

    class Slow(str):
        def sample(self):
            order.append(self)
            return 1.0

    samples = interleaving.sample({name: Slow(name) for name in "ab"}, seconds=0)
    assert [sorted(order[i : i + 2]) for i in range(0, len(order), 2)] == [["a", "b"]] * 5
    assert samples == {"a": [1.0] * 5, "b": [1.0] * 5}


def test_targets_name_real_workloads_and_judge_the_fastest_form():
    named = {f"{op}.{x}" for op, cls in workloads.TYPES.items() for x in cls.targets}
    assert named <= {workload.name for workload in workloads.load()}
    samples = {"kernellib": [1], "JAX": [30], "PyTorch": [20], "PyTorch, with values": [9]}
    own = TINY["argmax"].targets["rows_bf16"]
    rows = targets.judge_all(own, [samples] * 4, list(samples)[1:], "kernellib")
    assert [(round(row["speedup"]), row["met"]) for row in rows] == [(30, True), (9, False)]


@pytest.mark.parametrize(
    ("rivals", "verdict", "blocks"),
    [([2.1, 2.11], "met", 4), ([1.9, 1.91], "missed", 4), ([1.9, 2.2], "undecided", 12)],
)
def test_a_target_is_met_or_missed_only_beyond_its_interval(rivals, verdict, blocks):
    taken, judged = [], []
    while targets.UntilDecided({"workload": judged}).wanted(len(taken)):
        taken.append({"ours": [1], "rival": [rivals[len(taken) % 2]]})
        judged = [targets.judge(taken, "rival", "ours", 2)]
    (row,) = judged
    assert (row["verdict"], row["met"], len(taken)) == (verdict, verdict == "met", blocks)
    assert (row["low"] < 2 < row["high"]) == (verdict == "undecided")
    assert targets.status(judged) == {"met": 0, "missed": 1, "undecided": 3}[verdict]


def test_slow_processes_are_not_trimmed_into_meeting_a_target():
    blocks = [{"ours": [9 if n % 6 == 0 else 1 + n / 1000], "rival": [10]} for n in range(12)]
    assert targets.judge(blocks, "rival", "ours", 9)["verdict"] == "undecided"


@pytest.mark.parametrize(("ours", "met"), [(12, True), (14, False)])
def test_other_workloads_may_trail_by_one_dispatch(ours, met):
    samples = {"kernellib": [ours], "NumPy": [3], "JAX": [50], targets.DISPATCH: [10]}
    (row,) = targets.judge_all((), [samples] * 4, ["JAX", "NumPy"], "kernellib")
    assert row["met"] is met


def test_roofline_takes_the_binding_limit():
    roofs = Roofs(gbps=20, float32_tflops=0.1, narrow_tflops=0.2)
    assert roofs.least_seconds(0, 10**10, "float32") == (0.5, "memory")
    assert roofs.least_seconds(7 * 10**11, 10, "float32") == (pytest.approx(7), "arithmetic")
    assert roofs.least_seconds(7 * 10**11, 10, "bfloat16") == (pytest.approx(3.5), "arithmetic")


def test_a_listed_case_names_its_workload():
    every = selection.every_workload("benchmarks", with_odd_shapes=False)
    (rows,) = selection.workloads("benchmarks", every, ["argmax.rows_f32"])
    name = f"kernels.argreduce.Argmax.time_to_completion({rows.parameter!r}, 'native')"
    assert selection.workloads("benchmarks", every, [name]) == [rows]


@pytest.mark.parametrize("op", ["rope", "segmented_matmul", "paged_write", "matvec"])
def test_growth_multiplies_the_work_by_ten(op):
    workload = TINY[op]
    grown = dataclasses.replace(workload, **workload.grown(10))
    work = "bytes_moved" if op == "paged_write" else "flops"
    assert getattr(grown, work)() == 10 * getattr(workload, work)()


def test_the_sweep_is_seeded_valid_and_has_every_shape_of_input():
    types = list(workloads.TYPES.values())
    entries = list(sweep.entries(types))
    assert entries[:20] == list(sweep.entries(types, 20))[:20]
    assert (len(entries), {entry.op for entry in entries}) == (300, TINY.keys())
    for entry in entries:
        entry.validate()
    shapes = [entry.arguments()[0].shape for entry in entries]
    assert min(map(np.prod, shapes)) < 16
    assert max(max(shape) / min(shape) for shape in shapes) > 10**4
    quantised = [entry for entry in entries if getattr(entry, "quantised", "")]
    forms = {(entry.quantised, entry.transpose_rhs) for entry in quantised}
    assert len(forms) == 2 * 7
    assert {entry.k // entry.k_blocks for entry in quantised} > {16, 32, 64, 128}
    assert {entry.quantize_lhs for entry in quantised} == {False, True}


def test_a_swept_shape_faces_wider_weights_and_the_other_instruction_sets():
    workload = dataclasses.replace(TINY["grouped_matmul"], **BLOCKS, sizes=(), quantised="int4")
    with ffi.instruction_set(ffi.instruction_sets()[-1]):
        block = sweep.sample(workload)
    rivals = {f"kernellib, {name}" for name in ("int8", *ffi.instruction_sets()[:-1])}
    assert block.keys() == {"ours", "baseline", *rivals}
    even = {name: [1.0] for name in block} | {"kernellib, int8": [0.5]}
    result = sweep.describe(workload) | targets.judge_swept([even] * 4)
    assert targets.status(targets.of_a_shape(result)) == 1
    assert re.search(
        r"MISSED grouped_matmul .*0\.5.* beside kernellib, int8", table.sweep([result])
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "met"), [(12e-6, 8e-6, True), (1.1, 1, True), (1.2, 1, False)]
)
def test_a_swept_shape_may_trail_by_a_tenth_or_by_five_microseconds(ours, theirs, met):
    result = sweep.describe(TINY["argmax"]) | targets.judge_swept(
        [{"ours": [ours], "baseline": [theirs]}] * 4
    )
    assert result["met"] is met
    assert ("MISSED argmax use=overhead shape=(2, 8)" in table.sweep([result])) is not met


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
    blocked = ["asv", "asv_runner", "torch", "llama_cpp", "plotly", "jinja2", "virtualenv"]
    hiding = f"import sys; sys.modules.update(dict.fromkeys({blocked}))"
    (tmp_path / "sitecustomize.py").write_text(hiding)  # So that it holds in the workers too.
    # As on a machine with no accelerator, where nothing names the device.
    variables = dict.fromkeys(("KBENCH_DEVICE", "JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"), "")
    path = tmp_path / "peers.json"
    arguments = ["peers", "-b", "argmax.vocabulary_f32", "--seconds=0", "--growth", "--json", path]
    printed = subprocess.check_output(
        [sys.executable, "-m", "kbench", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | variables | {"PYTHONPATH": str(tmp_path)},
        text=True,
    )
    report = json.loads(path.read_text())
    (result,) = report["results"]
    assert (report["version"], result["implementation"]) == (peers.FORMAT_VERSION, "native")
    assert set(result["seconds"]) == {"kernellib", "kernellib, xla", "JAX", "NumPy"}
    assert (result["bytes"], result["growth"]["memory"]) == (4 * 102400 * 4 + 16, 10)
    assert result["blocks"] == 4
    assert result["low"] < result["speedup"] < result["high"]
    assert table.row(result) in printed


def test_what_is_compiled_for_the_limits_survives_the_first_kernel():
    program = """
import jax
from kbench.harness.timing import compiles
from kbench.peers.worker import selection
every = selection.every_workload("benchmarks", with_odd_shapes=False)
(workload,) = selection.workloads("benchmarks", every, ["argmax.rows_f32"])
(limit := jax.jit(lambda x: -x))(1.0)
jax.eval_shape(workload.kernel, *workload.arguments())
before = compiles.count
limit(1.0)
print(compiles.count - before)
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=root) == b"0\n"


def test_tokamax_is_a_peer_where_it_is_installed(monkeypatch, tmp_path):
    (tmp_path / "tokamax.py").write_text("from jax.lax import ragged_dot")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "tokamax", None)
    del sys.modules["tokamax"]  # So that the stand-in leaves with the test.
    workload = dataclasses.replace(TINY["grouped_matmul"], transpose_rhs=True, n=3)
    assert "tokamax" in dict(Contenders(workload).of_other_libraries())
