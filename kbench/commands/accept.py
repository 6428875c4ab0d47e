"""`kbench accept`: stops listing what one commit made slower, failing, lost or unjudged."""

import argparse
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import KbenchError
from ..history import acceptance, loading
from ..history.regressions import Verdict
from ..history.series import Commit
from ..project.selection import with_exact_names
from ..project.settings import Settings
from ..report import changes, entries
from ..system import git
from ..units import counted, one_line
from . import entry
from .arguments import add_cases


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"It appends to {acceptance.FILE}, beside asv's configuration."
    parser.add_argument("commit", metavar="COMMIT", help="as `kbench regressions` names it")
    add_cases(parser)
    parser.add_argument(
        "--config", metavar="FILE", help="asv's configuration (default: the nearest)"
    )


class _OpenCase(NamedTuple):
    commit: Commit
    names: list[str]  # Two, where `default` took its implementation.
    remark: str


def _open(verdict: Verdict) -> Iterator[_OpenCase]:
    for slowdown in verdict.slowdowns:
        for step in slowdown.steps:
            names = [either.series.case.name for either in (step, step.twin) if either]
            yield _OpenCase(slowdown.commit, names, changes.size(step))
    for outage in verdict.listed_outages:
        for series in outage.series:
            yield _OpenCase(outage.commit, [series.case.name], entries.STATES[outage.outcome])
    for doubt in verdict.doubts:
        for series in doubt.series:
            yield _OpenCase(doubt.commit, [series.case.name], f"not judged: {doubt.kind}")


def main(args: argparse.Namespace, settings: Settings) -> int:
    patterns = with_exact_names(args.bench or [""])
    with entry.opened_quietly(args.config, settings) as project:
        wanted = git.resolve(project.checkout, args.commit)
        verdict = loading.verdict(project, {wanted})
        cases = [case for case in _open(verdict) if case.commit.hash == wanted]
        if not cases:
            raise KbenchError(f"nothing is open at {wanted[:8]}; see `kbench regressions`")
        remarks: dict[str, str] = {}
        for case in cases:
            if any(re.search(pattern, name) for pattern in patterns for name in case.names):
                for name in case.names:
                    remarks.setdefault(name, case.remark)
        if not remarks:
            raise KbenchError(f"-b matches none of the cases that are open at {wanted[:8]}")
        commit = cases[0].commit
        acceptance.record(commit, remarks)
    left = len({case.names[0] for case in cases} - remarks.keys())
    print(f"Accepted at {commit.short} {one_line(commit.subject)}:")
    print(*(f"  {one_line(f'{name}  {remark}')}" for name, remark in remarks.items()), sep="\n")
    if left:
        print(f"Still open there: {counted(left, 'case')}.")
    print(f"Commit {project.home / acceptance.FILE}, and publish again.")
    return 0
