"""The table of what was measured to be fastest on a device, for calls that name no implementation.

A table that is stale or damaged changes no choice. It is named once, and never overwritten.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import json
import os
import platform as host
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from kernellib.backends.checks import Tiles
from kernellib.backends.native import ffi

FORMAT_VERSION = 1
VARIABLE, OFF = "KERNELLIB_TUNING", "off"

_named: set[Path] = set()


@dataclasses.dataclass(frozen=True)
class Entry:
    implementation: str
    tiles: Tiles
    table: Path


def folder() -> Path | None:
    if chosen := os.environ.get(VARIABLE):
        return None if chosen == OFF else Path(chosen)
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "kernellib", "tuning")


def _device(platform: str) -> str | None:
    """The local device of that platform. None: the program is compiled for another."""
    target = jax.sharding.get_abstract_mesh().abstract_device
    try:
        kind = jax.local_devices(backend=platform)[0].device_kind
    except RuntimeError:
        return None
    if target and target.device_kind != kind:
        return None
    if platform != "cpu":
        return kind
    models = [host.machine()]
    with contextlib.suppress(OSError):
        fields = r"^(?:model name|cpu family|model)\s*: (.*)"
        models = re.findall(fields, Path("/proc/cpuinfo").read_text(), re.M)[:3] or models
    return f"{' '.join(models)} x{os.cpu_count()}"


def _path(within: Path, device: str) -> Path:
    return within / f"{re.sub(r'[^a-z0-9]+', '-', device.lower())}-jax-{jax.__version__}.json"


@functools.cache
def _kernels(package: str, platform: str) -> str:
    """A digest of the code that was measured."""
    files = sorted(Path(importlib.import_module(package).__path__[0]).glob("*.py"))
    files += ffi.library_files(package) if platform == "cpu" else []
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


def key(op: Any, operands: Sequence[Any]) -> str:
    return f"{op!r} of {', '.join(f'{x.dtype}{list(x.shape)}' for x in operands)}"


def _entries(path: Path) -> dict[str, Any]:
    """Empty if there is no such file. A `ValueError` says why one cannot be read."""
    try:
        table = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"it cannot be read: {error}") from None
    version = table.get("version") if isinstance(table, dict) else None
    if version != FORMAT_VERSION:
        raise ValueError(f"its version is {version!r}, and this kernellib reads {FORMAT_VERSION}")
    if not isinstance(table.get("entries"), dict):
        raise ValueError("its entries are not a mapping")
    return table["entries"]


def pass_over(table: Path, reason: str) -> None:
    if table not in _named:
        _named.add(table)
        message = f"kernellib passes over the tuning table {table}, since {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def lookup(op: Any, operands: Sequence[Any], platform: str) -> Entry | None:
    within = folder()
    if not (within and os.path.isdir(within) and (device := _device(platform))):
        return None
    path = _path(within, device)
    try:
        if (entry := _entries(path).get(key(op, operands))) is None:
            return None
        if entry["kernels"] == _kernels(op.package, platform):
            return Entry(entry["implementation"], tuple(sorted(entry["tiles"].items())), path)
        reason = f"its entry for {op.name} was measured on other code; run kbench tune again"
    except ValueError as error:
        reason = str(error)
    except (LookupError, TypeError, AttributeError):
        reason = f"its entry for {op.name} is damaged"
    pass_over(path, reason)
    return None


def store(
    op: Any, operands: Sequence[Any], platform: str, choice: dict[str, Any] | None, within: Path
) -> None:
    """Sets one entry, or with no `choice` removes it. The others stay."""
    if not (device := _device(platform)):
        raise ValueError(f"this process has no {platform} device to store a tuning for")
    try:
        entries = _entries(path := _path(within, device))
    except ValueError as error:
        raise ValueError(
            f"the tuning table {path} is left as it is, since {error}; repair or remove it"
        ) from None
    if not (entries.pop(key(op, operands), None) or choice):
        return
    if choice:
        entries[key(op, operands)] = choice | {"kernels": _kernels(op.package, platform)}
    if not entries:
        return path.unlink()
    table = {"version": FORMAT_VERSION, "device": device, "entries": entries}
    within.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_text(json.dumps(table, indent=1, sort_keys=True))
    partial.replace(path)
