"""Loads the native libraries, and calls its handlers through XLA's FFI."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import platform
import re
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

from kernellib.backends.errors import UnsupportedError
from kernellib.backends.native import quota

INSTRUCTION_SETS: tuple[str, ...] = (
    ("portable", "neon_dot")
    if platform.machine() in ("aarch64", "arm64")
    else ("portable", "avx2", "avx512", "avx512_bf16")
)
_RUNTIME = f"{__package__}._kernellib_runtime"
_ROOT = Path(__file__).parents[2]
_loading = threading.RLock()
_has_warned = threading.Event()


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def library_files(package: str) -> list[Path]:
    """The runtime and that op's library, as far as they were built."""
    specs = map(importlib.util.find_spec, (_RUNTIME, f"{package}._native"))
    return [Path(spec.origin) for spec in specs if spec and spec.origin]


def _open(module: str) -> ctypes.CDLL:
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise OSError("they were not built; reinstall kernellib with a C++17 compiler at hand")
    return ctypes.CDLL(spec.origin)


def _open_runtime() -> ctypes.CDLL:
    runtime = _open(_RUNTIME)
    runtime.kernellib_jaxlib_version.restype = ctypes.c_char_p
    runtime.kernellib_handler_names.restype = ctypes.c_char_p
    runtime.kernellib_scratch_bytes.restype = ctypes.c_int64
    built_for = runtime.kernellib_jaxlib_version().decode()
    if _release(built_for) > _release(jaxlib.__version__):
        raise OSError(
            f"they were built for jaxlib {built_for}, and this is {jaxlib.__version__}; "
            "reinstall kernellib"
        )
    if cores := quota.cores():
        runtime.kernellib_limit_threads(cores)
    if wanted := os.environ.get("KERNELLIB_ISA"):
        _choose(runtime, wanted)
    return runtime


def _handlers(runtime: ctypes.CDLL) -> list[str]:
    """Those of all the libraries that are loaded."""
    return runtime.kernellib_handler_names().decode().split()


def _open_and_register(module: str) -> ctypes.CDLL:
    library = _open(module)
    # A handler that is refused while the back end starts takes the back end down with it.
    # Once it has started, a refusal is an ordinary exception.
    jax.local_devices(backend="cpu")
    for name in _handlers(_runtime()):
        if handler := getattr(library, name, None):
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return library


@functools.cache
def _try_to_load(module: str) -> ctypes.CDLL | str:
    """The library, or else why it cannot be used."""
    try:
        return _open_runtime() if module == _RUNTIME else _open_and_register(module)
    except (OSError, AttributeError, RuntimeError) as error:
        return str(error)


def _warn_once(reason: str) -> None:
    """One cause fails every op's library, though each words it in its own way."""
    if not _has_warned.is_set():
        _has_warned.set()
        warnings.warn(f"kernellib runs on XLA, since {reason}", RuntimeWarning, stacklevel=1)


def _library(module: str) -> ctypes.CDLL:
    with _loading:
        library = _try_to_load(module)
        if isinstance(library, str):
            reason = f"the native kernels are unavailable: {library}"
            _warn_once(reason)
            raise UnsupportedError(reason)
    return library


def _runtime() -> ctypes.CDLL:
    return _library(_RUNTIME)


def load(package: str) -> None:
    """Registers one op's handlers. A process loads only the ops that it calls."""
    _runtime()
    _library(f"{package}._native")


def _available(library: ctypes.CDLL) -> tuple[str, ...]:
    return INSTRUCTION_SETS[: library.kernellib_best_isa() + 1]


def _choose(library: ctypes.CDLL, name: str) -> int:
    if name not in _available(library):
        raise ValueError(f"KERNELLIB_ISA must be one of {_available(library)} here, got {name!r}")
    return library.kernellib_exchange_isa(INSTRUCTION_SETS.index(name))


def instruction_sets() -> tuple[str, ...]:
    """Those that this CPU has."""
    return _available(_runtime())


def current_instruction_set() -> str:
    return INSTRUCTION_SETS[_runtime().kernellib_current_isa()]


@contextlib.contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """Makes every native kernel in the process take one path, compiled programs included."""
    previous = _choose(_runtime(), name)
    try:
        yield
    finally:
        _runtime().kernellib_exchange_isa(previous)


def native_targets() -> list[str]:
    """Registers the native kernels with XLA, and gives the names of their custom calls.

    `jax.export` needs the names, and a process that runs an exported program needs the kernels.
    """
    for library in _ROOT.rglob("_native.*"):
        if library.with_name("api.py").exists():
            load(".".join(library.parent.relative_to(_ROOT.parent).parts))
    return sorted(_handlers(_runtime()))


def scratch_bytes() -> int:
    """All the scratch memory that native kernels have taken so far, which XLA does not see."""
    return _runtime().kernellib_scratch_bytes()


def call(
    handler: str,
    results: Any,
    operands: Sequence[jax.Array],
    aliases: Mapping[int, int] | None = None,
    **attributes: Any,
) -> Any:
    target = f"kernellib_{handler}"
    return jax.ffi.ffi_call(target, results, input_output_aliases=dict(aliases or {}))(
        *operands, **attributes
    )


def require_dtype(dtype: np.dtype, served: Sequence[np.dtype]) -> None:
    if dtype not in served:
        raise UnsupportedError(f"it takes {', '.join(map(str, served))}, not {dtype}")
