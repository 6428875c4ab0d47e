"""`asv continuous`: measures two commits together, and exits with the verdict."""

from typing import Any

from asv import util
from asv.repo import NoSuchNameError, get_repo
from asv_runner.console import color_print

from ...measure.options import Options
from ...model.verdicts import Status
from ...project.project import Project
from .. import entry
from . import compare
from .run import SOMETHING_FAILED, measure_range

CHANGED = "SOME BENCHMARKS HAVE CHANGED SIGNIFICANTLY."


def main(
    project: Project,
    branch: str | None,
    base: str | None,
    factor: float,
    split: bool,
    only_changed: bool,
    sort: str,
    use_stats: bool,
    **flags: Any,
) -> int:
    repo = get_repo(project.asv)
    repo.pull()
    try:
        head = repo.get_hash_from_name(branch or project.branches[0])
        parent = repo.get_hash_from_name(base) if base else repo.get_hash_from_parent(head)
    except NoSuchNameError as error:
        raise util.UserError(f"Unknown commit {error}") from None
    with entry.alone_with(project) as testbed:
        measured = measure_range(testbed, Options(range_spec=[head, parent], **flags))
    if measured is None or measured.has_failed:
        return SOMETHING_FAILED if measured else 0
    outcome = compare.print_table(
        project,
        parent,
        head,
        factor,
        split,
        machine=measured.machine,
        only_changed=only_changed,
        sort=sort,
        use_stats=use_stats,
        env_names=[run.env.name for run in measured.runs],
        commit_names={commit: repo.get_name_from_hash(commit) for commit in (parent, head)},
        cases={case.name for run in measured.runs for case in run.recording.cases},
    )
    color_print("")
    if outcome.status == Status.SLOWER:
        color_print(f"{CHANGED}\nPERFORMANCE DECREASED.", "red")
    elif outcome.status == Status.NOT_JUDGED:
        color_print("NOT JUDGED.", "yellow")
    elif outcome.is_better:
        color_print(f"{CHANGED}\nPERFORMANCE INCREASED.", "green")
    else:
        color_print("BENCHMARKS NOT SIGNIFICANTLY CHANGED.", "green")
    return outcome.status
