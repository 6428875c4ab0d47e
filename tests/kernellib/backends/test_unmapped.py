"""No transformation or sharding copies or gathers an operand that the maths does not need."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO
from jax.sharding import AxisType

import kernellib as kl
from tests.kernellib.abstract_calls import floats, sparse_product
from tests.kernellib.abstract_calls import ints as indices
from tests.kernellib.case import assert_matches, ints
from tests.kernellib.cases import CASES
from tests.kernellib.gradients import gradient
from tests.kernellib.meshes import make_mesh, moved_shapes, run_compiled, shard
from tests.kernellib.reference import examples, normal

BATCH = 40


def masks(count):
    return st.lists(st.booleans(), min_size=count, max_size=count).filter(any)


def differing(x):
    """Three of `x`. The integers are each valid where `x` is."""
    if x.dtype.kind == "f":
        return np.stack([x, -x, 2 * x])
    is_sorted = x.ndim == 1 and (np.diff(x) >= 0).all()  # As an indptr has to be.
    return np.stack([x, x if is_sorted else x[::-1], x])


def as_case(function):
    return type(CASES["rope"])(lambda *xs, **_: function(*xs), None, (), {})


def in_turn(function, mask):
    def looped(*args):
        calls = ([x[i] if has else x for x, has in zip(args, mask, strict=True)] for i in range(3))
        return jax.tree.map(lambda *xs: jnp.stack(xs), *(function(*call) for call in calls))

    return looped


@pytest.mark.slow
@pytest.mark.both_jax
@pytest.mark.parametrize("name", CASES)
@examples(4)
@given(st.data())
def test_any_choice_of_mapped_operands_equals_a_loop(name, data):
    case = CASES[name]
    args, mapped, looped = case.args, case.function(None), jax.jit(case.function(None))
    for mask in data.draw(st.lists(masks(len(args)), min_size=1, max_size=2)):
        args = [differing(x) if has else x for x, has in zip(args, mask, strict=True)]
        mapped, looped = (
            jax.vmap(mapped, [0 if has else None for has in mask]),
            in_turn(looped, mask),
        )

    def everything(function, args):
        return function(*args), case.has_gradient and gradient(as_case(function), None, args)

    assert_matches(
        jax.jit(everything, static_argnums=0)(mapped, args), everything(looped, args), 1e-3
    )


@pytest.mark.parametrize("name", ["grouped_matmul", "segmented_matmul", "bcoo_matmul"])
def test_second_derivatives_through_a_shared_operand(name):
    case = CASES[name]
    mask = [name != "bcoo_matmul", name == "bcoo_matmul", False]
    args = [differing(x) if has else x for x, has in zip(case.args, mask, strict=True)]

    def second(function):
        first = as_case(lambda *xs: gradient(as_case(function), None, xs))
        return jax.jit(lambda *xs: gradient(first, None, xs))(*args)

    mapped = jax.vmap(case.function(None), [0 if has else None for has in mask])
    assert_matches(second(mapped), second(in_turn(case.function(None), mask)), 1e-2)


def write(key_pages, value_pages, tokens, slots, **options):
    return kl.paged_write_slots(key_pages, value_pages, tokens, tokens, slots, **options)


def todense(data, places, **options):
    return kl.sparse.todense(BCOO((data, places), shape=(4, 4)), **options)


# Each call has an operand of 1 MB or more that is never mapped here, and small results.
SHARING = {
    "rope": (kl.rope, (0,), floats(64, 32, 128), indices(32)),
    "grouped": (kl.grouped_matmul, (1,), floats(2, 256), floats(8, 256, 128), indices(8)),
    "grouped rows": (kl.grouped_matmul, (0,), floats(256, 1024), floats(1, 1024, 1), indices(1)),
    "segmented": (kl.segmented_matmul, (1,), floats(1, 512), floats(512, 512), indices(2)),
    "segmented lhs": (kl.segmented_matmul, (0,), floats(512, 512), floats(512, 1), indices(2)),
    "matvec": (sparse_product, (0, 1), floats(2**18), indices(2**18, 2), floats(8)),
    "matmul": (
        lambda data, places, dense, **options: kl.sparse.matmul(
            BCOO((data, places), shape=(2, len(dense))), dense, **options
        ),
        (2,),
        *(floats(4), indices(4, 2), floats(2**12, 64)),
    ),
    "todense": (todense, (1,), floats(2**17), indices(2**17, 2)),
    "write": (write, (0, 1), *[floats(2, 64, 16, 128)] * 2, floats(1, 2, 128), indices(1)),
}


def temporaries(function, *args, **options):
    return jax.jit(function, **options).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("name", SHARING)
@examples(3)
@given(st.data())
def test_an_operand_that_is_not_mapped_is_not_copied_for_each_element(name, data):
    function, shared, *types = SHARING[name]
    chosen = iter(data.draw(masks(len(types) - len(shared))))
    axes = [None if i in shared or not next(chosen) else 0 for i in range(len(types))]
    args = [
        x if axis is None else x.update(shape=(BATCH, *x.shape))
        for x, axis in zip(types, axes, strict=True)
    ]
    largest = max(x.size * 4 for x in types)
    mapped = jax.vmap(lambda *xs: function(*xs, implementation="native"), axes)
    assert temporaries(mapped, *args) <= 4 * largest
    if "grouped" in name or "segmented" in name or name == "matmul":
        pulled_back = jax.grad(lambda *xs: jnp.sin(mapped(*xs)).sum(), shared[0])
        assert temporaries(pulled_back, *args) <= 4 * largest


def test_mapped_tokens_share_the_weights_in_one_call_each_way():
    args = floats(BATCH, 8, 1024), floats(8, 1024, 1024), indices(8)
    mapped = jax.vmap(kl.grouped_matmul, (0, None, None))
    for function in (mapped, jax.grad(lambda *xs: jnp.sin(mapped(*xs)).sum(), (0, 1))):
        assert temporaries(function, *args) < args[1].size * 4 / 4
        assert "while" not in jax.jit(function).lower(*args).as_text()


@pytest.mark.parametrize("layout", ["heads_first", "pages_first"])
@pytest.mark.parametrize("slots_axis", [None, 0])
def test_mapped_pools_are_written_in_place(layout, slots_axis):
    mapped = jax.vmap(lambda *xs: write(*xs, layout=layout), (0, 0, 0, slots_axis))
    pools, tokens = normal((2, 3, 2, 2, 2, 512)), normal((3, 2, 2, 512), seed=1)
    slots = ints(3, -1) if slots_axis is None else ints([3, -1], [0, 9], [1, 2])
    looped = in_turn(jax.jit(lambda *xs: write(*xs, layout=layout)), [1, 1, 1, slots_axis == 0])
    assert_matches(
        mapped(*pools, tokens, jnp.asarray(slots)), looped(*pools, tokens, jnp.asarray(slots))
    )
    assert temporaries(mapped, *pools, tokens, slots, donate_argnums=(0, 1)) <= tokens.nbytes + 512


def test_a_batched_matrix_shares_its_indices():
    def product(data, places, v):
        return kl.sparse.matvec(BCOO((data, places), shape=(BATCH, 8, 8)), v)

    assert temporaries(product, floats(BATCH, 2**16), indices(1, 2**16, 2), floats(8)) < 2**20


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("weights_axis", [0, 1, 2])
@pytest.mark.parametrize("transpose_rhs", [False, True])
def test_tokens_move_and_weights_do_not(axis_type, weights_axis, transpose_rhs):
    def everything(lhs, rhs, sizes):
        out, pull_back = jax.vjp(
            lambda *xs: kl.grouped_matmul(*xs, sizes, transpose_rhs=transpose_rhs), lhs, rhs
        )
        return out, *pull_back(jnp.sin(out))

    host = normal((16, 12)), normal((16, 12, 12), seed=1), ints(*[3, 0, 0, 1] * 3, 0, 2, 0, 1)
    mesh, expected = make_mesh(axis_type), everything(*host)
    with jax.set_mesh(mesh):
        args = shard(mesh, host, (0, weights_axis, None))
        compiled = jax.jit(everything).lower(*args).compile()
        out, _, gradient_ = actual = compiled(*args)
    assert_matches(actual, expected)
    assert (
        max(map(np.prod, moved_shapes(compiled.as_text()))) <= 2 * host[0].size < host[1].size / 4
    )
    assert gradient_.sharding.is_equivalent_to(args[1].sharding, 3)
    assert axis_type == AxisType.Auto or out.sharding.is_equivalent_to(args[0].sharding, 2)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_the_gradient_of_shared_weights_over_a_sharded_batch_is_one_sum(axis_type):
    case, mesh = CASES["grouped_matmul"], make_mesh(axis_type)
    host = normal((8, 16, 4)), *case.args[1:]

    def pulled_back(*args):
        return gradient(as_case(jax.vmap(kl.grouped_matmul, (0, None, None))), None, args)

    expected = pulled_back(*host)
    with jax.set_mesh(mesh):
        actual, collectives = run_compiled(pulled_back, shard(mesh, host, (0, None, None)))
    assert_matches(actual, expected)
    assert collectives == {"all-reduce"}
