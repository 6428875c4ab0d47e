"""Conversions and products for the matrices of `jax.experimental.sparse`."""

from kernellib.sparse.api import fromdense, matmul, matvec, todense
from kernellib.sparse.sampling import random

__all__ = ["fromdense", "matmul", "matvec", "random", "todense"]
