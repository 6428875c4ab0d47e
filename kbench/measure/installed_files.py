"""The files of a build, other than Python, on which a compiled call can depend."""

import functools
from pathlib import Path

from ..system.digests import digest, installed_contents

LIBRARY = ".so"


@functools.lru_cache(256)
def brings_dependencies(packages: Path) -> bool:
    """Whether a build has more than the project in it, as when its lock file replaced NumPy."""
    return len(list(packages.glob("*.dist-info"))) > 1


@functools.lru_cache(256)
def _all_but_python(build: Path) -> dict[str, str]:
    return dict(installed_contents(build, [".py"]))


@functools.lru_cache(4096)
def _may_load_another(library: Path) -> bool:
    return b"dlopen" in library.read_bytes()


def files_digest(build: Path, packages: Path, loaded: frozenset[str] | None) -> str:
    """Returns a digest of the data files, which could be read unseen, and of some libraries.

    `loaded` names the libraries under `packages` that lowering the call has loaded. They hold its
    handlers and all that those link to. The others count only if one of these could load them
    later, or if `loaded` is unknown.
    """
    files = _all_but_python(build)
    if loaded is None or any(_may_load_another(packages / name) for name in loaded):
        return digest(files.items())
    used = {str((packages / name).relative_to(build)) for name in loaded}
    return digest(
        (name, content)
        for name, content in files.items()
        if name in used or not name.endswith(LIBRARY)
    )
