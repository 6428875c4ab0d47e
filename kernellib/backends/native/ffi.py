"""Loads the native library, and calls its handlers through XLA's FFI."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import re
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jaxlib
import numpy as np

from kernellib.backends.errors import UnsupportedError

INSTRUCTION_SETS = ("portable", "avx2", "avx512", "avx512_bf16")
_loading = threading.Lock()


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _open() -> ctypes.CDLL:
    spec = importlib.util.find_spec("kernellib.backends._native")
    if spec is None or spec.origin is None:
        raise OSError("they were not built; reinstall kernellib with a C++17 compiler at hand")
    library = ctypes.CDLL(spec.origin)
    library.kernellib_jaxlib_version.restype = ctypes.c_char_p
    built_for = library.kernellib_jaxlib_version().decode()
    if _release(built_for) > _release(jaxlib.__version__):
        raise OSError(
            f"they were built for jaxlib {built_for}, and this is {jaxlib.__version__}; "
            "reinstall kernellib"
        )
    return library


def _handlers(library: ctypes.CDLL) -> list[str]:
    library.kernellib_handler_names.restype = ctypes.c_char_p
    return library.kernellib_handler_names().decode().split()


def _register(library: ctypes.CDLL) -> None:
    # A handler that is refused while the back end starts takes the back end down with it.
    # Once it has started, a refusal is an ordinary exception.
    jax.local_devices(backend="cpu")
    library.kernellib_scratch_bytes.restype = ctypes.c_int64
    for name in _handlers(library):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library with its handlers registered, or else why not."""
    try:
        library = _open()
        _register(library)
    except (OSError, AttributeError, RuntimeError) as error:
        return str(error)
    if wanted := os.environ.get("KERNELLIB_ISA"):
        _choose(library, wanted)
    return library


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"kernellib runs on XLA, since {reason}", RuntimeWarning, stacklevel=1)


def _library() -> ctypes.CDLL:
    with _loading:
        library = _load()
        if isinstance(library, str):
            reason = f"the native kernels are unavailable: {library}"
            _warn_once(reason)
            raise UnsupportedError(reason)
    return library


def _available(library: ctypes.CDLL) -> tuple[str, ...]:
    return INSTRUCTION_SETS[: library.kernellib_best_isa() + 1]


def _choose(library: ctypes.CDLL, name: str) -> int:
    if name not in _available(library):
        raise ValueError(f"KERNELLIB_ISA must be one of {_available(library)} here, got {name!r}")
    return library.kernellib_exchange_isa(INSTRUCTION_SETS.index(name))


def instruction_sets() -> tuple[str, ...]:
    """Those that this CPU has."""
    return _available(_library())


@contextlib.contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """Makes every native kernel in the process take one path, compiled programs included."""
    previous = _choose(_library(), name)
    try:
        yield
    finally:
        _library().kernellib_exchange_isa(previous)


def native_targets() -> list[str]:
    """Registers the native kernels with XLA, and gives the names of their custom calls.

    `jax.export` needs the names, and a process that runs an exported program needs the kernels.
    """
    return _handlers(_library())


def scratch_bytes() -> int:
    """All the scratch memory that native kernels have taken so far, which XLA does not see."""
    return _library().kernellib_scratch_bytes()


def call(
    handler: str,
    results: Any,
    operands: Sequence[jax.Array],
    aliases: Mapping[int, int] | None = None,
    **attributes: Any,
) -> Any:
    _library()
    target = f"kernellib_{handler}"
    return jax.ffi.ffi_call(target, results, input_output_aliases=dict(aliases or {}))(
        *operands, **attributes
    )


def require_dtype(dtype: np.dtype, served: Sequence[np.dtype]) -> None:
    if dtype not in served:
        raise UnsupportedError(f"it takes {', '.join(map(str, served))}, not {dtype}")
