"""llama.cpp's product of experts, called in the ggml libraries of llama-cpp-python."""

import ctypes
import functools
import importlib.util
import itertools
import os
import weakref
from collections.abc import Sequence
from ctypes import c_bool, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

BLOCK = 32
TYPES = {"float32": 0, "float16": 1, "int32": 26, "bfloat16": 30}
TYPES |= {"int4": 2, "uint4": 3, "int8": 8, "float4_e2m1fn": 39}
# Q8_0, Q4_0, Q4_1 and MXFP4: the dtypes of the weights and the scales, and whether it has offsets.
FORMATS = {
    ("int8", "float16", False),
    ("int4", "float16", False),
    ("uint4", "float16", True),
    ("float4_e2m1fn", "float8_e8m0fnu", False),
}
_CONTEXT_BYTES = 1 << 20


class _Settings(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def is_installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


@functools.cache
def _library() -> ctypes.CDLL:
    package: Any = importlib.util.find_spec("llama_cpp")
    return ctypes.CDLL(str(min(Path(package.origin).parent.glob("lib/libggml-cpu.*"))))


def _call(name: str, *args: Any, returns: Any = c_void_p) -> Any:
    function = _library()[f"ggml_{name}"]
    function.restype = returns
    result = function(*args)
    return c_void_p(result) if returns is c_void_p else result


def blocks(weights: np.ndarray, *factors: np.ndarray) -> np.ndarray:
    """The bytes of one of FORMATS, from weights `[..., n, k]` and factors `[..., k / 32, n]`."""
    values: Any = np.ascontiguousarray(weights).view(np.uint8).reshape(-1, BLOCK)
    if weights.dtype != np.int8:
        nibbles = values & 15 ^ (8 if weights.dtype.name == "int4" else 0)
        values = nibbles[:, :16] | nibbles[:, 16:] << 4
    leading = (x.swapaxes(-1, -2).reshape(-1, 1).view(np.uint8) for x in factors)
    return np.hstack([*leading, values])


class Experts:
    """Calling it takes the next routing. NumPy reads it as the last result, with rows by group."""

    def __init__(
        self, lhs: np.ndarray, weights: np.ndarray, routings: Sequence[Sequence[int]], *scales: Any
    ) -> None:
        """`weights` is `[experts, n, k]`, and a routing has each expert's number of rows."""
        self._backend = self._owned("backend_free", _call("backend_cpu_init"))
        _call("backend_cpu_set_n_threads", self._backend, len(os.sched_getaffinity(0)))
        # Dealt out in turn, an expert's rows go to distinct tokens, as the op requires.
        tokens = next(x for x in itertools.count(np.max(routings)) if len(lhs) % x == 0)

        def by_token(rows: np.ndarray) -> np.ndarray:
            return rows.reshape(-1, tokens, *rows.shape[1:]).swapaxes(0, 1)

        experts = np.arange(len(weights), dtype=np.int32)
        arrays = [
            by_token(lhs.astype(np.float32)),
            *(by_token(experts.repeat(x)) for x in routings),
        ]
        context, of_weights = self._context(), self._context()
        rows, *choices = inputs = [self._tensor(context, x) for x in arrays]
        matrices = self._tensor(of_weights, weights)
        products = [_call("mul_mat_id", context, matrices, rows, x) for x in choices]
        self._owned(
            "backend_buffer_free", _call("backend_alloc_ctx_tensors", context, self._backend)
        )
        self._place(of_weights, matrices, products[0])
        stored = blocks(weights, *scales) if scales else weights
        for tensor, array in zip([matrices, *inputs], [stored, *arrays], strict=True):
            self._copy("set", tensor, np.ascontiguousarray(array))
        graphs = [_call("new_graph_custom", context, c_size_t(8), False) for _ in products]
        for graph, product in zip(graphs, products, strict=True):
            _call("build_forward_expand", graph, product)
        self._steps = itertools.cycle(zip(graphs, products, strict=True))
        self._shape = *arrays[0].shape[:2], weights.shape[1]
        self._compute = _library().ggml_backend_graph_compute

    def __call__(self) -> "Experts":
        graph, self._product = next(self._steps)
        if self._compute(self._backend, graph):
            raise RuntimeError("llama.cpp could not compute the product")
        return self

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        self._copy("get", self._product, result := np.empty(self._shape, np.float32))
        return result.swapaxes(0, 1).reshape(-1, self._shape[2])

    def _owned(self, free: str, pointer: c_void_p) -> c_void_p:
        weakref.finalize(self, _call, free, pointer)
        return pointer

    def _context(self) -> c_void_p:
        return self._owned("free", _call("init", _Settings(_CONTEXT_BYTES, None, True)))

    def _tensor(self, context: c_void_p, like: np.ndarray) -> c_void_p:
        shape = (c_int64 * like.ndim)(*like.shape[::-1])
        return _call("new_tensor", context, TYPES[like.dtype.name], like.ndim, shape)

    def _copy(self, way: str, tensor: c_void_p, array: np.ndarray) -> None:
        place = c_void_p(array.ctypes.data), c_size_t(0), c_size_t(array.nbytes)
        _call(f"backend_tensor_{way}", tensor, *place)

    def _place(self, context: c_void_p, matrices: c_void_p, product: c_void_p) -> None:
        """As llama.cpp does, it prefers a buffer that repacks the weights for this CPU."""
        device = _call("backend_get_device", self._backend)
        name = b"ggml_backend_dev_get_extra_bufts"
        address = _call("backend_reg_get_proc_address", _call("backend_cpu_reg"), name).value
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(device)
        # A tensor starts with its type and then its buffer, which is what `supports_op` looks at.
        buffer = c_void_p.from_address((matrices.value or 0) + ctypes.sizeof(c_void_p))
        kind = _call("backend_cpu_buffer_type")
        for extra in map(c_void_p, itertools.takewhile(bool, extras)):
            empty = _call("backend_buft_alloc_buffer", extra, c_size_t(0))
            buffer.value = self._owned("backend_buffer_free", empty).value
            is_supported = _call("backend_dev_supports_op", device, product, returns=c_bool)
            buffer.value = None
            if is_supported:
                kind = extra
                break
        self._owned(
            "backend_buffer_free", _call("backend_alloc_ctx_tensors_from_buft", context, kind)
        )
