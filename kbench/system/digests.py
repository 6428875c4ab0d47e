"""Digests of values, of files and of installed builds."""

import functools
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .prefixes import files_in
from .processes import KBENCH

# The metadata that come from a wheel. An installer adds more, with paths and times in them.
OF_THE_WHEEL = ("METADATA", "WHEEL", "entry_points.txt")


def digest(parts: Iterable[Any]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:20]


@functools.lru_cache(4096)
def _digest_of_contents(path: Path, changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_digest(path: Path) -> str:
    """Many cases may read one large file, so it is read again only when it has changed."""
    return _digest_of_contents(path, path.stat().st_ctime_ns)


@functools.cache
def kbench_digest() -> str:
    return digest(path.read_bytes() for path in sorted(KBENCH.rglob("*.py")))


def path_digest(path: Path) -> str:
    """Returns a digest of a file's contents or of a folder's names, or "" if there is neither."""
    try:
        if path.is_dir():
            return digest(sorted(set(os.listdir(path)) - {"__pycache__"}))
        return file_digest(path) if path.is_file() else ""
    except OSError:
        return ""


def installed_contents(build: Path) -> Iterator[tuple[str, str]]:
    """Yields each file's name and digest."""
    for name in sorted(files_in(build)):
        path = build / name
        is_metadata = path.parent.suffix == ".dist-info"
        if "__pycache__" in name:
            continue
        if is_metadata and path.name not in OF_THE_WHEEL:
            continue
        content = os.fsencode(os.readlink(path)) if path.is_symlink() else path.read_bytes()
        if is_metadata and path.name == "METADATA":  # The README follows its fields.
            content = content.partition(b"\n\n")[0]
        yield name, hashlib.sha256(content).hexdigest()


def content_digest(build: Path) -> str:
    return digest(installed_contents(build))
