"""Finds the suite's files that a commit has otherwise than the working tree, whose suite runs."""

from collections.abc import Iterable
from pathlib import Path

from ..system import git


def since(repo: Path, commit: str, suite: Iterable[Path]) -> list[str]:
    """Returns the files in those places that were changed, added or removed since the commit."""
    places = [path.resolve() for path in suite]
    paths = [f":(literal){path}" for path in places if path.is_relative_to(repo)]
    if not paths:  # The suite is kept outside the repository, so no commit has one.
        return []
    changed = git.run(repo, "diff", "--name-only", "--no-renames", "-z", commit, "--", *paths)
    untracked = git.run(repo, "ls-files", "--others", "--exclude-standard", "-z", "--", *paths)
    names = {*changed.split("\0"), *untracked.split("\0")}
    return sorted(name for name in names if name and "__pycache__" not in name)
