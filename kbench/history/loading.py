"""Loads the stored results for a command, and tells the user what it had to leave out."""

from collections.abc import Collection

from asv.console import log

from ..errors import KbenchError
from ..project.log import notify
from ..project.project import Project
from ..system import git
from . import regressions
from .regressions import Verdict
from .store import reading
from .store.reading import Stored


def _require_commits_on_a_branch(project: Project, stored: Stored) -> None:
    """After a rebase, asv would replace a good site with an empty one."""
    measured = {file.commit for file in stored.files}
    histories = (
        project.repository([branch]).get_branch_commits(branch) for branch in project.branches
    )
    if all(map(measured.isdisjoint, histories)):
        names = " or ".join(map(project.repository().get_branch_name, project.branches))
        raise KbenchError(f"no result is of a commit on {names}; run `kbench run`")


def stored_results(project: Project, range_spec: str | None = None) -> Stored:
    commits = set(git.commits(project.checkout, range_spec, notify)) if range_spec else None
    stored = reading.load(project, commits)
    for problem in stored.problems:
        log.warning(problem)
    for pattern, names in stored.withheld.items():
        log.warning(f"{pattern} holds the value of {', '.join(names)}, which is left out")
    if stored.withheld:
        log.warning(
            "If one is a secret, replace it. If it is harmless, add its name to "
            '"kbench": {"settings": [...]} in asv.conf.json'
        )
    if not stored.files:
        where = f" for {range_spec}" if range_spec else ""
        raise KbenchError(f"there are no results{where} in {project.results_dir}")
    _require_commits_on_a_branch(project, stored)
    return stored


def verdict(project: Project, only: Collection[str] | None = None) -> Verdict:
    """Returns the verdict on what began at those commits, or at any."""
    judged, left_out = regressions.judge(project, stored_results(project), only=only)
    for line in left_out:
        notify(line)
    return judged
