"""Branches of origin that hold data, which several machines write at once."""

import collections
import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ..errors import KbenchError
from ..system import git

MOST_REFUSALS = 3


@dataclasses.dataclass(frozen=True)
class Branch:
    repo: Path
    name: str
    # Only the last commit's files are fetched, when they are checked out.
    is_lazy: bool = False

    @property
    def _copy(self) -> str:
        return f"refs/remotes/origin/{self.name}"

    def as_fetched(self) -> str:
        """Its last commit as of the last fetch, or "" if it has none."""
        return git.run(self.repo, "for-each-ref", "--format=%(objectname)", self._copy)

    def fetch(self) -> str:
        if not git.run(self.repo, "ls-remote", "origin", ref := f"refs/heads/{self.name}"):
            return ""
        flags = "--quiet", "--no-tags", "--filter=blob:none" if self.is_lazy else "--no-filter"
        git.run(self.repo, "fetch", *flags, "origin", f"+{ref}:{self._copy}")
        return self.as_fetched()

    def dates(self, tip: str) -> dict[str, int]:
        """Returns for each file the author's date of the last commit that changed it."""
        flags = "-z", "--format=/%at", "--name-only", "--no-renames", "--no-show-signature"
        log, dates, date = git.run(self.repo, "log", *flags, tip) if tip else "", {}, 0
        for word in filter(None, (word.lstrip("\n") for word in log.split("\0"))):
            if word.startswith("/"):  # No path in a tree does.
                date = int(word[1:])
            elif word not in dates:
                dates[word] = date
        return dates

    @contextlib.contextmanager
    def checked_out(self, tip: str) -> Iterator[Path]:
        """In a temporary folder. The repository's own index and files are not touched."""
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, self.name)).mkdir()
            if tip:
                self._in(folder, "read-tree", "--reset", "-u", tip)
            yield folder

    def _in(self, folder: Path, *args: str) -> str:
        store = git.run(self.repo, "rev-parse", "--absolute-git-dir")
        places = {
            "GIT_DIR": store,
            "GIT_WORK_TREE": str(folder),
            "GIT_INDEX_FILE": f"{folder}.index",
        }
        return git.run(folder, *args, **places)

    def update(self, edit: Callable[[Path, str], None], subject: str, date: int) -> None:
        """Pushes what `edit(folder, tip)` makes of the files, anew if another machine was first."""
        refusals = collections.Counter[str]()
        while True:
            tip = self.fetch()
            with self.checked_out(tip) as folder:
                edit(folder, tip)
                self._in(folder, "add", "--all", "--force")
                changes = ("diff-index", "--cached", tip) if tip else ("ls-files",)
                if not self._in(folder, *changes):
                    return
                tree = self._in(folder, "write-tree")
            dates = {"GIT_AUTHOR_DATE": f"@{date} +0000", "GIT_COMMITTER_DATE": ""}
            parent = ("-p", tip) if tip else ()
            arguments = "commit-tree", *parent, "-m", subject, tree
            commit = git.run(self.repo, *arguments, **git.SNAPSHOT_IDENTITY | dates)
            try:
                git.run(self.repo, "push", "--quiet", "origin", f"{commit}:refs/heads/{self.name}")
                return
            except KbenchError as error:
                refusals[tip] += 1  # If the branch does not move, no other machine is the cause.
                if refusals[tip] == MOST_REFUSALS:
                    raise KbenchError(f"cannot write the branch {self.name}: {error}") from None
