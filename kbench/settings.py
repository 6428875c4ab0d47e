"""The labels that keep results apart: the device, and every setting that can move a number."""

import contextlib
import hashlib
import os
import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path

from .errors import KbenchError
from .hardware import Device

RECORDED = re.compile(
    r"(XLA|JAX|OPENBLAS|MALLOC|MOSAIC_GPU)_\w+"
    r"|(OMP|MKL)_NUM_THREADS|NPROC|PJRT_NPROC|LIBTPU_INIT_ARGS|LD_PRELOAD|CXX|CXXFLAGS"
    r"|GLIBC_TUNABLES|TPU_VISIBLE_CHIPS"
)
# The harness or JAX overrides these, or they only say where files go.
HARMLESS = re.compile(
    r"JAX_(PLATFORMS|NUM_CPU_DEVICES|TRACEBACK_FILTERING|\w*(COMPILATION|PERSISTENT)_CACHE\w*)"
    r"|\w+_(BUILD_CACHE|TUNING)|MOSAIC_GPU_CUDA_ROOT"
)
# Names the project, whose own variables, such as MYLIB_FAST, are recorded too.
PROJECT = "KBENCH_PROJECT"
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
    """With a digest of the tuning tables, if there are any."""
    project = environ.get(PROJECT, "")
    own = (_prefix(project),) if project else ()
    folder = tuning_folder(project, environ) if project else None
    tables = b"".join(map(Path.read_bytes, sorted(folder.glob("*.json")))) if folder else b""
    tuning = {"KBENCH_TUNING": hashlib.sha256(tables).hexdigest()[:8]} if tables else {}
    return tuning | {
        name: value
        for name, value in sorted(environ.items())
        if value and (RECORDED.fullmatch(name) or name.startswith(own))
        if not HARMLESS.fullmatch(name)
    }


def labels(device: Device, environ: Mapping[str, str]) -> dict[str, str]:
    """Environment variables for asv to record. Each distinct set is a series of its own."""
    if environ.get("KBENCH_LARGE", "") not in ("", "0", "1"):
        raise KbenchError(f"KBENCH_LARGE is {environ['KBENCH_LARGE']!r}; it must be 0 or 1")
    settings, found = recorded(environ), {"KBENCH_DEVICE": device.platform}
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
