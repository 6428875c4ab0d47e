"""One process measures all of a workload's implementations, yet each fails on its own."""

import math
import re

from tests.kbench.scratch import cases

CRASH_AND_REFUSE = """
import os, signal
_argmax = argmax

def argmax(x, axis, *, implementation):
    if implementation == "native":
        os.kill(os.getpid(), signal.SIGSEGV)
    return _argmax(x, axis, implementation=implementation)

def argmin(x, axis, *, implementation):
    raise (UnsupportedError if implementation == "native" else NotImplementedError)("planted")
"""


def test_a_crash_and_a_refusal(scratch):
    commit = scratch.commit("planted", CRASH_AND_REFUSE)
    selection = r"Argm(ax|in).(time_to_completion|track_ratio_to_baseline)\('vocabulary_f32"
    output = scratch.run_here("--quick", "-b", selection, expect=2)
    (results,) = scratch.results(commit)

    def outcome(name, implementation):
        value = cases(results, f"kernels.argreduce.{name}")["vocabulary_f32", implementation]
        return "failed" if value is None else "skipped" if math.isnan(value) else "measured"

    assert re.search(r"Argmax.time_to_completion.*'native'.*died of SIGSEGV", output)
    assert outcome("Argmax.time_to_completion", "native") == "failed"
    assert outcome("Argmax.time_to_completion", "xla") == "measured"
    assert outcome("Argmax.track_ratio_to_baseline", "xla") == "measured"
    assert outcome("Argmin.time_to_completion", "native") == "skipped"
    assert outcome("Argmin.time_to_completion", "xla") == "failed"
    assert outcome("Argmin.time_to_completion", "baseline") == "measured"
    assert outcome("Argmin.time_to_completion", "mosaic_tpu") == "skipped"


def test_a_wrong_result_fails_the_time_and_no_other_series(scratch):
    commit = scratch.commit("wrong", "argmax = argmin")
    scratch.run_here("--quick", "-b", r"Argmax\..*'vocabulary_f32.*'xla'", expect=2)
    (results,) = scratch.results(commit)
    names = "time_to_completion", "time_compile", "track_call_bytes", "peakmem_process"
    found = [
        cases(results, f"kernels.argreduce.Argmax.{x}")["vocabulary_f32", "xla"] for x in names
    ]
    assert found[0] is None
    assert min(found[1:]) > 0
