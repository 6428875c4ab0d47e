"""Each op in PyTorch, as its experts would write it. Imported only where PyTorch is installed."""

import itertools
import warnings
from typing import Any

import jax
import numpy as np
import torch

from .numpy_peers import Peers, moving_offsets, pair_members, pairs_are_complex_numbers, turns

DEVICE = "cuda" if jax.default_backend() == "gpu" else jax.default_backend()

warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")


def is_usable() -> bool:
    """Whether PyTorch can run on the device that JAX is measured on."""
    return DEVICE == "cpu" or (DEVICE == "cuda" and torch.cuda.is_available())


def to_tensor(x: np.ndarray) -> Any:
    bits = torch.from_numpy(np.ascontiguousarray(x).view(np.uint8))
    return bits.view(getattr(torch, x.dtype.name)).to(DEVICE, copy=True)


def to_numpy(tensor: Any) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()


def wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def rope(workload: Any, x: Any, *positions: Any) -> Peers:
    turn = to_tensor(turns(workload, *map(to_numpy, positions)))
    cos, sin = turn.real.contiguous(), turn.imag.contiguous()
    first, second = pair_members(workload)

    def as_complex() -> Any:
        return (x.float().view(torch.complex64) * turn).view(torch.float32).to(x.dtype)

    def by_members() -> Any:
        wide = x.float()
        out = torch.empty_like(wide)
        torch.mul(wide[first], cos, out=out[first]).addcmul_(wide[second], sin, value=-1)
        torch.mul(wide[second], cos, out=out[second]).addcmul_(wide[first], sin)
        return out.to(x.dtype)

    yield "PyTorch", as_complex if pairs_are_complex_numbers(workload) else by_members


def _with_widened(product: Any, lhs: Any, rhs: Any) -> Peers:
    """A CPU without 16-bit matrix instructions is faster in float32."""
    yield "PyTorch", lambda: product(lhs, rhs)
    if lhs.dtype != torch.float32 and DEVICE == "cpu":
        yield "PyTorch, widened", lambda: product(lhs.float(), rhs.float()).to(lhs.dtype)


def segmented_matmul(workload: Any, lhs: Any, rhs: Any, sizes: Any) -> Peers:
    lengths = workload.lengths

    def product(lhs: Any, rhs: Any) -> Any:
        out = lhs.new_empty(len(lengths), len(lhs), rhs.shape[1])
        for left, right, to in zip(lhs.split(lengths, 1), rhs.split(lengths), out, strict=True):
            torch.mm(left, right, out=to)
        return out

    return _with_widened(product, lhs, rhs)


def grouped_matmul(workload: Any, lhs: Any, rhs: Any, sizes: Any) -> Peers:
    lengths, ends = workload.lengths, sizes.cumsum(0, dtype=torch.int32)

    def product(lhs: Any, rhs: Any) -> Any:
        out = lhs.new_empty(len(lhs), rhs.shape[2])
        for left, right, to in zip(lhs.split(lengths), rhs, out.split(lengths), strict=True):
            torch.mm(left, right, out=to)
        return out

    yield from _with_widened(product, lhs, rhs)
    fused = getattr(torch.nn.functional, "grouped_mm", None)
    if fused and DEVICE == "cuda" and lhs.dtype == torch.bfloat16:
        yield "PyTorch, grouped_mm", lambda: fused(lhs, rhs, offs=ends)


def argmax(workload: Any, x: Any) -> Peers:
    direct, with_values = getattr(x, workload.op), getattr(x, workload.op.removeprefix("arg"))
    yield "PyTorch", lambda: direct(workload.axis)
    yield "PyTorch, with values", lambda: with_values(workload.axis).indices


argmin = argmax


def paged_write(workload: Any, *inputs: Any) -> Peers:
    *pools, keys, values, table, offsets = inputs
    by_page = [x.movedim(0, 2) if workload.layout == "heads_first" else x for x in pools]
    keys, values, table = keys.transpose(1, 2), values.transpose(1, 2), table.long()
    tokens = torch.arange(workload.tokens, device=DEVICE)

    steps = itertools.cycle(map(to_tensor, moving_offsets(workload, to_numpy(offsets))))

    def write() -> Any:
        positions = next(steps)[:, None] + tokens
        index = table.gather(1, positions // workload.page_size), positions % workload.page_size
        by_page[0].index_put_(index, keys)
        by_page[1].index_put_(index, values)
        return pools

    yield "PyTorch", write


def fromdense(workload: Any, dense: Any) -> Peers:
    def convert() -> Any:
        matrix = dense.to_sparse()
        return matrix.values(), matrix.indices().T

    yield "PyTorch", convert


def _matrix(workload: Any, data: Any, *indices: Any) -> Any:
    shape = workload.rows, workload.columns
    if workload.format == "bcoo":
        return torch.sparse_coo_tensor(indices[0].T.long(), data, shape).coalesce()
    return torch.sparse_csr_tensor(indices[1], indices[0], data, shape)


def todense(workload: Any, *buffers: Any) -> Peers:
    yield "PyTorch", _matrix(workload, *buffers).to_dense


def matvec(workload: Any, *inputs: Any) -> Peers:
    *buffers, vector = inputs
    if vector.dtype == torch.float32:
        matrix = _matrix(workload, *buffers)
        yield "PyTorch", lambda: matrix.mv(vector)
