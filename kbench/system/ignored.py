"""Finds the files that git ignores, which may be secrets and so stay on this machine."""

import os
import re
import subprocess
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ..errors import KbenchError, cause_in
from . import git

# The key under "kbench" in asv.conf.json that names those which may be sent all the same.
KEY = "send_ignored"
REMEDY = f'name it under "kbench": {{"{KEY}": [...]}} in asv.conf.json'


def _ignored_names(folder: Path, names: Iterable[str]) -> set[str]:
    """Returns those of the folder's entries that git ignores: none, outside a repository."""
    command = git.command(folder, "check-ignore", "-z", "--stdin", LC_ALL="C")
    asked = os.fsencode("".join(f"./{name}\0" for name in names))
    done = subprocess.run(command, input=asked, capture_output=True)
    complaint = done.stderr.decode(errors="replace").strip()
    if done.returncode not in (0, 1) and "not a git repository" not in complaint:
        raise KbenchError(f"cannot tell what git ignores in {folder}: {complaint}")
    return {name.removeprefix("./") for name in os.fsdecode(done.stdout).split("\0")}


def _leads_to_an_ignored_file(path: Path) -> bool:
    if not (path.is_symlink() and path.exists()):
        return False
    target = path.resolve()
    return target.name in _ignored_names(target.parent, [target.name])


def _within(folder: Path, names: Collection[str], allowed: Collection[Path]) -> Iterator[Path]:
    ignored_names = _ignored_names(folder, names)
    for name in sorted(names):
        path = folder / name
        if name == ".git" or any(map(path.is_relative_to, allowed)):
            continue
        holds_an_allowed_file = any(other.is_relative_to(path) for other in allowed)
        is_ignored = name in ignored_names or _leads_to_an_ignored_file(path)
        if is_ignored and not holds_an_allowed_file:
            yield path
        elif path.is_dir():
            yield from _within(path, os.listdir(path), allowed)


def among(paths: Iterable[Path], allowed: Collection[Path]) -> list[Path]:
    """Returns the ignored files and folders at or under the paths, other than the allowed ones."""
    ignored: set[Path] = set()
    for path in filter(Path.exists, paths):
        ignored.update(_within(path.parent, [path.name], allowed))
    return sorted(ignored)


def explained(left_behind: Iterable[Path], failure: str) -> str:
    """Returns the text of a failure, with its cause if it names a file that was not sent."""
    for path in left_behind:
        as_a_module = rf"(No module named|cannot import name) '([\w.]+\.)?{re.escape(path.stem)}'"
        as_a_file = rf"(?<![\w.-]){re.escape(path.name)}(?![\w.-])"
        if re.search(f"{as_a_module}|{as_a_file}", cause_in(failure)):
            cause = f"{path.name} was not sent to the worker, since git ignores it; {REMEDY}"
            return f"{failure.rstrip()}\nFileNotFoundError: {cause}"
    return failure
