"""Random pools, and checks of a write to them against NumPy's."""

import jax.numpy as jnp
import numpy as np

import kernellib as kl
from tests.kernellib import reference
from tests.kernellib.reference import normal

LAYOUTS = ["heads_first", "pages_first"]


def random_pair(shape, dtype=np.float32, seed=0):
    return [(normal(shape, seed=seed + i) * 20).astype(dtype) for i in range(2)]


def random_pools(heads, pages, page_size, head_dim, dtype=np.float32, layout="heads_first"):
    shape = (heads, pages, page_size) if layout == "heads_first" else (pages, page_size, heads)
    return random_pair((*shape, head_dim), dtype, seed=5)


def assert_same_bits(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_array_equal(np.asarray(ours).view("u1"), np.asarray(theirs).view("u1"))


def check_table(implementation, pools, tokens, table, offsets, **options):
    expected = [
        reference.paged_write(pool, new, table, offsets, **options)
        for pool, new in zip(pools, tokens, strict=True)
    ]
    arrays = *map(jnp.array, pools), *tokens, table, offsets
    assert_same_bits(kl.paged_write(*arrays, implementation=implementation, **options), expected)


def expected_write(key_pages, value_pages, keys, values, *rest):
    return reference.paged_write(key_pages, keys, *rest), reference.paged_write(
        value_pages, values, *rest
    )


def write_copies(key_pages, value_pages, *rest, **options):
    return kl.paged_write(key_pages * 1, value_pages * 1, *rest, **options)
