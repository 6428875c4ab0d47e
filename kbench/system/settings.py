"""The labels that keep results apart: the device, and every setting that can move a number."""

import contextlib
import hashlib
import os
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from ..errors import KbenchError
from .hardware import Device

RECORDED = re.compile(
    r"(XLA|JAX|OPENBLAS|MALLOC|MOSAIC_GPU|G?OMP|KMP|ONEDNN|DNNL)_\w+"
    r"|MKL_(NUM_THREADS|DYNAMIC|ENABLE_INSTRUCTIONS)|VECLIB_MAXIMUM_THREADS|NPROC|PJRT_NPROC"
    r"|NPY_(EN|DIS)ABLE_CPU_FEATURES|NUMPY_MADVISE_HUGEPAGE"
    r"|PYTHON(OPTIMIZE|MALLOC|DEVMODE|TRACEMALLOC|_GIL|_JIT)"
    r"|CUDA_(LAUNCH_BLOCKING|DEVICE_MAX_CONNECTIONS|MPS_ACTIVE_THREAD_PERCENTAGE)"
    r"|NVIDIA_TF32_OVERRIDE|TF_GPU_ALLOCATOR|LIBTPU_INIT_ARGS|TPU_VISIBLE_CHIPS"
    r"|LD_PRELOAD|GLIBC_TUNABLES|CXX|CXXFLAGS"
)
# The device's label stands for the first two. The others change a message, or where files go.
HARMLESS = re.compile(
    r"JAX_(PLATFORMS|PLATFORM_NAME|TRACEBACK_FILTERING|COMPILATION_CACHE_DIR)"
    r"|\w+_(BUILD_CACHE|TUNING)|MOSAIC_GPU_CUDA_ROOT"
)
CACHE_FOLDER, CACHE_LABEL = "JAX_COMPILATION_CACHE_DIR", "KBENCH_COMPILATION_CACHE"
# Names the project, whose own variables, such as MYLIB_FAST, are recorded too.
PROJECT = "KBENCH_PROJECT"
SCHEDULER, WORKERS, WAIT = "KBENCH_SCHEDULER", "KBENCH_WORKERS", "KBENCH_WAIT"
# The label of a worker that has a part of its host, and so of its memory bandwidth and caches.
SHARE = "KBENCH_SHARE"
NO_TUNING = "off"
# These change what is built, so they get an environment of their own.
BUILD_SETTINGS = ("CXX", "CXXFLAGS")
# The site makes a folder's name of each label.
LONGEST_LABEL = 160


@contextlib.contextmanager
def variables(**values: str) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def is_jax(requirement: str) -> bool:
    """However asv's matrix spells it, such as "pip+jax"."""
    return bool(re.match(r"(pip\+)?jax(?![\w.-])", requirement, re.IGNORECASE))


def _prefix(project: str) -> str:
    return f"{re.sub(r'[^A-Z0-9]', '_', project.upper())}_"


def tuning_variable(project: str) -> str:
    return f"{_prefix(project)}TUNING"


def tuning_folder(project: str, environ: Mapping[str, str] = os.environ) -> Path | None:
    """Where the project keeps its tuning tables. None: they are turned off."""
    if chosen := environ.get(tuning_variable(project)):
        return None if chosen == NO_TUNING else Path(chosen).absolute()
    cache = environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, project, "tuning")


def recorded(environ: Mapping[str, str]) -> dict[str, str]:
    """With a digest of any tuning tables, and with whether JAX has a compilation cache."""
    project = environ.get(PROJECT, "")
    own = (_prefix(project),) if project else ()
    folder = tuning_folder(project, environ) if project else None
    tables = b"".join(map(Path.read_bytes, sorted(folder.glob("*.json")))) if folder else b""
    derived = {"KBENCH_TUNING": hashlib.sha256(tables).hexdigest()[:8]} if tables else {}
    if environ.get(CACHE_FOLDER):  # Its place may differ for each job, and moves nothing.
        derived[CACHE_LABEL] = "on"
    return derived | {
        name: value
        for name, value in sorted(environ.items())
        if value and (RECORDED.fullmatch(name) or name.startswith(own))
        if not HARMLESS.fullmatch(name)
    }


def labels(
    device: Device, environ: Mapping[str, str], named: Collection[str] = ()
) -> dict[str, str]:
    """Environment variables for asv to record, beside those that its matrix has `named`.

    Each distinct set is a series of its own.
    """
    if environ.get("KBENCH_LARGE", "") not in ("", "0", "1"):
        raise KbenchError(f"KBENCH_LARGE is {environ['KBENCH_LARGE']!r}; it must be 0 or 1")
    taken = {*named, CACHE_LABEL} if CACHE_FOLDER in named else named
    settings = {name: value for name, value in recorded(environ).items() if name not in taken}
    found = {"KBENCH_DEVICE": device.platform}
    if device.model:
        found["KBENCH_DEVICE_MODEL"] = device.model
    if settings:
        # asv's file names flatten punctuation, which could make two settings look alike.
        found["KBENCH_SETTINGS"] = hashlib.sha256(repr(settings).encode()).hexdigest()[:8]
    for name, value in settings.items():
        if len(value) <= LONGEST_LABEL:
            found[name] = value
        else:
            pieces = textwrap.wrap(value, LONGEST_LABEL, break_on_hyphens=False)
            found |= {f"KBENCH_{name}_{i}": piece for i, piece in enumerate(pieces, 1)}
    return found
