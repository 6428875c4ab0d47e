import re
import subprocess
import sys

import pytest

REGISTERED = """
import functools
import google_benchmark as benchmark
from google_benchmark import option

def loop(state, scale=1):
    while state:
        pass

benchmark.register(loop)
benchmark.register(functools.partial(loop, scale=2), name="partial")
for name, options in {
    "args": [option.arg_names(["m", ""]), option.args([1, 2]), option.args([3, 4])],
    "named": [option.arg_name("n"), option.arg(5), option.unit(benchmark.kMillisecond)],
    "range": [option.range(3, limit=600)],
    "twos": [option.range_multiplier(2), option.range(-5, 9), option.complexity(benchmark.oN)],
    "late": [option.range(0, 64), option.range_multiplier(2)],
    "dense": [option.dense_range(0, 6, step=3)],
    "product": [option.args_product([[1, 2], [30, 40, 50]])],
    "ranges": [option.ranges([(1, 8), (8, 70)]), option.range_pair(2, 2, 3, 4)],
}.items():
    function = loop
    for each in reversed(options):
        function = each(function)
    benchmark.register(function, name=name)

if __name__ == "__main__":
    benchmark.register(name="in_main")(loop)
    benchmark.main()
"""
TIMED = """
import time
import google_benchmark as benchmark
from google_benchmark import option

now = [0.0]
time.perf_counter = lambda: now[0]  # kbench's worker has imported the real one.
time.process_time = lambda: now[0] / 2

@benchmark.register
@option.arg(2)
@option.arg(3)
def paused(state):
    now[0] += 100
    while state:
        state.pause_timing()
        now[0] += 10
        state.resume_timing()
        now[0] += state.range(0)
    now[0] += 100
    state.counters["rate"] = benchmark.Counter(1, benchmark.Counter.kIsRate)
    state.items_processed = state.iterations

@benchmark.register
@option.use_manual_time()
def manual(state):
    while state.keep_running:
        state.set_iteration_time(7)

@benchmark.register
@option.measure_process_cpu_time()
def cpu(state):
    while state:
        now[0] += 8

@benchmark.register
@option.iterations(3)
def fixed(state):
    while state:
        now[0] += state.iterations
        note(state.iterations)
    note("end", state.iterations)

@benchmark.register
def ends_paused(state):
    while state:
        state.pause_timing()

@benchmark.register
@option.iterations(1)
def pauses_once(state):
    while state:
        state.pause_timing()

@benchmark.register
def only_resumes(state):
    while state:
        state.resume_timing()

@benchmark.register
def skips(state):
    state.skip_with_error("needs 8 devices")

@benchmark.register
def checks_its_result(state):
    while state:
        pass
    raise ValueError("wrong")

@benchmark.register
def leaves(state):
    while state:
        break

@benchmark.register
@option.threads(2)
def threaded(state):
    pass

@benchmark.register
def batched(state):
    state.keep_running_batch(4)
"""
ASYNCHRONOUS = """
import contextlib
import google_benchmark, jax, jax.numpy as jnp

@google_benchmark.register
@google_benchmark.option.iterations(2)
@google_benchmark.option.dense_range(0, 1)
def only_dispatches(state):
    mesh = jax.set_mesh(jax.make_mesh((2,), "x")) if state.range(0) else contextlib.nullcontext()
    with mesh:
        slow, x = jax.jit(lambda x: jnp.sin(x @ x) @ x), jnp.ones((2500, 2500))
        while state:
            result = slow(x)
        note(result.is_ready())

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    google_benchmark.main()
"""


def test_the_cases_are_those_of_the_real_package(project):
    project.write("perf/all.py", REGISTERED, "google_benchmark")
    command = [sys.executable, "perf/all.py", "--benchmark_list_tests"]
    real = subprocess.check_output(command, text=True).split()
    ours = [re.sub(r"^perf\.all\.|'\)$", "", x).replace("('", "/") for x in project.cases()]
    assert len(real) > 30
    assert ours == sorted(real, key=lambda name: name.partition("/")[0])


def test_what_a_state_times_skips_and_refuses(project):
    project.write("bench.py", TIMED, "google_benchmark")
    found = project.measure()
    times = {"paused('2')": 2, "paused('3')": 3, "manual": 7, "cpu": 4, "fixed": 2}
    assert {name: found.pop(name) for name in times} == pytest.approx(times, rel=0.5e-2)
    assert project.noted() == ["1", "2", "3", "end 3"]
    unpaired = "UsageError: state.{}_timing() has no matching state.{}_timing()"
    assert found == {
        "ends_paused": ("failed", unpaired.format("pause", "resume")),
        "pauses_once": ("failed", unpaired.format("pause", "resume")),
        "only_resumes": ("failed", unpaired.format("resume", "pause")),
        "skips": ("skipped", "needs 8 devices"),
        "checks_its_result": ("failed", "ValueError: wrong"),
        "leaves": ("failed", "UsageError: the benchmark left its loop early"),
        "threaded": ("failed", "UnsupportedError: kbench cannot honour option.threads"),
        "batched": ("failed", "UnsupportedError: kbench cannot honour state.keep_running_batch"),
    }


def test_no_dispatched_work_runs_on_into_the_next_sample(project):
    project.write("bench.py", ASYNCHRONOUS, "google_benchmark")
    assert all(seconds > 0 for seconds in project.measure().values())
    assert project.noted() == ["True", "True"]


def test_a_new_argument_keeps_the_version_and_a_new_body_or_clock_does_not(project):
    def version(options, body="pass"):
        text = f"import google_benchmark as g\n@g.register\n{options}\ndef f(state):\n    {body}\n"
        project.keys["kbench"] = {}
        project.write("bench.py", text, "google_benchmark")
        return next(iter(project.cases().values())).about["version"]

    first = version("@g.option.arg(1)")
    assert version("@g.option.arg(1)\n@g.option.arg(2)") == first
    assert first not in (version("", "return"), version("@g.option.use_manual_time()"))
