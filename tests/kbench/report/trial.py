"""A history with something of everything that the report has to show.

Twenty commits, of which one slows argmax and the newest slows rope. A second environment has a
few cases at the last twelve.
"""

import math

from kbench.model.cases import Case
from kbench.model.causes import MoreCalls
from kbench.model.results import Result
from kbench.model.worded_causes import Worded
from tests.kbench.report.store import ARGMAX, BYTES, TIME, Store, paired

ROPE = "kernels.rope.Rope.time_to_completion"
FASTER, UNDONE, UNDOES, ARGMAX_AT, ROPE_AT = 2, 4, 6, 9, 19
FIRST_WITH_ONE_THREAD = 8
DESK, ONE_THREAD = "desk", "desk · OMP_NUM_THREADS=1"
LONG_NAME = {"XLA_FLAGS": "--xla_cpu_enable_fast_min_max=true --xla_cpu_multi_thread_eigen=false"}
# Four digits would make this 26.05 ms, which then rounds the wrong way.
NEARLY_A_TIE = 0.0260486
SOURCE = "kernellib/ops/argreduce/api.py"
OTHER_OPERATIONS = [f"op{i} f32[4] at {SOURCE}:{50 + i}" for i in range(10)]


def _causes(shape):
    added = [f"sort {shape} at {SOURCE}:41", f"2 x multiply {shape} at {SOURCE}:41"]
    return [
        Worded("memory", f"temporaries grew from 0 B to {len(shape)} MB"),
        Worded("program", f"added: {'; '.join([*added, *OTHER_OPERATIONS])}"),
    ]


def _with_default(store, name, workload, result):
    return {store.case(name, workload, x): result for x in ("native", "default")}


def _argmax(store, index):
    is_slow, found = index >= ARGMAX_AT, {}
    for workload, shape, seconds, factor in (
        ("rows_f32", "f32[2048,4096]", 0.001, 1.2),
        ("rows_bf16", "bf16[2048,4096]", 0.0005, 1.15),
    ):
        causes = _causes(shape) if index == ARGMAX_AT else None
        result = paired(seconds * (factor if is_slow else 1), causes=causes)
        found |= _with_default(store, TIME, workload, result)
    compile_time = f"{ARGMAX}.time_compile"
    # Compile times of `default` are measured apart.
    for implementation, seconds in (("native", 0.02), ("default", 0.0201)):
        found[store.case(compile_time, "rows_f32", implementation)] = paired(
            seconds * (1 + 3 * is_slow)
        )
    found |= _with_default(store, BYTES, "rows_f32", Result(4096 * is_slow))
    found[store.case(f"{ARGMAX}.track_scratch_bytes", "rows_f32", "native")] = Result(0)
    found[store.case(TIME, "rows_f32", "baseline")] = paired(NEARLY_A_TIE, error=0.7, freedom=1)
    for workload, gain in (("rows_f32", 0.8), ("rows_bf16", 0.25)):
        found[store.case(TIME, workload, "xla")] = paired(0.01 * (gain if index >= FASTER else 1))
    is_up = UNDONE <= index < UNDOES
    found[store.case(TIME, "rows_f16", "xla")] = paired(0.02 * (1 + is_up))
    return found


def _rope(store, index, factor=1.0):
    """It was slowed a little by the argmax commit too."""
    seconds = 0.01 * factor * (1.12 if index >= ARGMAX_AT else 1) * (4 if index >= ROPE_AT else 1)
    return _with_default(store, ROPE, "bhsd_f32", paired(seconds))


def _others(store):
    grouped = "kernels.segmented_matmul.GroupedMatmul.time_to_completion"
    sharded = "sharded_kernels.ShardedKernel.time_to_completion"
    return {
        store.case(grouped, "qwen3_1", "native"): paired(0.002),
        store.case(sharded, "rope.sharded", "2"): paired(0.0003),
        store.case("limits.Xla.time_read_to_completion"): paired(0.05),
        store.case("limits.Xla.time_float32_to_completion"): paired(10.0),
    }


def history(folder):
    store, details = Store(folder, [f"Commit {i}" for i in range(21)]), {"ram": "25273532416"}
    store.unmeasured = store.commits.pop(0)
    for index in range(20):
        store.add_results(
            index, _argmax(store, index) | _rope(store, index) | _others(store), details
        )
        if index >= FIRST_WITH_ONE_THREAD:
            store.add_results(index, _rope(store, index, 1.15), details, OMP_NUM_THREADS="1")
    store.add_results(10, _rope(store, 10), details, **LONG_NAME)
    return store


def troubles(folder):
    """A break, a commit that does not build, and cases that then fail and are lost."""
    store = Store(folder, [f"Commit {i}" for i in range(5)])
    native, xla, steady = (store.case(TIME, "rows_f32", x) for x in ("native", "xla", "baseline"))
    rope = store.case(ROPE, "bhsd_f32", "native")
    sound = dict.fromkeys((native, xla, steady), paired(0.001))
    store.add_results(0, sound | {rope: paired(0.01, origin="earlier")})
    sound[rope] = paired(0.02)
    store.add_results(1, sound)
    store.add_results(2, dict.fromkeys(sound, Result(None, cause="does not build: no compiler")))
    failed, lost = (
        Result(None, cause="ValueError: wrong"),
        Result(math.nan, cause="gone", is_lost=True),
    )
    store.add_results(3, sound | {native: failed})
    store.add_results(4, sound | {native: failed, xla: lost})
    return store


MODEL = "kernels.model.Model.time_to_completion"
TOP_K = "kernels.top_k.TopK.time_to_completion"
WRONG_AT, MENDED_AT, UNBUILT_AT, LAST_WHOLE, TOP_K_AT, NEWEST = 3, 4, 6, 9, 12, 15
WRONG = "WrongResultError: argmax.rows_f32 (native): output 0 is 7 at (0,), not 8"
CALLED = tuple((f"jax/_src/module_{number}.py", "helper") for number in range(2000))


def _whole_suite(store, index):
    """Rope's raw times drift by 40%, and one of its cases is ten times as long as the other."""
    noisy = {"error": 0.06, "freedom": 12}
    causes = [MoreCalls(10, 9000, CALLED)] if index == 8 else None
    native = paired(0.001 if index < 8 else 0.002, causes=causes)
    if index == WRONG_AT:
        native = Result(None, cause=WRONG)
    return {
        store.case(TIME, "rows_f32", "native"): native,
        store.case(TIME, "rows_f32", "baseline"): paired(0.05),
        store.case(TIME, "rows_f32", "xla"): paired(0.02 if index < 2 else 0.01),
        store.case(TIME, "rows_bf16", "native"): paired(0.003, f"noisy {index}", **noisy),
        store.case(BYTES, "rows_f32", "native"): Result(8_000_000 + 384 * (index >= 7)),
        store.case(ROPE, "bhsd_f32", "native"): paired(0.005, raw=0.005 if index < 5 else 0.007),
        store.case(ROPE, "prefill_bf16", "native"): paired(0.0005),
        store.case("limits.Xla.time_read_to_completion"): paired(0.05),
        store.case("limits.Blas.time_float32_to_completion"): paired(10.0),
    }


def partly_measured(folder):
    """The last six commits have top_k and one case of rope, and the newest a second environment."""
    store = Store(folder, [f"Commit {i}" for i in range(NEWEST + 1)])
    top_k = store.case(TOP_K, "qwen3_1_bf16", "native")
    model = next(x for x in Case.all_of(store.benchmarks[MODEL]) if "native" in x.name)
    for index in range(NEWEST + 1):
        results = _whole_suite(store, index) | {model: paired(0.01)}
        if index > LAST_WHOLE:
            results = {case: x for case, x in results.items() if "bhsd_f32" in case.name}
        results[top_k] = paired(0.0002 if index >= TOP_K_AT else 0.0001)
        if index == UNBUILT_AT:
            results = dict.fromkeys(results, Result(None, cause="does not build: a.cc:3: no size"))
        store.add_results(index, results)
    store.add_results(NEWEST, {top_k: paired(0.00001)}, OMP_NUM_THREADS="1")
    return store
