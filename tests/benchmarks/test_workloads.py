import dataclasses
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks import workloads
from benchmarks.harness import kl
from benchmarks.workloads import TYPES
from kbench.harness import Skip, WrongResultError, data, jax_internals
from tests.benchmarks.small_workloads import TINY, WITH_OPTIONS

(STEP,) = (workload for workload in workloads.load() if workload.op == "decode_step")
MODEL = {"label": "small", "layers": 2, "hidden": 64, "heads": 4, "kv_heads": 2, "width": 32}
MODEL["vocabulary"] = 10
SMALL = [
    *TINY.values(),
    *WITH_OPTIONS,
    dataclasses.replace(TINY["rope"], shape=(3, 2, 8, 5), seq_axis=-1, feature_axis=-2, context=99),
    dataclasses.replace(TINY["rope"], shape=(2, 5, 3, 8), seq_axis=1, interleaved=False),
    dataclasses.replace(TINY["segmented_matmul"], sizes=(3, 0, 2), dtype="bfloat16"),
    dataclasses.replace(TINY["paged_write"], layout="pages_first", kv_heads=2, tokens=3, batch=2),
    dataclasses.replace(TINY["matvec"], format="bcsr"),
    dataclasses.replace(STEP, batch=2, pages=4, head_dim=8, vocabulary=10),
    TYPES["transformer"](**MODEL, tokens=19, context=5, experts=4, experts_per_token=2),
    TYPES["transformer"](**MODEL, context=16, experts=3),
    TYPES["transformer"](**MODEL, tokens=3, weights="int4"),
    TYPES["transformer"](**MODEL, batch=3, context=40),
    dataclasses.replace(TINY["paged_attention"], batch=3, decoding=2, queries=2),
]


@pytest.mark.parametrize("workload", SMALL, ids=lambda workload: workload.name)
def test_the_reference_accepts_right_results_and_no_others(workload):
    inputs = workload.inputs()
    specs = [(spec.shape, spec.dtype) for spec in workload.arguments()]
    assert [(x.shape, x.dtype) for x in inputs] == specs
    expected = workload.expected(inputs)
    for implementation in (None, *workload.baselines):
        result = workload.jitted(implementation)(*data.on_device(workload, inputs))
        workload.check(result, expected, implementation)

    for output in range(len(expected)):
        for error in (1, np.nan):
            off = [x.astype(np.float64) for x in expected]
            off[output].flat[-1] += error
            with pytest.raises(WrongResultError, match=f"output {output} is"):
                workload.check(result, off)


def test_a_result_of_another_shape_is_wrong():
    with pytest.raises(WrongResultError, match=r"gave shapes \[\(2, 1\)\]"):
        TINY["argmax"].check(np.zeros((2, 1), int), [np.zeros(2, int)])


def test_a_repeated_write_moves_through_the_pool_in_place():
    workload = TINY["paged_write"]
    inputs = workload.inputs()
    args = data.on_device(workload, inputs)
    call = workload.repeatable(workload.jitted("baseline"), args)
    keys, _ = [call() for _ in range(workload.offsets_that_fit)][-1]
    assert (np.asarray(keys) == inputs[2].ravel()).all()
    assert args[0].is_deleted()


def test_routing_is_seeded_and_skewed_and_one_token_meets_other_experts_each_time():
    every = {workload.name: workload for workload in workloads.load()}
    prefill, decode = every["grouped_matmul.qwen3_512"], every["grouped_matmul.qwen3_1"]
    assert sum(prefill.lengths) == 512 * 8
    assert 512 >= max(prefill.lengths) > 10 * np.median(prefill.lengths)
    assert dataclasses.replace(prefill, seed=1).lengths != prefill.lengths
    assert np.flatnonzero(decode.lengths).tolist() == [35, 39, 59, 63, 69, 91, 120, 122]
    assert np.count_nonzero(np.sum(decode.routings(), axis=0)) > 64
    assert decode.bytes_moved() == 2 * 8 * (2048 * 768 + 2048 + 768)


def test_an_option_that_the_commit_lacks_skips(monkeypatch):
    monkeypatch.setattr(kl, "rope", lambda x, positions, **options: x)
    assert TINY["rope"].kernel(3) == 3
    with pytest.raises(Skip, match="has no in_place"):
        dataclasses.replace(TINY["rope"], in_place=True).kernel(3)


def test_llamas_scaling_slows_the_pairs_that_it_should():
    keys = {"label": "llama", "shape": (1, 128), "dtype": "float32", "theta": 500000.0}
    scaled = TYPES["rope"](**keys, scaling="llama3", factor=8.0, original_context=8192)
    slowed = TYPES["rope"](**keys).frequencies() / scaled.frequencies()
    assert np.flatnonzero(slowed == 1).tolist() == list(range(29))
    assert np.flatnonzero(slowed == 8).tolist() == list(range(35, 64))


def test_counts():
    every = {workload.name: workload for workload in workloads.load()}
    assert every["segmented_matmul.1024_f32"].flops() == 2 * 1024 * 1024 * 40 * 512
    assert every["rope.bhsd_f32"].bytes_moved() == 2 * (64 << 20)
    assert every["paged_write.token_f32"].bytes_moved() == 2 * 2 * (2 * 256 * 4)


def test_cached_data_is_the_workloads_own(tmp_path, monkeypatch):
    monkeypatch.setenv("KBENCH_DATA_CACHE", str(tmp_path))
    first = dataclasses.replace(TINY["rope"], dtype="bfloat16")
    for workload in (first, first, dataclasses.replace(first, shape=(3, 4))):
        (x,) = data.inputs(workload)
        np.testing.assert_array_equal(x, workload.inputs()[0], strict=True)
        np.testing.assert_allclose(data.expected(workload, [x])[0], workload.reference(x), 1e-6)

    (stored,) = tmp_path.glob("*/inputs/*/0.npy")
    stored.write_bytes(stored.read_bytes()[:-4])
    np.testing.assert_array_equal(data.inputs(workload)[0], x)


@pytest.mark.parametrize("part", ["inputs", "expected"])
def test_cached_data_that_is_damaged_inside_is_made_again(tmp_path, monkeypatch, part):
    monkeypatch.setenv("KBENCH_DATA_CACHE", str(tmp_path))
    workload = TINY["rope"]
    data.expected(workload, data.inputs(workload))
    (stored,) = tmp_path.glob(f"*/{part}/*/0.npy")
    sound = stored.read_bytes()
    stored.write_bytes(sound[:-20] + bytes(16) + sound[-4:])
    host = data.inputs(workload)
    workload.check(workload.baseline(*host), data.expected(workload, host), "baseline")
    assert stored.read_bytes() == sound


def test_data_that_several_ask_for_at_once_is_made_once(tmp_path, monkeypatch):
    monkeypatch.setenv("KBENCH_DATA_CACHE", str(tmp_path))
    workload, made = TINY["rope"], []
    (x,) = workload.inputs()
    data.recipe(type(workload))

    def slowly(self):
        made.append(time.sleep(0.2))
        return [x]

    monkeypatch.setattr(type(workload), "inputs", slowly)
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(list(pool.map(data.inputs, [workload] * 3)), [[x]] * 3)
    assert len(made) == 1


@pytest.mark.parametrize("name", jax_internals.PLACES)
def test_jax_still_has_each_private_name(name):
    assert getattr(jax_internals, name) is not None


def test_the_suite_imports_without_asv_and_starts_no_back_end():
    program = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(["asv", "asv_runner", "rich", "torch"]))
import benchmarks
for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks."):
    importlib.import_module(module.name)
from kbench.harness import jax_internals
assert not jax_internals.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", program], cwd=workloads.MANIFEST.parents[1], check=True)


def test_device_arguments_never_borrow_an_aligned_host_array():
    workload = next(w for w in workloads.load() if w.name == "argmax.vocabulary_f32")
    (spec,) = workload.arguments()
    room = np.zeros(spec.size + 16, np.float32)
    aligned = room[-room.ctypes.data % 64 // 4 :][: spec.size].reshape(spec.shape)
    (array,) = data.on_device(workload, [aligned])
    assert array.unsafe_buffer_pointer() != aligned.ctypes.data
