"""`asv continuous`: measures two commits together, and exits with the verdict."""

from typing import Any

from asv import util
from asv.repo import NoSuchNameError, get_repo
from asv_runner.console import color_print

from ...model.verdicts import Status
from . import compare
from .run import run as measure

CHANGED = "SOME BENCHMARKS HAVE CHANGED SIGNIFICANTLY."


def run(
    conf: Any,
    branch: str | None,
    base: str | None,
    factor: float,
    split: bool,
    only_changed: bool,
    sort: str,
    use_stats: bool,
    **flags: Any,
) -> int:
    repo = get_repo(conf)
    repo.pull()
    try:
        head = repo.get_hash_from_name(branch or conf.branches[0])
        parent = repo.get_hash_from_name(base) if base else repo.get_hash_from_parent(head)
    except NoSuchNameError as error:
        raise util.UserError(f"Unknown commit {error}") from None
    found: dict[str, Any] = {}
    if failure := measure(conf, range_spec=[head, parent], _returns=found, **flags):
        return failure
    outcome = compare.print_table(
        conf,
        parent,
        head,
        factor,
        split,
        machine=found["machine_params"]["machine"],
        only_changed=only_changed,
        sort=sort,
        use_stats=use_stats,
        env_names=[env.name for env in found["environments"]],
        commit_names={commit: repo.get_name_from_hash(commit) for commit in (parent, head)},
        cases={case.name for case in found["benchmarks"].cases()},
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
