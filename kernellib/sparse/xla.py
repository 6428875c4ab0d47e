"""The sparse ops in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from kernellib.backends import checks
from kernellib.backends.errors import UnsupportedError
from kernellib.sparse import formats


def fromdense(x: jax.Array, *, nse: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    if x.size > checks.INT32_MAX:
        raise UnsupportedError(f"it counts in int32, and x has {x.size} elements")
    flat = x.ravel()
    counts = jnp.cumsum(flat != jnp.zeros((), x.dtype), dtype=np.int32)
    # Searching for each entry costs nse * log(size); scattering every element costs far more.
    places = jnp.searchsorted(counts, jnp.arange(1, nse + 1, dtype=np.int32)).astype(np.int32)
    indices = jnp.stack(jnp.unravel_index(places, x.shape), axis=1).astype(np.int32)
    indices = jnp.where((places < x.size)[:, None], indices, np.array([x.shape], np.int32))
    return formats.take(flat, places[:, None]), indices, counts[-1]


def _sum_into(shape: tuple[int, ...], terms: jax.Array, indices: jax.Array) -> jax.Array:
    at = jnp.zeros(shape, terms.dtype).at[jnp.unstack(indices, axis=1)]
    return at.add(terms, mode="drop", wrap_negative_indices=False)


def todense(data: jax.Array, indices: jax.Array, *, shape: tuple[int, ...]) -> jax.Array:
    return _sum_into(shape, data, indices)


def coo_matmul(data: jax.Array, dense: jax.Array, indices: jax.Array, *, rows: int) -> jax.Array:
    columns = indices[:, 1:]
    # An entry whose column is padding is dropped, since zero times its value may be NaN.
    targets = jnp.where((columns >= 0) & (columns < len(dense)), indices[:, :1], -1)
    return _sum_into((rows, dense.shape[1]), data[:, None] * formats.take(dense, columns), targets)


def csr_matmul(
    data: jax.Array, dense: jax.Array, columns: jax.Array, indptr: jax.Array, *, rows: int
) -> jax.Array:
    return coo_matmul(data, dense, formats.coordinates(columns, indptr), rows=rows)
