"""Every benchmark, once, through real asv, on this interpreter's JAX and kernellib.

A sampler fails when XLA compiles inside a steady-state timing, so no failure means none did.
"""

import json
import math
import re
from pathlib import Path

import pytest

import kernellib
from benchmarks import workloads
from tests.kbench.scratch import ROOT, cases

# On a CPU with the native kernels, nothing else may skip.
LARGE_LABELS = {workload.label for workload in workloads.load() if workload.large}
LARGE = {("1024_f32", "ragged_dot"), ("skewed_bf16", "ragged_dot"), ("qwen3_512", "baseline")}


def should_skip(name, benchmark, case):
    other_hardware = benchmark.get("accelerator_only") or {"mosaic_tpu", "mosaic_gpu"} & set(case)
    many_devices = name.startswith("sharding.") and {"2048", "4000"} & set(case)
    if case[:1] == ("qwen3_512",):  # Its gradient is large, and a ratio needs the baseline.
        return bool(other_hardware or case in LARGE or re.search("Gradient|ratio", name))
    large = (
        case in LARGE
        or LARGE_LABELS & set(case)
        or many_devices
        or name.startswith("sharding.ShardedLowering.")
    )
    return bool(other_hardware or large)


@pytest.mark.slow
@pytest.mark.both_jax
def test_nothing_fails_and_only_the_expected_cases_skip(scratch):
    commit = scratch.commit("good")
    output = scratch.run_here("--quick", library=Path(kernellib.__file__).parents[1])
    (results,) = scratch.results(commit)
    benchmarks = json.loads((scratch.path / ".asv/results/benchmarks.json").read_text())
    del benchmarks["version"]

    surprises = []
    for name, benchmark in benchmarks.items():
        for case, value in cases(results, name).items():
            failed = value is None or (benchmark["type"] != "track" and value <= 0)
            if failed or math.isnan(value) != should_skip(name, benchmark, case):
                surprises.append((name, case, value))
    assert not surprises, set(re.findall(r"skipped: .*", output))


def test_the_docs_list_every_benchmark(scratch):
    scratch.commit("good")
    scratch.run_here("--bench", "just-discover")
    benchmarks = json.loads((scratch.path / ".asv/results/benchmarks.json").read_text())
    del benchmarks["version"]
    docs = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))

    assert len(benchmarks) > 100
    for name, benchmark in benchmarks.items():
        *_, cls, series = name.split(".")
        assert re.search(rf"[`.]{cls}[`.]", docs), name
        assert re.search(rf"[`.]{series}`", docs), name
        assert re.match(r'.*?"""\S', benchmark["code"], re.DOTALL), f"{name} has no docstring"
