"""Runs the code of docs/recipes.md."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernellib import reference
from tests.kernellib.backends.test_unmapped import moved_shapes
from tests.kernellib.case import assert_matches, ints
from tests.kernellib.reference import normal


@pytest.fixture(scope="module")
def recipes():
    page, names = (Path(__file__).parents[2] / "docs/recipes.md").read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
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
