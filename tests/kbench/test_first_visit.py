"""A first visit to an accelerator, rehearsed with the real kernels in their interpreter.

The suite takes this CPU for a GPU. JAX's real profiler then fails, as it finds no work there.
"""

import json
import os
import re
import subprocess
import sys
import time

import pytest

from benchmarks import workloads
from kbench.peers import findings
from kbench.system import cuda_toolkit
from kernellib.backends import gpu
from tests.kbench import cuda
from tests.kbench.scratch import ROOT
from tests.kbench.test_new_hardware import WITHOUT_ASV

# JAX's interpreter of GPU kernels is too weak in the oldest release.
MOSAIC = "mosaic_gpu" if gpu.plgpu else "mosaic_tpu"
SUITE = f"""
import os, time
import jax, kernellib as kl
from benchmarks.kernels.argreduce import ArgmaxWorkload
from kbench.harness import KernelBenchmark, device_time, devices

devices.platform = lambda: "gpu"
devices.EVICTION_BYTES = 1024
if os.environ.get("PROFILER") == "fails later":
    on_device = device_time.on_device
    is_the_trial = lambda call: call.args[0].shape == (1024,)
    device_time.on_device = lambda call: (
        device_time.timing.to_completion(call) if is_the_trial(call) else on_device(call)
    )

class Search(ArgmaxWorkload):
    implementations = {{"xla": None, "{MOSAIC}": "gpu"}}
    tile_choices, headline = {{}}, "headline"

    def kernel(self, x, implementation, **options):
        if implementation == "{MOSAIC}":
            time.sleep(600 * (self.label == "hangs"))
            with kl.interpret():
                return super().kernel(x, implementation=implementation, **options)
        if implementation is None and self.label == "headline":  # So that tuning has a gain.
            x = x + 0 * jax.numpy.sort(x)
        return super().kernel(x, implementation=implementation, **options)

    def store_tuning(self, options, folder):
        kl.store_tuning(self.function(None), *self.arguments(), **options, folder=folder)

class Argmax(KernelBenchmark):
    workload_type = Search
"""
WORKLOADS = """
argmax.hangs = {shape = [4, 128], dtype = "float32"}
argmax.headline = {shape = [8, 2048], dtype = "float32"}
argmax.odd = {shape = [5, 301], dtype = "bfloat16", use = "odd"}
"""


@pytest.fixture
def visit(tmp_path):
    (suite := tmp_path / "mine").mkdir()
    (suite / "search.py").write_text(SUITE)
    (suite / "workloads.toml").write_text(WORKLOADS)

    def run(*flags, expect, **variables):
        variables |= {"KBENCH_LOCK": str(tmp_path / "lock"), "KBENCH_DEVICE": "cpu"}
        command = [sys.executable, "-c", WITHOUT_ASV, "check", "--suite", suite, *flags]
        done = subprocess.run(
            command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
        )
        assert done.returncode == expect, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.mark.slow
@pytest.mark.both_jax
def test_a_visit_outlives_its_profiler_and_a_kernel_that_hangs(visit, tmp_path):
    folder = tmp_path / "first visit"
    printed = visit("--tune", folder, "--timeout=30", expect=1)
    in_order = (
        r"Profiler: FAILED .*shows no work on the GPU.* by the host's clock.*nvidia-cuda-cupti",
        rf"argmax.odd \| {MOSAIC} \| right",
        rf"argmax.headline \| {MOSAIC} \| right \| .*baseline",
        r"argmax.headline: takes xla: .* as fast as untuned",
        rf"argmax.hangs \| {MOSAIC} \| FAILED .*timed out",
        r"argmax.hangs \| xla \| right",
        r"Beside other libraries.*argmax.headline .*NumPy",
    )
    assert re.search(".*".join(in_order), printed, re.DOTALL), printed
    assert (folder / "report/check.md").read_text() == printed
    report = json.loads((folder / "report/check.json").read_text())
    assert [entry.get("clock") for entry in report["results"]] == [None, "host", "host"]
    (table,) = (json.loads(path.read_text()) for path in folder.glob("*.json"))
    assert [entry["implementation"] for entry in table["entries"].values()] == ["xla"]


@pytest.mark.slow
def test_a_visit_that_is_cut_off_keeps_what_it_has_found(visit, tmp_path):
    flags = "-b", "head|hangs", "--budget=45", "--timeout=600", "--json", tmp_path / "out.json"
    (tmp_path / "mine/workloads.toml").write_text(
        WORKLOADS + 'argmax.head = {shape = [1, 128], dtype = "float32"}'
    )
    started = time.monotonic()
    printed = visit(*flags, expect=3, PROFILER="fails later")
    assert time.monotonic() - started < 300, "it waited for the kernel's own timeout"
    assert re.search(r"Profiler: works.*Profiler: FAILED", printed, re.DOTALL)
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["results"][0]["clock"], "argmax.hangs" in report["not_reached"]) == (
        "host",
        True,
    )


def test_mixtrals_product_is_the_only_named_headline():
    named = [x.name for x in workloads.load() if x.label == x.headline]
    assert named == ["grouped_matmul.mixtral_4096"]


def test_what_is_missing_has_its_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda_toolkit, "USUAL", str(tmp_path))
    found = findings.of_nvidia(cuda.driver(tmp_path / "driver") | {"PATH": ""})
    assert re.match(r"MISSING \(.*NO_DEVICE\); install NVIDIA's driver", found["Driver"])
    assert re.match("MISSING; .*nvidia-cuda-nvcc.*CUDA_ROOT", found["CUDA root"])
    wrong = findings.of_nvidia(
        {"CUDA_ROOT": str(tmp_path)} | cuda.driver(tmp_path / "a", cuda.H100)
    )
    assert wrong["Driver"] == "runs CUDA 13, on 1x NVIDIA H100"
    assert re.match("MISSING .*No such file.*CUDA_ROOT", wrong["ptxas"])


def test_library_wheels_without_a_compiler_do_not_hide_the_toolkit(tmp_path):
    (tmp_path / "wheels/nvidia/cu13/lib").mkdir(parents=True)
    (ptxas := tmp_path / "toolkit/bin/ptxas").parent.mkdir(parents=True)
    ptxas.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 13.0'")
    ptxas.chmod(0o755)
    shell = {"PYTHONPATH": str(tmp_path / "wheels"), "PATH": str(ptxas.parent)}
    assert findings.of_nvidia(shell)["ptxas"].endswith("release 13.0")
    shell |= cuda_toolkit.variables(shell, [shell["PYTHONPATH"]])
    program = "from jax._src import lib; print(lib.cuda_path)"
    taken = subprocess.check_output([sys.executable, "-c", program], env=shell, text=True)
    assert taken == f"{tmp_path / 'toolkit'}\n"
