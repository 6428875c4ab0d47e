"""What a suite's text says about where it looks, which decides what commits may share."""

import re
from collections.abc import Iterable
from pathlib import Path

from ..model.cases import OF_THE_COMMIT

# The ways to the commit, and to what it installs, other than importing that.
OF_THE_ENVIRONMENT = re.compile(
    rf"{OF_THE_COMMIT.pattern}|sys\.executable|\b(PATH|sysconfig|subprocess|pkg_resources)\b"
    r"|\bwhich\(|\bimportlib.*\bmetadata\b"
)
LARGEST_SOURCE_BYTES = 1 << 20


def _texts(suite: Path) -> dict[Path, str]:
    files = (
        path for path in suite.rglob("*") if path.is_file() and "__pycache__" not in path.parts
    )
    small = (path for path in files if path.stat().st_size < LARGEST_SOURCE_BYTES)
    return {path: path.read_text("utf-8", errors="replace") for path in small}


def _module(suite: Path, path: Path) -> str:
    return ".".join(path.relative_to(suite.parent).with_suffix("").parts).removesuffix(".__init__")


def modules_that_read_the_environment(suite: Path) -> list[str]:
    """They have to be imported in the commit's environment, as they may read it on import."""
    texts = ((path, text) for path, text in _texts(suite).items() if path.suffix == ".py")
    return [_module(suite, path) for path, text in texts if OF_THE_ENVIRONMENT.search(text)]


def benchmarks_that_read_the_commit(suite: Path, names: Iterable[str]) -> set[str]:
    """Returns those whose module names a way to the commit, itself or through other files."""
    texts = _texts(suite)
    reading: set[Path] = set()
    new = {path for path, text in texts.items() if OF_THE_COMMIT.search(text)}
    while new:
        reading |= new
        words = (re.escape(_module(suite, path).rpartition(".")[2]) for path in new)
        named = re.compile(rf"\b({'|'.join(words)})\b")
        new = {path for path, text in texts.items() if named.search(text)} - reading
    modules = {_module(suite, path): path in reading for path in texts if path.suffix == ".py"}

    def reads(name: str) -> bool:
        whole_name = f"{suite.name}.{name}"
        enclosing = [module for module in modules if whole_name.startswith(f"{module}.")]
        # With `benchmark_name`, a name need not say which module it is from.
        return any(map(modules.get, enclosing)) if len(enclosing) > 1 else bool(reading)

    return set(filter(reads, names))
