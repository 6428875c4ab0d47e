"""kernellib.sparse, against jax.experimental.sparse."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import scipy.sparse
from jax.experimental import sparse

from kbench.harness import (
    Benchmark,
    FloatDType,
    KernelBenchmark,
    Sampler,
    Size,
    Spec,
    manifest,
    require_large,
    to_completion,
)
from kbench.harness.data import expected, inputs, on_device
from kbench.harness.peers import JAX, Peers, Target
from kbench.harness.workload import BASELINE, nbytes, normal, require_within_limits, rounding

from .harness import Workload, kl

# With more entries the kernel dominates an eager call, and other series already time the kernel.
MOST_EAGER_ENTRIES = 100_000


class SparseWorkload(Workload):
    """A sparse matrix is passed as its buffers: data and indices, and for BCSR also indptr."""

    rows: Size
    columns: Size
    entries: Size
    dtype: FloatDType = "float32"
    format: Literal["bcoo", "bcsr"] = "bcoo"

    @abc.abstractmethod
    def operands(self, *args: Any) -> tuple[Any, ...]:
        """The arguments as the op takes them."""

    @abc.abstractmethod
    def ours(self, *operands: Any, **options: Any) -> Any: ...

    @abc.abstractmethod
    def theirs(self, *operands: Any) -> Any: ...

    def kernel(self, *args: Any, **options: Any) -> Any:
        return self.ours(*self.operands(*args), **options)

    def baseline(self, *args: Any) -> Any:
        return self.theirs(*self.operands(*args))

    def eager_call(self, args: Sequence[Any]) -> Callable[[], Any]:
        return functools.partial(self.ours, *self.operands(*args))

    def validate(self) -> None:
        if self.entries > self.rows * self.columns:
            raise ValueError(f"{self.entries} entries do not fit in {self.rows}x{self.columns}")

    def buffers(self) -> tuple[Spec, ...]:
        data = Spec((self.entries,), self.dtype)
        if self.format == "bcoo":
            return data, Spec((self.entries, 2), "int32")
        return data, Spec((self.entries,), "int32"), Spec((self.rows + 1,), "int32")

    def argument_names(self) -> tuple[str, ...]:
        of_the_matrix = ("indices",) if self.format == "bcoo" else ("indices", "indptr")
        return "data", *of_the_matrix, "vector"

    def draw_buffers(self, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Entries at distinct places, in row-major order, as fromdense leaves them."""
        places = np.sort(rng.choice(self.rows * self.columns, self.entries, replace=False))
        rows, columns = (index.astype(np.int32) for index in np.divmod(places, self.columns))
        data = normal(rng, self.buffers()[0])
        if self.format == "bcoo":
            return data, np.stack([rows, columns], axis=1)
        return data, columns, np.searchsorted(rows, np.arange(self.rows + 1)).astype(np.int32)

    def matrix(self, *buffers: Any) -> Any:
        cls: Any = sparse.BCOO if self.format == "bcoo" else sparse.BCSR
        shape = self.rows, self.columns
        return cls(buffers, shape=shape, indices_sorted=True, unique_indices=True)

    def scipy_matrix(self, data: np.ndarray, *indices: np.ndarray) -> Any:
        """The matrix as a float64 SciPy array."""
        shape, wide = (self.rows, self.columns), data.astype(np.float64)
        if self.format == "bcoo":
            return scipy.sparse.coo_array((wide, tuple(indices[0].T)), shape)
        return scipy.sparse.csr_array((wide, *indices), shape)

    def flops(self) -> int:
        return 0

    def grown(self, factor: int) -> dict[str, Any]:
        return {"rows": factor * self.rows, "entries": factor * self.entries}

    @classmethod
    def swept(cls, size: Callable[[int], int], pick: Callable[..., Any]) -> dict[str, Any]:
        rows, columns = size(10**4), size(10**4)
        keys = {"rows": rows, "columns": columns, "entries": size(min(rows * columns, 10**6))}
        return {**keys, "format": "bcoo" if cls.op == "fromdense" else pick("bcoo", "bcsr")}


def _torch_matrix(workload: SparseWorkload, data: Any, *indices: Any) -> Any:
    import torch

    shape = workload.rows, workload.columns
    if workload.format == "bcoo":
        return torch.sparse_coo_tensor(indices[0].T.long(), data, shape).coalesce()
    return torch.sparse_csr_tensor(indices[1], indices[0], data, shape)


class FromdenseWorkload(SparseWorkload):
    op = "fromdense"
    targets: ClassVar = {"2000_f32": (Target(JAX, 50), Target("PyTorch", 4))}

    format: Literal["bcoo"] = "bcoo"

    def arguments(self) -> tuple[Spec, ...]:
        return (Spec((self.rows, self.columns), self.dtype),)

    def argument_names(self) -> tuple[str, ...]:
        return ("dense",)

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        return (self.scipy_matrix(*self.draw_buffers(rng)).toarray().astype(self.dtype),)

    def operands(self, *args: Any) -> tuple[Any, ...]:
        return args

    def ours(self, dense: Any, **options: Any) -> Any:
        return kl.sparse.fromdense(dense, self.entries, **options)

    def theirs(self, dense: Any) -> Any:
        return sparse.BCOO.fromdense(dense, nse=self.entries)

    def reference(self, dense: np.ndarray) -> Any:
        wide = dense.astype(np.float64)
        return wide[wide != 0], np.argwhere(wide)

    def comparable(self, result: Any) -> list[np.ndarray]:
        """Sorts the entries. The result is a BCOO, or from a peer a list of data and indices."""
        parts = result if isinstance(result, list) else (result.data, result.indices)
        data, indices = map(np.asarray, parts)
        order = np.lexsort(indices.T[::-1])
        return [data[order], indices[order]]

    def numpy_peers(self, dense: np.ndarray) -> Peers:
        def by_mask() -> Any:
            places = np.flatnonzero(dense != 0)
            return dense.ravel()[places], np.stack(np.divmod(places, dense.shape[1]), axis=1)

        def by_scipy() -> Any:
            matrix = scipy.sparse.coo_array(dense)
            return matrix.data, np.stack(matrix.coords, axis=1)

        yield "NumPy", by_mask
        if self.dtype == "float32":
            yield "SciPy", by_scipy

    def torch_peers(self, dense: Any) -> Peers:
        def convert() -> Any:
            matrix = dense.to_sparse()
            return matrix.values(), matrix.indices().T

        yield "PyTorch", convert


class TodenseWorkload(SparseWorkload):
    op = "todense"
    targets: ClassVar = {"2000_f32": (Target("SciPy", 1),)}

    def validate(self) -> None:
        super().validate()
        require_within_limits("the result", (self.rows, self.columns))

    def arguments(self) -> tuple[Spec, ...]:
        return self.buffers()

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        return self.draw_buffers(rng)

    def operands(self, *args: Any) -> tuple[Any, ...]:
        return (self.matrix(*args),)

    def ours(self, matrix: Any, **options: Any) -> Any:
        return kl.sparse.todense(matrix, **options)

    def theirs(self, matrix: Any) -> Any:
        return matrix.todense()

    def reference(self, *args: np.ndarray) -> np.ndarray:
        return self.scipy_matrix(*args).toarray()

    def numpy_peers(self, *buffers: np.ndarray) -> Peers:
        if self.dtype == "float32":
            yield "SciPy", self.scipy_matrix(*buffers).astype(np.float32).toarray

    def torch_peers(self, *buffers: Any) -> Peers:
        yield "PyTorch", _torch_matrix(self, *buffers).to_dense


class MatvecWorkload(SparseWorkload):
    op = "matvec"
    targets: ClassVar = {
        "100000_bcoo_f32": (Target(JAX, 2),),
        "100000_bcsr_f32": (Target("SciPy", 1.2), Target("PyTorch", 1.1)),
    }

    def arguments(self) -> tuple[Spec, ...]:
        return *self.buffers(), Spec((self.columns,), self.dtype)

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        return *self.draw_buffers(rng), normal(rng, self.arguments()[-1])

    def operands(self, *args: Any) -> tuple[Any, ...]:
        return self.matrix(*args[:-1]), args[-1]

    def ours(self, matrix: Any, vector: Any, **options: Any) -> Any:
        return kl.sparse.matvec(matrix, vector, **options)

    def theirs(self, matrix: Any, vector: Any) -> Any:
        return matrix @ vector

    def sharded_axes(self) -> tuple[int | None, ...]:
        return (0, 0, None) if self.format == "bcoo" else (0, 0, None, None)

    def reference(self, *args: np.ndarray) -> np.ndarray:
        # For one row, SciPy's COO gives a scalar.
        return self.scipy_matrix(*args[:-1]).tocsr() @ args[-1].astype(np.float64)

    def tolerance(self, implementation: str | None) -> tuple[float, float]:
        return 8 * (1 + self.entries / self.rows) * rounding(self.dtype), rounding(self.dtype)

    def flops(self) -> int:
        return 2 * self.entries

    def bytes_moved(self) -> int:
        return sum(map(nbytes, [*self.arguments(), Spec((self.rows,), self.dtype)]))

    def numpy_peers(self, *inputs: np.ndarray) -> Peers:
        *buffers, vector = inputs
        if self.dtype == "float32":
            matrix = self.scipy_matrix(*buffers).astype(np.float32)
            matrix = matrix if self.rows > 1 else matrix.tocsr()
            yield "SciPy", lambda: matrix @ vector

    def torch_peers(self, *inputs: Any) -> Peers:
        *buffers, vector = inputs
        if self.dtype == "float32":
            matrix = _torch_matrix(self, *buffers)
            yield "PyTorch", lambda: matrix.mv(vector)


class Fromdense(KernelBenchmark):
    """kl.sparse.fromdense, against BCOO.fromdense."""

    workload_type = FromdenseWorkload


class Todense(KernelBenchmark):
    """kl.sparse.todense, against the matrix's own todense."""

    workload_type = TodenseWorkload


class Matvec(KernelBenchmark):
    """kl.sparse.matvec, against the matrix's own product."""

    workload_type = MatvecWorkload


class Eager(Benchmark):
    """The sparse ops outside jit, where kernellib also checks that `nse` is large enough."""

    title = "eager sparse"
    workloads: ClassVar = {
        entry.qualified_parameter: entry
        for workload_type in (FromdenseWorkload, TodenseWorkload, MatvecWorkload)
        for entry in manifest.entries(workload_type)
        if entry.use == "kernel" and entry.entries <= MOST_EAGER_ENTRIES
    }
    params = (list(workloads),)
    param_names = ("workload",)
    together = ("time_to_completion", "time_baseline_to_completion")

    def setup(self, workload: str) -> None:
        self.entry: SparseWorkload = self.workloads[workload]
        if self.entry.large:
            require_large()
        host = inputs(self.entry)
        self.operands = self.entry.operands(*on_device(self.entry, host))
        self.check = functools.partial(self.entry.check, expected=expected(self.entry, host))

    def time_to_completion(self, workload: str) -> Sampler:
        return to_completion(self.entry.ours, *self.operands, check=self.check)

    def time_baseline_to_completion(self, workload: str) -> Sampler:
        check = functools.partial(self.check, implementation=BASELINE)
        return to_completion(self.entry.theirs, *self.operands, check=check)
