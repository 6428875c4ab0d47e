"""Arguments without values, for the tests that ask the compiler how much memory a call needs."""

import jax
import numpy as np
from jax.experimental.sparse import BCOO

import kernellib as kl


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


def sparse_product(data, indices, v, **options):
    return kl.sparse.matvec(BCOO((data, indices), shape=(len(v), len(v))), v, **options)
