"""The labels that keep results apart: the device, and every setting that can move a number."""

import dataclasses
import hashlib
import os
import re
import textwrap
from collections.abc import Collection, Mapping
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
# The label of a run that has a part of its host, and so of its memory bandwidth and caches.
SHARE = "KBENCH_SHARE"
# Is set for a cluster's worker that other workers may share a host with.
HAS_NEIGHBOURS = "KBENCH_HAS_NEIGHBOURS"
NO_TUNING = "off"
# These change what is built, so they get an environment of their own.
BUILD_SETTINGS = ("CXX", "CXXFLAGS")
# The site makes a folder's name of each label.
LONGEST_LABEL = 160


def is_jax(requirement: str) -> bool:
    """Returns whether it is JAX, however asv's matrix spells that, such as "pip+jax"."""
    return bool(re.match(r"(pip\+)?jax(?![\w.-])", requirement, re.IGNORECASE))


def _prefix(project: str) -> str:
    return f"{re.sub(r'[^A-Z0-9]', '_', project.upper())}_"


def tuning_variable(project: str) -> str:
    return f"{_prefix(project)}TUNING"


def tuning_folder(project: str, environ: Mapping[str, str]) -> Path | None:
    """Returns where the project keeps its tuning tables, or None if they are turned off."""
    if chosen := environ.get(tuning_variable(project)):
        return None if chosen == NO_TUNING else Path(chosen).absolute()
    cache = environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, project, "tuning")


def masked(values: Mapping[str, str]) -> dict[str, str]:
    return {name: MASK + privacy.digest(name, value) for name, value in values.items()}


def without_secret_values(values: Mapping[str, str]) -> dict[str, str]:
    """Returns an environment's variables, with any secret from asv's matrix masked."""
    labels = [name for name in values if name.startswith(DIGEST)]
    secrets = {
        name: value
        for name, value in values.items()
        if privacy.says_secret(name) and not (name in labels or value.startswith(MASK))
    }
    return dict(values) | masked(secrets)


def _in_pieces(name: str, value: str) -> dict[str, str]:
    if len(value) <= LONGEST_LABEL:
        return {name: value}
    pieces = textwrap.wrap(value, LONGEST_LABEL, break_on_hyphens=False)
    return {f"KBENCH_{name}_{number}": piece for number, piece in enumerate(pieces, 1)}


@dataclasses.dataclass(frozen=True)
class LabelRules:
    """Which variables keep one project's results apart, and which of their values are published."""

    project: str = ""
    listed: tuple[str, ...] = ()  # Under "settings" in asv.conf.json.
    declared: tuple[str, ...] = ()  # In asv's matrix.

    def is_public(self, name: str) -> bool:
        """Returns whether the variable's value may be stored. No prefix makes it so."""
        is_named = name in (CACHE_LABEL, TUNING_LABEL, *self.listed, *self.declared)
        return name in KNOWN or (is_named and not privacy.says_secret(name))

    def may_move_a_number(self, name: str) -> bool:
        if name in (CACHE_LABEL, TUNING_LABEL, *self.listed):
            return True
        is_the_projects = bool(self.project) and name.startswith(_prefix(self.project))
        is_a_librarys = name in KNOWN or bool(OF_A_LIBRARY.fullmatch(name))
        return (is_the_projects or is_a_librarys) and not WITHOUT_EFFECT.fullmatch(name)

    def is_recorded(self, name: str) -> bool:
        """A secret is not, even as a digest: replacing it must not begin a new series."""
        return self.may_move_a_number(name) and not privacy.says_secret(name)

    def recorded(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Returns the settings that keep results apart, whether or not their values may be shown.

        Among them are a digest of any tuning tables, and whether JAX has a compilation cache.
        """
        values = {
            name: value for name, value in environ.items() if value and self.is_recorded(name)
        }
        folder = tuning_folder(self.project, environ) if self.project else None
        tables = sorted(folder.glob("*.json")) if folder else []
        if contents := b"".join(map(Path.read_bytes, tables)):
            values[TUNING_LABEL] = hashlib.sha256(contents).hexdigest()[:8]
        if environ.get(CACHE_FOLDER):  # Its place may differ for each job, and moves nothing.
            values[CACHE_LABEL] = "on"
        return values

    def shown(self, values: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables with a digest in the place of each value that is not public."""
        private = {name: value for name, value in values.items() if not self.is_public(name)}
        return dict(values) | masked(private)

    def as_labels(self, values: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables under which asv stores those settings."""
        # Stored series are named by a digest of the settings in this order.
        order = sorted(values, key=lambda name: (name != TUNING_LABEL, name != CACHE_LABEL, name))
        stored = {}
        for name in order:
            if self.is_public(name):
                stored[name] = values[name]
            else:
                stored[DIGEST + name] = privacy.digest(name, values[name])
        if not stored:
            return {}
        # asv's file names flatten punctuation, which could make two settings look alike.
        labels = {ALL_SETTINGS: hashlib.sha256(repr(stored).encode()).hexdigest()[:8]}
        for name, value in stored.items():
            labels |= _in_pieces(name, value)
        return labels

    def labels(
        self, device: Device, environ: Mapping[str, str], named: Collection[str] = ()
    ) -> dict[str, str]:
        """Returns the variables for asv to record, beside those that its matrix has `named`.

        Each distinct set is a series of its own.
        """
        if environ.get("KBENCH_LARGE", "") not in ("", "0", "1"):
            raise KbenchError(f"KBENCH_LARGE is {environ['KBENCH_LARGE']!r}; it must be 0 or 1")
        by_matrix = {*named, CACHE_LABEL} if CACHE_FOLDER in named else named
        others = {
            name: value for name, value in self.recorded(environ).items() if name not in by_matrix
        }
        labels = {"KBENCH_DEVICE": device.platform}
        if device.model:
            labels["KBENCH_DEVICE_MODEL"] = device.model
        return labels | self.as_labels(others)
