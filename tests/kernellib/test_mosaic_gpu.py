"""The Mosaic GPU kernels with no GPU and no CUDA plugin: interpreted, lowered and declined."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.sharding import AbstractDevice, AbstractMesh

import kernellib as kl
from benchmarks import workloads
from kernellib.backends import gpu
from kernellib.backends.errors import UnsupportedError
from kernellib.backends.gpu import plgpu
from kernellib.backends.options import KernelOptions
from kernellib.ops.segmented_matmul.mosaic_gpu import locate
from tests.kernellib.awkward_calls import CALLS, refusal

Spec = jax.ShapeDtypeStruct
BY_NAME = {call.name: call for call in CALLS}
ONE_OF_EACH = ["argmin-few-columns", "rope-halves", "write-ragged", "segmented", "grouped"]
new_jax = pytest.mark.skipif(plgpu is None, reason="Mosaic GPU needs a newer JAX")


def refusal_of(name):
    call = BY_NAME[name]
    return refusal(call.function("mosaic_gpu"), *call.inputs(), platform="cuda")


@new_jax
@pytest.mark.filterwarnings("ignore:invalid value encountered in matmul")  # The poison.
@pytest.mark.parametrize("name", BY_NAME)
def test_interpreted_kernel_agrees_with_xla(name):
    call = BY_NAME[name]
    with kl.interpret():
        got = call.run("mosaic_gpu")
    call.check(got, call.run("xla"))


ODD = {x.name: x for x in workloads.load("odd") if "mosaic_gpu" in x.implementations}
TILES = [x["tiles"] for x in ODD["grouped_matmul.odd"].tunings(["mosaic_gpu"]) if "tiles" in x]


@new_jax
@pytest.mark.slow
@pytest.mark.both_jax
@pytest.mark.parametrize(
    ("name", "tiles"), [*((x, None) for x in ODD), *(("grouped_matmul.odd", x) for x in TILES)]
)
def test_what_a_first_visit_tries_is_right_in_the_interpreter(name, tiles):
    workload, inputs = ODD[name], ODD[name].inputs()
    with kl.interpret():
        result = workload.jitted("mosaic_gpu", tiles=tiles)(*jax.device_put(inputs))
    workload.check(result, workload.expected(inputs), "mosaic_gpu")


@new_jax
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_kernel_lowers_for_cuda(name):
    call = BY_NAME[name]
    with jax.enable_x64(True):
        traced = jax.jit(call.function("mosaic_gpu")).trace(*call.inputs())
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def run_interpreted(body, blocks):
    x = np.arange(256, dtype=np.float32).reshape(2, 128)
    options = KernelOptions(interpret=True)
    run = gpu.launch(body, name="plant", grid=(blocks,), out_type=jax.typeof(x), options=options)
    np.testing.assert_array_equal(jax.jit(run)(x), x)


def copy_rows(block, x_ref, out_ref, *, collide):
    out_ref[0 if collide else block[0]] = x_ref[block[0]]


def copy_through_shared_memory(block, x_ref, out_ref, *, collide):
    def copy(staged, barrier):
        plgpu.copy_gmem_to_smem(x_ref.at[block[0]], staged, barrier)
        if not collide:
            plgpu.barrier_wait(barrier)
        out_ref[block[0]] = staged[...]

    pl.run_scoped(copy, plgpu.SMEM((128,), np.float32), plgpu.Barrier())


@new_jax
@pytest.mark.parametrize("body", [copy_rows, copy_through_shared_memory])
def test_a_planted_race_raises_and_the_next_kernel_still_runs(body):
    with pytest.raises(jax.errors.JaxRuntimeError, match="RACE DETECTED"):
        run_interpreted(functools.partial(body, collide=True), blocks=2)
    run_interpreted(functools.partial(body, collide=False), blocks=2)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_an_older_jax_is_declined(name, monkeypatch):
    monkeypatch.setattr(gpu.target, "OLDEST_JAX", (99, 0, 0))
    assert f"needs JAX 99.0.0 or newer, and this is {jax.__version__}" in refusal_of(name)


@new_jax
@pytest.mark.parametrize(
    ("kind", "capability", "memory_bound", "matmul"),
    [
        ("Tesla T4", "7.5", "the GPU has 7.x", "the GPU has 7.x"),
        ("NVIDIA A100-SXM4-80GB", "8.0", "served", "needs compute capability 9.x"),
        ("NVIDIA H100 PCIe", "9.0", "served", "served"),
        ("NVIDIA B200", "10.0", "served", "the GPU has 10.x"),
        ("AMD Instinct MI300X", "gfx942", "not an NVIDIA GPU", "not an NVIDIA GPU"),
    ],
)
def test_the_local_gpu_decides_what_is_served(kind, capability, memory_bound, matmul, monkeypatch):
    device = types.SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)
    monkeypatch.setattr(gpu.target, "get_default_device", lambda: device)
    assert memory_bound in (refusal_of("write-ragged") or "served")
    assert matmul in (refusal_of("segmented") or "served")


@new_jax
def test_an_absent_gpu_is_served_only_if_it_is_a_hopper():
    def targeting(kind):
        mesh = AbstractMesh((1,), ("x",), abstract_device=AbstractDevice(kind, None, "gpu"))
        return jax.sharding.use_abstract_mesh(mesh)

    with targeting("NVIDIA GH200 480GB"):
        assert gpu.generation() == gpu.HOPPER
    with targeting("NVIDIA L4"), pytest.raises(UnsupportedError, match="L4 is neither a Hopper"):
        gpu.generation()


@new_jax
@pytest.mark.parametrize(
    ("function", "args", "reason"),
    [
        (kl.argmax, [Spec((8,), bool)], "x is bool"),
        (functools.partial(kl.argmax, axis=1), [Spec((2**16, 2**15), "int8")], "2**31 elements"),
        (functools.partial(kl.argmax, axis=1), [Spec((2**16, 3, 2), "int8")], "threads idle"),
        (
            functools.partial(kl.rope, seq_axis=0, feature_axis=1),
            [Spec((8192, 8, 2), "float32")],
            "the last axis is neither",
        ),
        (functools.partial(kl.rope, rotary_dim=2), [Spec((2**15, 3), "float32")], "even number"),
        (
            kl.segmented_matmul,
            [Spec((8, 8), "float32"), Spec((8, 8), "float32"), Spec((2,), "int32")],
            "lhs is float32",
        ),
    ],
)
def test_a_declined_call_says_why(function, args, reason):
    named = functools.partial(function, implementation="mosaic_gpu")
    assert reason in refusal(named, *args, platform="cuda")


@new_jax
@pytest.mark.parametrize(
    ("name", "tiles", "message"),
    [
        ("segmented", {"k": 48}, r"tiles\['k'\] is 48.*multiple of 64"),
        ("grouped", {"stages": 1}, "at least 2"),
        ("rope-halves", {"rows": 8}, r"tiles are \['heads'\]"),
    ],
)
def test_a_bad_tile_is_named(name, tiles, message):
    call = BY_NAME[name]
    named = functools.partial(call.op, implementation="mosaic_gpu", tiles=tiles)
    with pytest.raises(ValueError, match=message):
        kl.explain(named, *call.inputs(), platform="cuda")


@pytest.mark.parametrize("sizes", [[0, 0], [300], [1] * 40, [7, 129, 0, 122, 42], [9, 128, 128]])
def test_grouped_tiles_cover_each_row_once_and_only_their_own_group(sizes):
    bounds = jnp.asarray(np.cumsum([0, *sizes]), np.int32)
    visits = np.arange(300 // 128 + len(sizes) + 1, dtype=np.int32)
    tiles = np.transpose(jax.jit(jax.vmap(lambda visit: locate(visit, bounds, 300, 128)))(visits))
    visited = [(row, group) for group, start, end in tiles for row in range(start, end)]
    owners = np.repeat(np.arange(len(sizes) + 1), [*sizes, 300 - sum(sizes)])
    assert visited == list(enumerate(owners))
    assert all(end - start // 8 * 8 <= 128 for _, start, end in tiles)
