import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.interpreters import mlir
from jax.sharding import AxisType, NamedSharding

import kernellib as kl
from tests.kernellib.case import assert_matches
from tests.kernellib.cases import CASES
from tests.kernellib.gradients import DIFFERENTIABLE, gradient, variants
from tests.kernellib.meshes import make_mesh, run_compiled, shard, specs
from tests.kernellib.reference import normal

WAYS = [(name, way) for name, case in CASES.items() for way in case.shardings]


@pytest.mark.parametrize(("name", "way"), WAYS)
@pytest.mark.parametrize(
    ("chosen", "axis_type"),
    [("native", AxisType.Auto), ("xla", AxisType.Auto), (None, AxisType.Explicit)],
)
def test_sharded_inputs_are_not_gathered(name, way, chosen, axis_type):
    case = CASES[name]
    args = shard(make_mesh(axis_type), case.args, case.shardings[way])
    actual, collectives = run_compiled(case.function(chosen), args)
    assert_matches(actual, case.expected(*case.args))
    assert collectives == ({"all-reduce"} if way in case.reducing else set())


def test_an_operand_that_a_kernel_needs_whole_is_gathered():
    case = CASES["rope"]
    args = shard(make_mesh(), (normal((4, 4, 4, 8)), case.args[1]), (3, None))
    actual, collectives = run_compiled(case.function("native"), args)
    assert_matches(actual, case.expected(*args))
    assert "all-gather" in collectives


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int8])
def test_argmax_along_a_sharded_axis(axis_type, dtype):
    x = normal((6, 16)).round()
    x[0, [5, 14]] = np.nan if dtype == jnp.bfloat16 else 9
    args = shard(make_mesh(axis_type), [x.astype(dtype)], [1])
    actual, collectives = run_compiled(lambda x: kl.argmax(x, 1), args)
    assert actual.tolist() == x.argmax(1).tolist()
    assert collectives == {"all-reduce"}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_gradients_of_sharded_calls(name, axis_type):
    case, mesh = CASES[name], make_mesh(axis_type)
    function = jax.jit(lambda *args: gradient(case, None, args))
    expected = function(*case.args)
    with jax.set_mesh(mesh):
        assert_matches(
            function(*shard(mesh, case.args, next(iter(case.shardings.values())))), expected
        )


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_vmap_axis_is_not_gathered(name, axis_type):
    case, mesh = CASES[name], make_mesh(axis_type)
    stacks = [np.stack([x] * 4) for x in case.args]
    with jax.set_mesh(mesh):
        args = shard(mesh, stacks, [0] * len(stacks))
        actual, collectives = run_compiled(jax.vmap(case.function(None)), args)
    assert_matches(jax.tree.map(lambda x: np.asarray(x)[3], actual), case.expected(*case.args))
    # fromdense shares its largest count, so that all devices stop together.
    assert collectives == ({"all-reduce"} if name == "fromdense" else set())


@pytest.mark.parametrize("name", CASES)
def test_shard_map_with_replicated_operands_and_its_gradient(name, cpu_implementation):
    """Each device gets its own first argument, and all share the others."""
    case, mesh = CASES[name], make_mesh()
    firsts = variants(case.args)[0][[0, 1, 2, 0]]

    def on_device(first, *rest):
        results = case.function(cpu_implementation)(first[0], *rest)
        return jax.tree.map(lambda x: x[None], results)

    axes = specs([0] + [None] * (len(case.args) - 1))
    spread = jax.shard_map(on_device, mesh=mesh, in_specs=axes, out_specs=jax.P("cut"))
    mapped = jax.vmap(case.function("xla"), (0, *[None] * (len(case.args) - 1)))

    def value_and_gradient(function):
        whole = type(case)(lambda *xs, **_: function(*xs), None, (), {})
        args = firsts, *case.args[1:]
        return function(*args), name in DIFFERENTIABLE and gradient(whole, None, args)

    assert_matches(*(jax.jit(value_and_gradient, static_argnums=0)(f) for f in (spread, mapped)))


def test_a_sharded_write_is_in_place():
    case = CASES["paged_write"]
    # JAX cannot donate a shard that borrows NumPy's memory, as a well-aligned one does.
    args = [*map(jnp.copy, shard(make_mesh(), case.args, case.shardings["heads"]))]
    addresses = [piece.data.unsafe_buffer_pointer() for piece in args[0].addressable_shards]
    new = kl.paged_write(*args)
    assert [piece.data.unsafe_buffer_pointer() for piece in new[0].addressable_shards] == addresses


def test_a_refusal_keeps_its_type_on_many_devices():
    (x,) = shard(make_mesh(), [np.ones((4, 2), np.float32)], [0])
    with pytest.raises(kl.UnsupportedError, match="it runs on tpu"):
        kl.argmax(x, 1, implementation="mosaic_tpu")


def test_a_tpu_kernel_is_declined_where_it_would_need_custom_partitioning():
    (x,) = shard(make_mesh(), [np.ones((32, 128), np.float32)], [0])
    text = jax.jit(kl.rope).trace(x).lower(lowering_platforms=("tpu",)).as_text()
    assert "CustomSPMDPartitioning" not in text
    with pytest.raises(kl.UnsupportedError, match="explicit axes"):
        kl.explain(lambda x: kl.rope(x, implementation="mosaic_tpu"), x, platform="tpu")


def as_one_of_two_processes(address, rank):
    jax.config.update("jax_num_cpu_devices", 4)
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = make_mesh()
    for name, case in CASES.items():
        way, axes = next(iter(case.shardings.items()))
        args = [
            jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)
            for x, spec in zip(case.args, specs(axes), strict=True)
        ]
        actual, collectives = run_compiled(case.function("native"), args)
        assert "all-gather" not in collectives, (name, way)
        expected = jax.tree.leaves(case.expected(*case.args))
        for array, whole in zip(jax.tree.leaves(actual), expected, strict=True):
            assert not array.is_fully_addressable
            for piece in array.addressable_shards:
                assert_matches(piece.data, np.asarray(whole)[piece.index])


def test_across_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    program = "import sys, tests.kernellib.backends.test_sharding as t\n"
    program += "t.as_one_of_two_processes(sys.argv[1], int(sys.argv[2]))"
    options = {"cwd": Path(__file__).parents[3], "env": os.environ | {"JAX_PLATFORMS": "cpu"}}
    processes = [
        subprocess.Popen([sys.executable, "-c", program, address, rank], **options) for rank in "01"
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def test_a_shards_program_brings_no_stack_frames(monkeypatch):
    """XLA would look for them among the whole module's, and could search for ever."""
    build, modules = mlir.build_mlir_module_helper, []

    def noting(*args, **options):
        module = build(*args, **options)
        modules.append(module.operation.get_asm(enable_debug_info=True))
        return module

    monkeypatch.setattr(mlir, "build_mlir_module_helper", noting)
    case = CASES["held_experts"]
    jax.jit(case.function("xla"))(*case.args)  # So that JAX has cached traces from elsewhere.
    run_compiled(case.function("xla"), shard(make_mesh(), case.args, case.shardings["rows"]))
    (module,) = modules
    assert "stablehlo.while" in module
    assert not re.findall(r'kernellib/(?:ops/|cases)[^"]*', module)
