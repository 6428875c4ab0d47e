"""Caches a workload's inputs and reference on disk. They are slow to make, and never vary."""

import contextlib
import fcntl
import functools
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np

from . import versioning
from .workload import Workload, normal


@functools.cache
def recipe(cls: type[Workload]) -> str:
    """A fingerprint of all the code that makes an op's inputs and reference."""
    shared = Path(normal.__code__.co_filename).read_bytes()
    return versioning.digest((versioning.fingerprint(cls), shared, np.__version__))


def _checksums(paths: Sequence[Path]) -> bytes:
    return repr([zlib.crc32(np.memmap(path, mode="r").data) for path in paths]).encode()


def _cached(
    workload: Workload, part: str, make: Callable[[], Sequence[np.ndarray]], **options: Any
) -> list[np.ndarray]:
    root = os.environ.get("KBENCH_DATA_CACHE")
    if not root:
        return list(make())
    home = Path(root, workload.name, part)
    folder = home / versioning.digest((workload.parameter, recipe(type(workload))))
    if (arrays := _load(folder, options)) is not None:
        return arrays
    with _alone_in(home.parent):  # All the processes of a block ask at the same time.
        if (arrays := _load(folder, options)) is not None:
            return arrays
        shutil.rmtree(home, ignore_errors=True)  # Damaged, or made by an older recipe.
        arrays = list(make())
        stored = (
            [array.view(f"u{array.itemsize}") for array in arrays] if part == "inputs" else arrays
        )
        with contextlib.suppress(OSError):  # Without room for the cache, a run is only slower.
            _store(folder, stored)
    return arrays


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _load(folder: Path, options: dict[str, Any]) -> list[np.ndarray] | None:
    with contextlib.suppress(OSError, ValueError):
        paths = sorted(folder.glob("*.npy"), key=lambda path: int(path.stem))
        if (folder / "checksums").read_bytes() == _checksums(paths):
            return [np.asarray(np.load(path, **options)) for path in paths]
    return None


def _store(folder: Path, arrays: Sequence[np.ndarray]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch, "partial")
        partial.mkdir()
        paths = [partial / f"{i}.npy" for i in range(len(arrays))]
        for path, array in zip(paths, arrays, strict=True):
            with open(path, "wb") as file:
                np.save(file, array)
                file.flush()
                os.fsync(file.fileno())  # Otherwise the OS would write it back during a timing.
        (partial / "checksums").write_bytes(_checksums(paths))
        partial.rename(folder)


def inputs(workload: Workload, mapped: bool = False) -> list[np.ndarray]:
    """Returns the host arguments. With `mapped` they are memory-mapped from the cache."""
    # .npy files cannot name bfloat16 or float8, so inputs are stored as their bits.
    arrays = _cached(workload, "inputs", workload.inputs, mmap_mode="r" if mapped else None)
    return [bits.view(spec.dtype) for bits, spec in zip(arrays, workload.arguments(), strict=True)]


def expected(workload: Workload, host: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns the reference result, in float32, which halves the bytes that a check reads."""

    def make() -> list[np.ndarray]:
        arrays = workload.expected(host)
        return [
            part if part.dtype.kind in "biu" else part.astype(np.float32, order="C")
            for part in arrays
        ]

    return _cached(workload, "expected", make, mmap_mode="r")


def on_device(
    workload: Workload, host: Sequence[np.ndarray], shared: Sequence[Any] = (), borrow: bool = False
) -> list[Any]:
    """Device arguments. Those that are not donated are taken from `shared`, if it is given.

    With `borrow`, a CPU may use the host's memory without a copy. Do not time such arguments.
    """
    put = jax.device_put if borrow else _put
    fresh = [_put(array.copy()) for array in host[: workload.donated]]
    rest = shared[workload.donated :] or [put(array) for array in host[workload.donated :]]
    return list(jax.block_until_ready([*fresh, *rest]))


def _put(host: np.ndarray) -> jax.Array:
    """Returns a copy. A CPU would alias an aligned array, whose huge pages change the timing."""
    array = jax.device_put(host)
    if jax.default_backend() == "cpu" and array.unsafe_buffer_pointer() == host.ctypes.data:
        return cast(jax.Array, jax.device_put(array, may_alias=False))
    return cast(jax.Array, array)
