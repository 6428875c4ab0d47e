"""The labels that keep results apart: the device, and every setting that can move a number."""

import contextlib
import hashlib
import os
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from ..errors import KbenchError
from . import privacy
from .hardware import Device
from .known_settings import KNOWN

# Any variable with one of these prefixes, or with the project's, may move a number.
OF_A_LIBRARY = re.compile(r"(XLA|JAX|OPENBLAS|MALLOC|MOSAIC_GPU|G?OMP|KMP|ONEDNN|DNNL)_\w+")
# The device's label stands for the first two. The others change a message, or where files go.
WITHOUT_EFFECT = re.compile(
    r"JAX_(PLATFORMS|PLATFORM_NAME|TRACEBACK_FILTERING|COMPILATION_CACHE_DIR)"
    r"|\w+_(BUILD_CACHE|TUNING)|MOSAIC_GPU_CUDA_ROOT"
)
CACHE_FOLDER, CACHE_LABEL = "JAX_COMPILATION_CACHE_DIR", "KBENCH_COMPILATION_CACHE"
TUNING_LABEL, ALL_SETTINGS = "KBENCH_TUNING", "KBENCH_SETTINGS"
# Begins the label of a variable whose value is not published, and the value of a matrix's secret.
DIGEST, MASK = "KBENCH_DIGEST_", "digest-"
# These hold the project's name, and the names in its "settings" and in asv's matrix.
PROJECT, LISTED, DECLARED = "KBENCH_PROJECT", "KBENCH_LISTED", "KBENCH_DECLARED"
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


def declared(environ: Mapping[str, str] = os.environ) -> list[str]:
    return environ.get(DECLARED, "").split()


def is_public(name: str, environ: Mapping[str, str] = os.environ) -> bool:
    """Whether the variable's value may be stored. No prefix makes it so."""
    listed = CACHE_LABEL, TUNING_LABEL, *environ.get(LISTED, "").split(), *declared(environ)
    return name in KNOWN or (name in listed and not privacy.says_secret(name))


def may_move_a_number(name: str, environ: Mapping[str, str]) -> bool:
    if name in (CACHE_LABEL, TUNING_LABEL, *environ.get(LISTED, "").split()):
        return True
    project = environ.get(PROJECT, "")
    is_the_projects = bool(project) and name.startswith(_prefix(project))
    is_a_librarys = name in KNOWN or bool(OF_A_LIBRARY.fullmatch(name))
    return (is_the_projects or is_a_librarys) and not WITHOUT_EFFECT.fullmatch(name)


def is_recorded(name: str, environ: Mapping[str, str]) -> bool:
    """A secret is not, even as a digest: replacing it must not begin a new series."""
    return may_move_a_number(name, environ) and not privacy.says_secret(name)


def recorded(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the settings that keep results apart, whether or not their values may be shown.

    Among them are a digest of any tuning tables, and whether JAX has a compilation cache.
    """
    project = environ.get(PROJECT, "")
    folder = tuning_folder(project, environ) if project else None
    tables = b"".join(map(Path.read_bytes, sorted(folder.glob("*.json")))) if folder else b""
    found = {name: x for name, x in environ.items() if x and is_recorded(name, environ)}
    if tables:
        found[TUNING_LABEL] = hashlib.sha256(tables).hexdigest()[:8]
    if environ.get(CACHE_FOLDER):  # Its place may differ for each job, and moves nothing.
        found[CACHE_LABEL] = "on"
    return found


def masked(values: Mapping[str, str]) -> dict[str, str]:
    return {name: MASK + privacy.digest(name, value) for name, value in values.items()}


def shown(values: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables with a digest in the place of each value that is not public."""
    return dict(values) | masked({name: x for name, x in values.items() if not is_public(name)})


def without_secret_values(values: Mapping[str, str]) -> dict[str, str]:
    """For an environment's variables, among which asv's matrix may have put a secret."""
    labels = [name for name in values if name.startswith(DIGEST)]
    secrets = {
        name: value
        for name, value in values.items()
        if privacy.says_secret(name) and not (name in labels or value.startswith(MASK))
    }
    return dict(values) | masked(secrets)


def as_labels(values: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables under which asv stores those settings."""
    # Stored series are named by a digest of the settings in this order.
    order = sorted(values, key=lambda name: (name != TUNING_LABEL, name != CACHE_LABEL, name))
    stored = {}
    for name in order:
        if is_public(name):
            stored[name] = values[name]
        else:
            stored[DIGEST + name] = privacy.digest(name, values[name])
    found = {}
    if stored:
        # asv's file names flatten punctuation, which could make two settings look alike.
        found[ALL_SETTINGS] = hashlib.sha256(repr(stored).encode()).hexdigest()[:8]
    for name, value in stored.items():
        if len(value) <= LONGEST_LABEL:
            found[name] = value
        else:
            pieces = textwrap.wrap(value, LONGEST_LABEL, break_on_hyphens=False)
            found |= {f"KBENCH_{name}_{i}": piece for i, piece in enumerate(pieces, 1)}
    return found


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
    return found | as_labels(settings)
