"""`kbench accept`: stops listing what one commit made slower, failing, lost or unjudged."""

import argparse
import re
from collections.abc import Iterator, Sequence

from ..errors import KbenchError
from ..history import acceptance, loading
from ..history.regressions import Verdict
from ..history.series import Commit, Series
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


def _open(verdict: Verdict) -> Iterator[tuple[Commit, Sequence[Series], str]]:
    """Yields each open case with its series: two, where `default` took its implementation."""
    for slowdown in verdict.slowdowns:
        for step in slowdown.steps:
            yield slowdown.commit, [x.series for x in (step, step.twin) if x], changes.size(step)
    for outage in verdict.outages:
        yield from ((outage.commit, [x], entries.STATES[outage.status]) for x in outage.series)
    for doubt in verdict.doubts:
        yield from ((doubt.commit, [x], f"not judged: {doubt.kind}") for x in doubt.series)


def main(args: argparse.Namespace, settings: Settings) -> int:
    patterns = with_exact_names(args.bench or [""])
    with entry.opened_quietly(args.config, settings) as project:
        wanted = git.resolve(project.checkout, args.commit)
        found = [
            item for item in _open(loading.verdict(project, {wanted})) if item[0].hash == wanted
        ]
        if not found:
            raise KbenchError(f"nothing is open at {wanted[:8]}; see `kbench regressions`")
        remarks: dict[str, str] = {}
        for _, series, remark in found:
            if any(re.search(pattern, x.case.name) for pattern in patterns for x in series):
                remarks |= {x.case.name: remarks.get(x.case.name, remark) for x in series}
        if not remarks:
            raise KbenchError(f"-b matches none of the cases that are open at {wanted[:8]}")
        commit, _, _ = found[0]
        acceptance.record(commit, remarks)
    left = len({series[0].case.name for _, series, _ in found} - remarks.keys())
    print(f"Accepted at {commit.short} {one_line(commit.subject)}:")
    print(*(f"  {one_line(f'{name}  {remark}')}" for name, remark in remarks.items()), sep="\n")
    if left:
        print(f"Still open there: {counted(left, 'case')}.")
    print(f"Commit {project.home / acceptance.FILE}, and publish again.")
    return 0
