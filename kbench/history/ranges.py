"""The commits that a range names, as `asv run` reads it."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from asv import util
from asv.console import log
from asv.plugins.git import Git
from asv.repo import NoSuchNameError
from asv.results import get_existing_hashes

from ..measure.options import Options
from ..project.log import notify
from ..project.project import Project, require_branches
from ..system import git
from .store import reading


def choose_commits(project: Project, repo: Git, options: Options) -> list[str]:
    """Returns the commits, newest first."""
    spec, measured = options.range_spec, None
    if isinstance(spec, list):
        commits = spec
    elif spec == "EXISTING":
        commits = get_existing_hashes(project.asv.results_dir)
    elif spec in ("NEW", "ALL"):
        require_branches(repo, project.branches)
        measured = list(reading.finished_commits(project.results_dir)) if spec == "NEW" else None
        commits = repo.get_new_branch_commits(project.branches, measured or [])
    elif spec == "TAGS":
        commits = list(repo.get_tags().values())[::-1]
    elif spec is None or spec == "HEAD":
        try:
            commits = list(map(repo.get_hash_from_name, ["HEAD"] if spec else project.branches))
        except NoSuchNameError as error:
            raise util.UserError(f"Unknown branch {error} in configuration") from None
    elif spec.startswith("HASHFILE:"):
        commits = list(_listed(repo, spec.removeprefix("HASHFILE:")))
    else:
        commits = git.commits(Path(repo._path), spec, notify)
    if options.date_period is not None:
        commits = repo.filter_date_period(commits, options.date_period, measured)
    commits = list(dict.fromkeys(commits))
    return commits if options.steps is None else util.pick_n(commits, options.steps)


def _listed(repo: Git, name: str) -> Iterator[str]:
    if name != "-" and not Path(name).is_file():
        raise util.UserError(f'Requested commit hash file "{name}" is not a file')
    for word in (sys.stdin.read() if name == "-" else Path(name).read_text("utf-8-sig")).split():
        try:
            yield repo.get_hash_from_name(word)
        except NoSuchNameError:
            log.warning(f"Unknown commit hash {word} in input file")


def oldest_first(repo: Git, commits: Sequence[str]) -> list[str]:
    places = repo.get_revisions(set(commits)) if commits[1:] else {}
    given = commits[::-1]  # The order of any that git cannot place.
    return sorted(given, key=lambda commit: places.get(commit, sys.maxsize))
