"""Real asv finds a slowdown of argmax whose cause is in none of argmax's own files."""

import shutil

import jax.numpy as jnp
import pytest

import kernellib as kl
from benchmarks.kernels.argreduce import Argmax
from kernellib.backends import tuning
from tests.kbench.report.store import ARGMAX, ROOT, TIME
from tests.kbench.scratch import cases, git

pytestmark = pytest.mark.slow

BRIEFLY = "-a", "repeat=3"
NATIVE = "kernellib/backends/native"
# As a binding that calls none of the library, it is in no key but that of the import.
SLOWS_EVERY_CALL = """
import time as _time
def _late(self, *args, _call=jax.stages.Compiled.__call__):
    _time.sleep(0.005)
    return _call(self, *args)
_ = setattr(jax.stages.Compiled, "__call__", _late)
"""
SORTS_IN_VAIN = """
    operands = [jax.numpy.minimum(x, jax.numpy.sort(x)[..., -1:]) for x in operands]
    target = f"kernellib_"""
EDITS = {
    "a shared header": (f"{NATIVE}/handler.h", "#define PAUSE 0", "#define PAUSE 1"),
    "a compiler flag": ("setup.py", '"-O2", ', '"-O2", "-DPAUSE=1", '),
    "the runtime": (
        f"{NATIVE}/runtime.cc",
        "TasksFor(int64_t bytes) const {",
        "TasksFor(int64_t bytes) const { usleep(5000);",
    ),
    "a Python helper": (f"{NATIVE}/ffi.py", '\n    target = f"kernellib_', SORTS_IN_VAIN),
    "importing another op": ("kernellib/ops/rope/api.py", None, SLOWS_EVERY_CALL),
}


def edit(scratch, name, old, new):
    text = (scratch.path / name).read_text()
    assert old is None or old in text
    (scratch.path / name).write_text(text.replace(old, new) if old else text + new)


def with_argmax_and_rope(scratch):
    for name in ("ops/argreduce/native.cc", "ops/rope/native.cc", "backends/native/runtime.cc"):
        shutil.copy(ROOT / "kernellib" / name, scratch.path / "kernellib" / name)


def test_each_is_found_and_another_ops_edit_is_not_timed(scratch, monkeypatch):
    with_argmax_and_rope(scratch)
    pause = "#include <unistd.h>\n#ifndef PAUSE\n#define PAUSE 0\n#endif\nnamespace kernellib {"
    edit(scratch, f"{NATIVE}/handler.h", "namespace kernellib {", pause)
    edit(scratch, f"{NATIVE}/handler.h", "  try {", "  if (PAUSE) usleep(5000);\n  try {")
    ships_its_tables = 'folder = lambda: Path(__file__).parents[1]\n_kernels = lambda *_: "any"\n'
    edit(scratch, "kernellib/backends/tuning.py", None, ships_its_tables)
    edit(
        scratch, "setup.py", "    distclass=", '    package_data={"": ["*.json"]},\n    distclass='
    )
    monkeypatch.setattr(tuning, "_kernels", lambda *_: "any")
    workload = next(x for name, x in Argmax.workloads.items() if name.startswith("vocabulary_f32@"))

    def tune(implementation):
        logits, folder = jnp.zeros(workload.shape), scratch.path / "kernellib"
        function = workload.function(None)
        kl.store_tuning(function, logits, implementation=implementation, folder=folder)

    tune("native")
    base = scratch.commit("base")
    edit(scratch, "kernellib/ops/rope/native.cc", None, "int unused() { return 1; }\n")
    unrelated, slowed = scratch.commit("rope"), {}
    for name in (*EDITS, "a tuning table"):
        git(scratch.path, "checkout", base, ".")
        edit(scratch, *EDITS[name]) if name in EDITS else tune("xla")
        slowed[name] = scratch.commit(name)
    scratch.run("asv", "run", "ALL", "-b", rf"{TIME}\('vocabulary_f32@.*'default'", *BRIEFLY)

    def seconds(commit):
        times = cases(scratch.results(commit)[0], f"{ARGMAX}.time_to_completion")
        return times["vocabulary_f32", "default"]

    assert seconds(unrelated) == seconds(base)
    assert [name for name, commit in slowed.items() if seconds(commit) < 3 * seconds(base)] == []
    shown = scratch.run("asv", "show", unrelated, "--details")
    assert "shared with other commits since they differ in nothing that it uses" in shown


def test_the_sentinels_see_a_side_effect_that_no_key_of_a_call_has(scratch):
    with_argmax_and_rope(scratch)
    before = scratch.commit("before")
    edit(scratch, *EDITS["importing another op"])
    after = scratch.commit("after")
    output = scratch.run("asv", "run", "ALL", "-b", rf"{TIME}.*'native'", *BRIEFLY)
    old, new = (
        cases(scratch.results(x)[0], f"{ARGMAX}.time_to_completion") for x in (before, after)
    )
    assert "sentinels" in output
    assert new["vocabulary_f32", "native"] > 3 * old["vocabulary_f32", "native"]
