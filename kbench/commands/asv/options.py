"""The flags of `asv run`, and the commits that they choose."""

import dataclasses
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from asv import util
from asv.console import log
from asv.repo import NoSuchNameError
from asv.results import get_existing_hashes

from ...errors import KbenchError
from ...history.store import reading
from ...report.progress import notify
from ...system import git


@dataclasses.dataclass
class Options:
    """asv's flags, under the names that `Run.run` has for them."""

    range_spec: str | list[str] | None = None
    steps: int | None = None
    date_period: float | None = None
    bench: list[str] | None = None
    attribute: dict[str, Any] | None = None
    parallel: int = 1
    show_stderr: bool = False
    quick: bool = False
    profile: bool = False
    env_spec: list[str] | None = None
    set_commit_hash: str | None = None
    dry_run: bool = False
    machine: str | None = None
    _machine_file: str | None = None
    skip_successful: bool = False
    skip_failed: bool = False
    skip_existing_commits: bool = False
    record_samples: bool = False  # Samples are always recorded,
    interleave_rounds: bool | None = False  # and always interleaved.
    append_samples: bool = False
    pull: bool = True
    launch_method: str | None = None
    durations: float = 0
    _returns: dict[str, Any] = dataclasses.field(default_factory=dict)
    # For `kbench run`: results of the run that began at this time are kept.
    resumes: int | None = None

    def __post_init__(self) -> None:
        self.began = self.resumes or round(1000 * time.time())


def require_branches(repo: Any, branches: Sequence[str | None]) -> None:
    """asv would end in a traceback, and only once all is measured."""
    for name in map(repo.get_branch_name, branches) if repo.dvcs == "git" else ():
        if name != "HEAD" and not git.exists(Path(repo._path), name):
            raise KbenchError(
                f"asv follows the branch {name!r}, and the repository has none; create it, or "
                'set "branches" in asv.conf.json, for example to ["HEAD"]'
            )


def choose_commits(conf: Any, repo: Any, options: Options) -> list[str]:
    """As asv reads a range, newest first."""
    spec, measured = options.range_spec, None
    if isinstance(spec, list):
        commits = spec
    elif spec == "EXISTING":
        commits = get_existing_hashes(conf.results_dir)
    elif spec in ("NEW", "ALL"):
        require_branches(repo, conf.branches)
        measured = list(reading.finished_commits(conf.results_dir)) if spec == "NEW" else None
        commits = repo.get_new_branch_commits(conf.branches, measured or [])
    elif spec == "TAGS":
        commits = list(repo.get_tags().values())[::-1]
    elif spec is None or spec == "HEAD":
        try:
            commits = list(map(repo.get_hash_from_name, ["HEAD"] if spec else conf.branches))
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


def _listed(repo: Any, name: str) -> Iterator[str]:
    if name != "-" and not Path(name).is_file():
        raise util.UserError(f'Requested commit hash file "{name}" is not a file')
    for word in (sys.stdin.read() if name == "-" else Path(name).read_text("utf-8-sig")).split():
        try:
            yield repo.get_hash_from_name(word)
        except NoSuchNameError:
            log.warning(f"Unknown commit hash {word} in input file")


def oldest_first(repo: Any, commits: Sequence[str]) -> list[str]:
    places = repo.get_revisions(set(commits)) if commits[1:] else {}
    given = commits[::-1]  # The order of any that git cannot place.
    return sorted(given, key=lambda commit: places.get(commit, sys.maxsize))
