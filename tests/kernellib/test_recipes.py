"""Runs the code of docs/recipes.md, and the recipe of docs/library.md."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernellib import reference
from tests.kernellib.case import assert_matches, ints
from tests.kernellib.meshes import moved_shapes
from tests.kernellib.reference import normal


def code_blocks(name):
    page = (Path(__file__).parents[2] / "docs" / name).read_text()
    return re.findall(r"```python\n(.*?)```", page, re.DOTALL)


@pytest.fixture(scope="module")
def recipes():
    (step,) = (block for block in code_blocks("library.md") if "def write_and_attend" in block)
    names = {}
    exec("\n".join([*code_blocks("recipes.md"), step]), names)
    return names


def test_expert_parallelism_moves_no_weights(recipes):
    mesh = jax.make_mesh(
        (4,), ("experts",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:4]
    )
    rows, weights, sizes = normal((16, 24)), normal((8, 24, 24)), ints(3, 0, 0, 0, 6, 1, 2, 2)

    def everything(rows, weights):
        out, pull_back = jax.vjp(lambda *xs: recipes["experts"](mesh, *xs, sizes), rows, weights)
        return out, *pull_back(rows)

    placed = jax.device_put(weights, jax.NamedSharding(mesh, jax.P("experts")))
    compiled = jax.jit(everything).lower(rows, placed).compile()
    expected = (
        reference.grouped_matmul(rows, weights, sizes),
        reference.grouped_matmul(rows, weights.swapaxes(1, 2), sizes),
        reference.segmented_matmul(rows.T, rows, sizes),
    )
    assert_matches(compiled(rows, placed), expected)
    assert set(moved_shapes(compiled.as_text())) == {rows.shape}


def test_layers_are_written_inside_scan_with_no_copy(recipes):
    pools = normal((2, 2, 3 * 400, 4, 64), jnp.bfloat16)
    tokens, table, offsets = normal((2, 3, 2, 2, 3, 64), jnp.bfloat16, 1), ints([7, 0], [-1, 39]), 2
    write = functools.partial(recipes["write_layers"], page_table=table, offsets=offsets)
    args = [*map(jnp.array, pools)], *tokens
    compiled = jax.jit(write, donate_argnums=0).lower(*args).compile()
    for actual, pool, new in zip(compiled(*args), pools, tokens, strict=True):
        layers = zip(np.split(pool, 3, axis=1), new, strict=True)
        written = [reference.paged_write(*own, table, offsets) for own in layers]
        assert_matches(actual, np.concatenate(written, axis=1), 0)
    assert compiled.memory_analysis().temp_size_in_bytes < pools[0].nbytes / 3 / 10


def test_sequences_with_different_numbers_of_new_tokens(recipes):
    """Each step is checked against plain attention over all of a sequence's tokens so far."""
    queries = normal((2, 9, 4, 8))  # [sequence, position, heads, head_dim]
    keys, values = normal((2, 2, 9, 2, 8), seed=1)
    expected = np.asarray(jax.nn.dot_product_attention(queries, keys, values, is_causal=True))
    pools, table = [jnp.full((2, 5, 4, 8), np.nan, np.float32) for _ in "kv"], ints([3, 0], [1, 4])

    def new_rows(tokens, offsets, counts, spare):
        rows = [own[start:][:n] for own, start, n in zip(tokens, offsets, counts, strict=True)]
        return np.concatenate([*rows, np.full_like(tokens[0, : 7 - sum(counts)], spare)])

    offsets = ints(0, 0)
    # In the last step, the first sequence outgrows its table.
    for counts in (ints(4, 2), ints(1, 5), ints(3, 0), ints(1, 1)):
        new = (new_rows(x, offsets, counts, np.nan) for x in (queries, keys, values))
        pools, actual = recipes["write_and_attend"](pools, *new, table, offsets, counts)
        wanted = new_rows(expected, offsets, counts, 0)
        offsets = offsets + counts
        if offsets[0] > 8:
            wanted[: counts[0]] = np.nan
        assert_matches(actual, wanted, 1e-5)
    assert np.isnan(pools[0][:, 2]).all()
