"""What `quantize_lhs` does to rows, in float64."""

import numpy as np

from tests.kernellib.reference import wide


def with_exact_steps(rng, rows, k, dtype=np.float32):
    """Each block's step is a power of two, so float32 and float64 round it alike, ties included."""
    blocks = rng.integers(-508, 509, (rows, -(-k // 32), 32)) / 4
    blocks[..., 0] = rng.choice([-127, 127], blocks.shape[:2])
    steps = 2.0 ** rng.integers(-9, -4, (*blocks.shape[:2], 1))
    return (blocks * steps).reshape(rows, -1)[:, :k].astype(dtype)


def steps_of(lhs):
    blocks = np.split(np.abs(wide(lhs)), range(32, lhs.shape[1], 32), axis=1)
    return np.hstack([x.max(1, keepdims=True) / 127 + 0 * x for x in blocks])


def rounded(lhs):
    return np.rint(wide(lhs) / steps_of(lhs)) * steps_of(lhs)
