"""One small call of each op, for the tests that treat all ops alike."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental.sparse import BCOO, BCSR

import kernellib as kl
from tests.kernellib import reference
from tests.kernellib.reference import normal, wide


@dataclasses.dataclass(frozen=True)
class Case:
    call: Callable  # (*args, implementation=)
    expected: Callable  # (*args), in NumPy
    args: tuple
    # For each way to shard the call, the axis of each argument that is cut, or None.
    shardings: dict
    has_mosaic: bool = True

    def function(self, implementation):
        return lambda *args: self.call(*args, implementation=implementation)

    def cast(self, dtype):
        return tuple(x.astype(dtype) if x.dtype.kind == "f" else x for x in self.args)


def assert_matches(actual, expected, tolerance=1e-4):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(wide(ours), wide(theirs), tolerance, tolerance, strict=True)


def ints(*values):
    return np.array(values, np.int32)


RNG = np.random.default_rng(0)
INDICES = np.stack(np.divmod(np.sort(RNG.permutation(64)[:16]), 8), axis=1).astype(np.int32)
INDPTR = np.searchsorted(INDICES[:, 0], np.arange(9)).astype(np.int32)


def dense(data, indices):
    out = np.zeros((8, 8))
    np.add.at(out, tuple(indices.T), wide(data))
    return out


def dense_of_csr(data, columns, indptr):
    return dense(data, np.stack([np.repeat(np.arange(8), np.diff(indptr)), columns], axis=1))


def masked_fromdense(x, mask, **options):
    m = kl.sparse.fromdense(x * mask.astype(x.dtype), 18, **options)
    return m.data, m.indices


def expected_fromdense(x, mask):
    indices = np.vstack([np.argwhere(mask), [[8, 8]] * 2])
    return np.append(wide(x)[mask != 0], [0, 0]), indices


def write_copies(key_pages, value_pages, *rest, **options):
    return kl.paged_write(key_pages * 1, value_pages * 1, *rest, **options)


def expected_write(key_pages, value_pages, keys, values, *rest):
    return reference.paged_write(key_pages, keys, *rest), reference.paged_write(
        value_pages, values, *rest
    )


def held_experts(lhs, rhs, scales, sizes, **options):
    """Integers stand for the weights and their scales, which have no gradient."""
    scaled = {"rhs_scales": scales.astype(np.float32) / 8, "group_offset": 1}
    return kl.grouped_matmul(lhs, rhs.astype(np.int8), sizes, **scaled, **options)


def expected_of_held_experts(lhs, rhs, scales, sizes):
    weights = reference.among_zeros(reference.dequantised(rhs, scales / 8), 1, len(sizes))
    return reference.grouped_matmul(lhs, weights, sizes)


def mrope_in_place(x, positions, **options):
    return kl.rope(x * 1, positions, scaling={"mrope_section": [1, 1, 1]}, in_place=True, **options)


def scaled_write(*args, **options):
    *rest, root, offsets = args
    return write_copies(*rest, offsets, key_scale=1 + root * root, value_scale=4, **options)


def expected_scaled_write(key_pages, value_pages, keys, values, table, root, offsets):
    stored = keys / (1 + root * root)[:, None, None], values / 4
    return expected_write(key_pages, value_pages, *stored, table, offsets)


SIZES = ints(3, 0, 7, 4)
CASES = {
    "rope": Case(
        kl.rope,
        reference.rope,
        (normal((4, 4, 4, 6)), RNG.integers(0, 99, (4, 4), np.int32)),
        {"batch": (0, 0), "heads": (1, None), "seq": (2, 1)},
    ),
    "argmax": Case(
        lambda x, **options: (kl.argmax(x, 1, **options), kl.argmin(x, **options)),
        lambda x: (wide(x).argmax(1), wide(x).argmin()),
        (normal((8, 12)).round(),),
        {"rows": (0,)},
    ),
    "segmented_matmul": Case(
        kl.segmented_matmul,
        reference.segmented_matmul,
        (normal((4, 16)), normal((16, 8), seed=1), SIZES),
        {"rows": (0, None, None), "columns": (None, 1, None), "contracted": (1, 0, None)},
    ),
    "grouped_matmul": Case(
        kl.grouped_matmul,
        reference.grouped_matmul,
        (normal((16, 4)), normal((4, 4, 8), seed=1), SIZES),
        {
            "rows": (0, None, None),
            "columns": (None, 2, None),
            "contracted": (1, 1, None),
            "groups": (None, 0, None),
        },
    ),
    "paged_write": Case(
        write_copies,
        expected_write,
        (
            *(normal((4, 4, 2, 3), seed=seed) for seed in (0, 1)),
            *(normal((2, 4, 3, 3), seed=seed) for seed in (2, 3)),
            ints([2, 0], [-1, 3]),
            ints(1, 0),
        ),
        {"heads": (0, 0, 1, 1, None, None), "pages": (1, 1, None, None, None, None)},
    ),
    "fromdense": Case(
        masked_fromdense,
        expected_fromdense,
        (normal((8, 8)), dense(np.ones(16), INDICES).astype(np.int32)),
        {"rows": (0, 0)},
        has_mosaic=False,
    ),
    "todense": Case(
        lambda *buffers, **options: kl.sparse.todense(BCOO(buffers, shape=(8, 8)), **options),
        dense,
        (normal(16), INDICES),
        {"entries": (0, 0)},
        has_mosaic=False,
    ),
    "bcoo_matmul": Case(
        lambda x, *buffers, **options: kl.sparse.matmul(BCOO(buffers, shape=(8, 8)), x, **options),
        lambda x, *buffers: dense(*buffers) @ wide(x),
        (normal((8, 4)), normal(16, seed=1), INDICES),
        {"entries": (None, 0, 0), "columns": (1, None, None), "contracted": (0, None, None)},
        has_mosaic=False,
    ),
    "bcsr_matvec": Case(
        lambda v, *buffers, **options: kl.sparse.matvec(BCSR(buffers, shape=(8, 8)), v, **options),
        lambda v, *buffers: dense_of_csr(*buffers) @ wide(v),
        (normal(8), normal(16, seed=1), INDICES[:, 1].copy(), INDPTR),
        {"entries": (None, 0, 0, None), "contracted": (0, None, None, None)},
        has_mosaic=False,
    ),
    "bcsr_todense": Case(
        lambda *buffers, **options: kl.sparse.todense(BCSR(buffers, shape=(8, 8)), **options),
        dense_of_csr,
        (normal(16), INDICES[:, 1].copy(), INDPTR),
        {"entries": (0, 0, None)},
        has_mosaic=False,
    ),
    "held_experts": Case(
        held_experts,
        expected_of_held_experts,
        (
            normal((16, 12)),
            RNG.integers(-3, 4, (4, 12, 8), np.int32),
            RNG.integers(1, 4, (4, 3, 8), np.int32),
            ints(2, 3, 0, 5, 3, 2),
        ),
        {
            "contracted": (1, 1, None, None),
            "rows": (0, None, None, None),
            "columns": (None, 2, 2, None),
            "groups": (None, 0, 0, None),
        },
        has_mosaic=False,
    ),
    "mrope": Case(
        mrope_in_place,
        lambda x, positions: reference.mrope(x, positions, [0, 1, 2]),
        (normal((4, 2, 4, 6)), RNG.integers(0, 99, (3, 4, 4), np.int32)),
        {"batch": (0, 1), "seq": (2, 2)},
    ),
    "scaled_write": Case(
        scaled_write,
        expected_scaled_write,
        (
            *(normal((4, 4, 2, width), seed=width) for width in (3, 2)),
            *(normal((2, 4, 3, width), seed=width + 2) for width in (3, 2)),
            ints([2, 0], [-1, 3]),
            normal(4),
            ints(1, 0),
        ),
        {"heads": (0, 0, 1, 1, None, 0, None), "pages": (1, 1, *[None] * 5)},
    ),
}
