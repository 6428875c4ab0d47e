"""Each op in NumPy and SciPy, as their experts would write it.

Whatever does not depend on the call's data, such as a table of angles, is made beforehand.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from scipy.linalg import blas

from benchmarks.kernels.paged_kv import MOVING_OFFSETS

Peers: TypeAlias = Iterator[tuple[str, Callable[[], Any]]]


def turns(workload: Any, positions: np.ndarray | None = None) -> np.ndarray:
    """complex64 rotations that broadcast against the first members of the workload's pairs."""
    rank = len(workload.shape)
    seq_axis, axis = workload.seq_axis % rank, workload.feature_axis % rank
    if positions is None:
        positions = np.arange(workload.shape[seq_axis])[None]
    spread, half = [1] * rank, workload.shape[axis] // 2
    spread[0], spread[seq_axis] = positions.shape
    frequencies = np.expand_dims(
        workload.theta ** -(np.arange(half) / half), [*{*range(rank)} - {axis}]
    )
    return np.exp(1j * positions.reshape(spread) * frequencies).astype(np.complex64)


def pair_members(workload: Any) -> tuple[tuple[slice, ...], ...]:
    axis = workload.feature_axis % len(workload.shape)
    half = workload.shape[axis] // 2
    cuts = (np.s_[0::2], np.s_[1::2]) if workload.interleaved else (np.s_[:half], np.s_[half:])
    return tuple((np.s_[:],) * axis + (cut,) for cut in cuts)


def pairs_are_complex_numbers(workload: Any) -> bool:
    return workload.interleaved and (workload.feature_axis + 1) % len(workload.shape) == 0


def _wide(x: np.ndarray) -> np.ndarray:
    """NumPy has fast arithmetic for nothing narrower."""
    return x.astype(np.float32, copy=False)


def rope(workload: Any, x: np.ndarray, *positions: np.ndarray) -> Peers:
    turn = turns(workload, *positions)
    cos, sin, (first, second) = turn.real.copy(), turn.imag.copy(), pair_members(workload)

    def as_complex() -> np.ndarray:
        return (_wide(x).view(np.complex64) * turn).view(np.float32).astype(x.dtype, copy=False)

    def by_members() -> np.ndarray:
        wide, out = _wide(x), np.empty(x.shape, np.float32)
        scratch = wide[second] * sin
        np.subtract(np.multiply(wide[first], cos, out=out[first]), scratch, out=out[first])
        np.multiply(wide[first], sin, out=scratch)
        np.add(np.multiply(wide[second], cos, out=out[second]), scratch, out=out[second])
        return out.astype(x.dtype, copy=False)

    yield "NumPy", as_complex if pairs_are_complex_numbers(workload) else by_members


def segmented_matmul(workload: Any, lhs: np.ndarray, rhs: np.ndarray, sizes: np.ndarray) -> Peers:
    spans = workload.spans

    def loop(multiply: Callable[..., Any]) -> np.ndarray:
        left, right = _wide(lhs), _wide(rhs)
        out = np.empty((len(spans), len(lhs), rhs.shape[1]), np.float32)
        for span, product in zip(spans, out, strict=True):
            multiply(left[:, span], right[span], product)
        return out.astype(lhs.dtype, copy=False)

    yield "NumPy", lambda: loop(np.matmul)
    yield "SciPy", lambda: loop(_sgemm)


def grouped_matmul(workload: Any, lhs: np.ndarray, rhs: np.ndarray, sizes: np.ndarray) -> Peers:
    groups = [(g, span) for g, span in enumerate(workload.spans) if span.stop > span.start]

    def loop(multiply: Callable[..., Any]) -> np.ndarray:
        left, out = _wide(lhs), np.empty((len(lhs), rhs.shape[2]), np.float32)
        for group, span in groups:
            multiply(left[span], _wide(rhs[group]), out[span])
        return out.astype(lhs.dtype, copy=False)

    yield "NumPy", lambda: loop(np.matmul)
    yield "SciPy", lambda: loop(_sgemm)


def _sgemm(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    if not len(right):
        out.fill(0)
    else:  # Row-major arrays are their own transposes to Fortran.
        blas.sgemm(1.0, right.T, left.T, c=out.T, overwrite_c=True)


def argmax(workload: Any, x: np.ndarray) -> Peers:
    method = getattr(np.ndarray, workload.op)
    yield "NumPy", lambda: method(x, workload.axis)
    if x.dtype.itemsize < 4 and x.dtype.kind not in "iu":  # Only wider floats are vectorised.
        yield "NumPy, widened", lambda: method(_wide(x), workload.axis)


argmin = argmax


def moving_offsets(workload: Any, first: np.ndarray) -> list[np.ndarray]:
    """The offsets that kernellib's calls step through, so that a peer meets the same cold rows."""
    return [(first + step) % workload.offsets_that_fit for step in range(MOVING_OFFSETS)]


def paged_write(workload: Any, *inputs: np.ndarray) -> Peers:
    *arrays, table, offsets = inputs
    # ml_dtypes' types are copied one element at a time, and their bits are not.
    bits = [x.view(f"u{x.itemsize}") for x in arrays]
    pools = [pool.copy() for pool in bits[:2]]
    results = [pool.view(arrays[0].dtype) for pool in pools]
    by_page = [np.moveaxis(x, 0, 2) if workload.layout == "heads_first" else x for x in pools]
    keys, values = (x.swapaxes(1, 2) for x in bits[2:])
    sequences, tokens = np.arange(workload.batch)[:, None], np.arange(workload.tokens)

    steps = itertools.cycle(moving_offsets(workload, offsets))

    def one_token() -> Any:
        column, row = divmod(next(steps).item(), workload.page_size)
        page = table[0, column]
        by_page[0][page, row], by_page[1][page, row] = keys[0, 0], values[0, 0]
        return results

    def many_tokens() -> Any:
        columns, rows = np.divmod(next(steps)[:, None] + tokens, workload.page_size)
        pages = table[sequences, columns]
        by_page[0][pages, rows], by_page[1][pages, rows] = keys, values
        return results

    yield "NumPy", one_token if workload.batch == workload.tokens == 1 else many_tokens


def fromdense(workload: Any, dense: np.ndarray) -> Peers:
    def by_mask() -> Any:
        places = np.flatnonzero(dense != 0)
        return dense.ravel()[places], np.stack(np.divmod(places, dense.shape[1]), axis=1)

    def by_scipy() -> Any:
        matrix = sparse.coo_array(dense)
        return matrix.data, np.stack(matrix.coords, axis=1)

    yield "NumPy", by_mask
    if dense.dtype == np.float32:
        yield "SciPy", by_scipy


def todense(workload: Any, *buffers: np.ndarray) -> Peers:
    if buffers[0].dtype == np.float32:
        yield "SciPy", workload.scipy_matrix(*buffers).astype(np.float32).toarray


def matvec(workload: Any, *inputs: np.ndarray) -> Peers:
    *buffers, vector = inputs
    if vector.dtype == np.float32:
        matrix = workload.scipy_matrix(*buffers).astype(np.float32)
        yield "SciPy", lambda: matrix @ vector
