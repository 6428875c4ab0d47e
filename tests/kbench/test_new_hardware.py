"""`kbench check` and `kbench tune`, from a bare tree, on a suite whose kernels misbehave."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from kbench.model.cases import Case
from kbench.model.changes import Change
from kbench.peers.commands import check, tune
from kbench.peers.ledger import Ledger
from kbench.peers.protocol import WorkloadFacts, WorkloadRequests
from kbench.system.hardware import Device
from kbench.system.labels import LabelRules
from tests.kbench.scratch import ROOT

SUITE = """
import ctypes, json, time
import jax, numpy as np
from kbench.harness import KernelBenchmark, Size, Spec, Workload

class Doubling(Workload):
    op, project = "double", "toy"
    implementations = dict.fromkeys(["sorts", "crashes", "wrong", "hangs", "plain"])
    tile_choices = {"plain": {"sorts": (1,)}}
    size: Size

    def arguments(self): return (Spec((self.size,), "float32"),)
    def baseline(self, x): return x + x
    def reference(self, x): return 2 * x
    def flops(self): return self.size

    def kernel(self, x, implementation, tiles=None):
        if self.label == "rough" and implementation == "crashes":
            ctypes.string_at(0)
        if self.label == "rough" and implementation == "hangs" and not TUNING:
            time.sleep(600)
        is_slow = tiles or implementation != "plain"
        return (x + x + (implementation == "wrong")) + (0 * jax.numpy.sort(x) if is_slow else 0)

    def store_tuning(self, options, folder):
        folder.mkdir(exist_ok=True)
        (folder / "table.json").write_text(json.dumps(options))

class Double(KernelBenchmark):
    workload_type = Doubling

TUNING = "TOY_TUNING" in __import__("os").environ
"""
WITHOUT_ASV = """
import sys
sys.modules.update(dict.fromkeys("asv asv_runner jinja2 plotly".split()))
from kbench.cli import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture
def kbench(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/doubling.py").write_text(SUITE)
    (tmp_path / "mine/workloads.toml").write_text(
        "[double.rough]\nsize = 9999\n[double.next]\nsize = 10000"
    )

    def run(*args, expect, **variables):
        ours = {"KBENCH_LOCK": str(tmp_path / "lock"), "KBENCH_DEVICE": "cpu"}
        command = [sys.executable, "-c", WITHOUT_ASV, *map(str, args)]
        done = subprocess.run(
            command, cwd=ROOT, env=os.environ | ours | variables, capture_output=True, text=True
        )
        assert done.returncode == expect, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.mark.slow
def test_the_check_outlives_a_crash_a_wrong_result_and_a_hang(kbench, tmp_path):
    flags = "--suite", tmp_path / "mine", "--timeout=10", "--json", tmp_path / "out.json"
    text = kbench("check", *flags, expect=1)
    rough, following = json.loads((tmp_path / "out.json").read_text())["results"]
    causes = {name: cause for name, (status, cause) in rough["kernels"].items() if cause}
    assert list(causes) == ["crashes", "wrong", "hangs"]
    assert ("SIGSEGV" in causes["crashes"], causes["hangs"]) == (True, "the process timed out")
    assert rough["seconds"].keys() == {"sorts", "plain", "baseline"}
    assert "hangs" in following["seconds"]
    assert "4 failures in 2 workloads" in text
    assert "in kernel" in text, "the report holds where it crashed"


@pytest.mark.slow
def test_the_check_runs_the_real_kernels_and_says_when_time_ran_out(kbench):
    text = kbench("check", "-b", "vocabulary_bf16", expect=0)
    assert "| argmin.vocabulary_bf16 | native | right |" in text
    assert "| argmin.vocabulary_bf16 | xla | right |" in text
    assert "Time ran out before: rope.decode" in kbench(
        "check", "-b", "rope.dec", "--budget=0.01", expect=3
    )


@pytest.mark.parametrize("command", ["check", "peers"])
def test_an_accelerator_that_is_not_reached_is_a_failure(kbench, command):
    """No plugin for it is installed, so nothing is loaded."""
    text = kbench(command, "-b", "argmax.rows_f32", expect=2, KBENCH_DEVICE="rocm")
    assert "JAX cannot start on the rocm" in text


def test_asking_pytest_for_an_accelerator_fails_without_one():
    command = [sys.executable, "-m", "pytest", "-xq", "-m", "accelerator", "-p", "no:cacheprovider"]
    variables = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert (done.returncode, "needs a GPU or a TPU" in done.stdout) == (1, True)


def test_odd_shapes_come_first_then_headlines_and_the_devices_kernels_before_others():
    sizes = {"a.huge": 10**10, "a.telling": 3 * 10**8, "a.middle": 10**6, "a.tiny": 1, "b.only": 9}
    sizes |= {"c.odd": 50, "c.tiny": 2, "c.telling": 3 * 10**8, "c.named": 10**10}
    facts = {
        name: WorkloadFacts(
            *(name[0], 0, size, "float32", "toy", "gpu", []),
            device_kernels=["mosaic"] * (name[0] != "a"),
            is_odd=name == "c.odd",
            is_headline=name == "c.named",
        )
        for name, size in sizes.items()
    }
    assert check.itinerary(facts) == (
        ["c.odd", "a.tiny"],
        ["c.named", "b.only", "a.telling"],
        ["c.tiny", "a.middle", "c.telling", "a.huge"],
    )


@pytest.mark.slow
def test_tuning_drops_what_is_broken_and_stores_the_confirmed_winner(kbench, tmp_path):
    tables = {"TOY_TUNING": str(tmp_path / "tables")}
    text = kbench("tune", "--suite", tmp_path / "mine", "-b", "rough", expect=0, **tables)
    assert "dropped crashes: the process died of SIGSEGV" in text
    assert "dropped wrong: WrongResultError" in text
    assert json.loads((tmp_path / "tables/table.json").read_text()) == {"implementation": "plain"}


@pytest.mark.parametrize("screened", [0.5, 1.0])
@pytest.mark.parametrize(
    ("verdict", "stored"),
    [("faster", [{"implementation": "a"}]), ("same", [None]), ("unsure", []), ("failed", [])],
)
def test_only_a_sure_verdict_changes_an_older_entry(
    verdict, stored, screened, monkeypatch, tmp_path
):
    best, written = {"implementation": "a"}, []

    def need(request, workload, *args):
        return [best] if request is WorkloadRequests.tunings else written.append(args[0])

    (tmp_path / "table.json").touch()
    change = Change(case=Case("a"), verdict=verdict, ratio=0.5, low=0.4, high=0.6)
    monkeypatch.setattr(tune.Tuner, "_screen", lambda *_: (best, screened))
    monkeypatch.setattr(tune.Tuner, "_confirm", lambda *_: change)
    is_settled, _ = tune.Tuner(SimpleNamespace(need=need), tmp_path, print)._settle("a", "cpu", 1)
    assert (written, is_settled) == (stored, bool(stored))


@pytest.mark.parametrize(
    ("outcomes", "status", "words"),
    [
        (["right right", "right declined"], 0, "in 2 of the suite's 40 workloads"),
        (["right FAILED"], 1, "Time ran out before: b."),
        ([], 3, "Time ran out before: a, b."),
        (["right right"], 3, "Time ran out before: b."),
        (["right right", "declined declined"], 3, "Every kernel declined: b."),
        (["right declined", "right declined"], 3, "declined every workload: mosaic_gpu."),
    ],
)
def test_the_check_passes_only_what_it_has_checked(outcomes, status, words, capsys):
    kernels = "xla", "mosaic_gpu"
    facts = WorkloadFacts("one", 1, 1, "float32", "lib", "gpu", kernels, kernels[1:], True)
    ledger = Ledger(facts=dict.fromkeys("ab", facts))
    for name, row in zip("ab", outcomes, strict=False):
        statuses = {k: (x, "") for k, x in zip(kernels, row.split(), strict=True)}
        ledger.entries[name] = {"workload": name, "kernels": statuses}
    ledger.conclude(40, 1)
    assert (ledger.status, words in capsys.readouterr().out) == (status, True)


def test_an_accelerator_on_which_only_xla_ran_is_not_judged(capsys):
    facts = WorkloadFacts("one", 1, 1, "float32", "lib", "rocm", ["xla"], [], True)
    ledger = Ledger(facts={"a": facts}, entries={"a": {"kernels": {"xla": ("right", "")}}})
    ledger.conclude(40, 1)
    assert (ledger.status, "written for this device" in capsys.readouterr().out) == (3, True)


def test_results_record_the_tables_in_use(tmp_path):
    def labels(**environ):
        return LabelRules("my-lib").labels(Device("cpu"), environ)

    home = {"XDG_CACHE_HOME": str(tmp_path)}
    assert labels(**home) == {"KBENCH_DEVICE": "cpu"}
    (table := tmp_path / "my-lib/tuning/cpu.json").parent.mkdir(parents=True)
    table.write_text("1")
    first = labels(**home)
    table.write_text("2")
    assert first["KBENCH_TUNING"] != labels(**home)["KBENCH_TUNING"]
    assert labels(**home, MY_LIB_TUNING="off") == {"KBENCH_DEVICE": "cpu"}
    assert labels(MY_LIB_TUNING="off", MY_LIB_FAST="1")["KBENCH_DIGEST_MY_LIB_FAST"]
