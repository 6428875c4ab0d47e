"""`kbench run`: set-up, `asv run`, the site, and a summary."""

import argparse
import contextlib
import dataclasses
import hashlib
from pathlib import Path

from asv.commands import make_argparser
from asv.environment import get_environments

from ..errors import KbenchError
from ..history.ranges import choose_commits
from ..measure.options import Options
from ..measure.testbed import Testbed
from ..project.log import notify
from ..project.project import Project
from ..project.selection import check_patterns
from ..project.settings import Settings
from ..report import summary
from ..system import locks, safeguards
from . import entry, environ
from .arguments import add_cluster, with_cluster
from .asv import publish
from .asv.run import RunOutcome, measure_range
from .entry import CLONES, find_config

DEFAULT_RANGE = "HEAD~3..HEAD"
NOTHING_MEASURED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "kbench run [RANGE] [--repo URL] [--scheduler ADDRESS | --workers N] [flags of asv run]"
    )
    parser.epilog = (
        f"RANGE is a git range, by default {DEFAULT_RANGE}. Every other flag goes to `asv run`, "
        "such as -b REGEX to choose benchmarks. After an interrupt, the same command resumes."
    )
    parser.add_argument(
        "--repo", metavar="URL", help=f"benchmark this repository, in a clone under {CLONES}/"
    )
    add_cluster(parser)
    parser.set_defaults(others=[])


def _journal(project: Project, *identity: object) -> Path:
    """Returns the file that lets the same command, with the same suite and settings, resume."""
    switches = [
        project.settings.variables.get(name) for name in ("KBENCH_LARGE", "KBENCH_REMEASURE")
    ]
    digest = hashlib.sha256(repr((identity, switches)).encode())
    for path in (*sorted(project.suite_dir.rglob("*")), *project.layout.adapted.every_file):
        if path.suffix in (".py", ".toml"):
            digest.update(path.read_bytes())
    return project.env_dir / "unfinished" / digest.hexdigest()[:16]


def _summarise(project: Project, outcome: RunOutcome) -> int:
    recordings = [run.recording for run in outcome.runs]
    troubles = [recording.failures for recording in recordings] + [
        recording.losses for recording in recordings
    ]
    if not (outcome.has_results or any(troubles)):
        print("Nothing was measured.")
        return NOTHING_MEASURED
    verdict, directions = None, []
    if any(recording.ledger.saves for recording in recordings):
        site = publish.write(project)
        verdict, directions = site.verdict, site.directions()
    lines = summary.lines(outcome.commits, troubles, project.settings, verdict, directions)
    print("", *lines, sep="\n")
    return 1 if any(troubles) else 0


def _run(testbed: Testbed, options: Options, flags: list[str]) -> int:
    project = testbed.project
    check_patterns(options.bench or [])
    environments = [
        env.name for env in get_environments(project.asv, options.env_spec, verbose=False)
    ]
    if not (options.range_spec or all(name.startswith("existing-") for name in environments)):
        options = dataclasses.replace(options, range_spec=DEFAULT_RANGE)
    spec = options.range_spec
    if spec:
        project.require_builds()
    repo = project.repository([] if options.dry_run else project.branches)
    commits = choose_commits(project, repo, options)

    # The journal holds when the run began, which each of its results records.
    journal = _journal(project, environments, spec if spec == "NEW" else commits, flags)
    if journal.exists():
        notify("Resuming: what this command has stored is kept")
        began, *commits = journal.read_text().split()
        options = dataclasses.replace(options, began=int(began), resumes=True)
    elif commits:
        journal.parent.mkdir(parents=True, exist_ok=True)
        safeguards.write_text(journal, " ".join([str(options.began), *commits]))
    elif spec == "NEW":
        print("There is no new commit to measure.")
        return 0
    else:
        raise KbenchError(f"there are no commits in {spec}")
    if spec:
        options = dataclasses.replace(options, range_spec=commits, date_period=None, steps=None)

    outcome = measure_range(testbed, options)
    if not (outcome and any(run.recording.given_up for run in outcome.runs)):
        journal.unlink()  # Else the same command takes up what was given up.
    return _summarise(project, outcome) if outcome else 0


def main(args: argparse.Namespace, settings: Settings) -> int:
    parser, _ = make_argparser()
    asv_args = parser.parse_args(["run", *args.others])
    entry.speak(asv_args.verbose)
    with (
        environ.machine_to_ourselves(with_cluster(args, settings), notify) as settings,
        # Updating the clone would change the suite under another node's run.
        locks.folder_to_ourselves(CLONES, notify) if args.repo else contextlib.nullcontext(),
    ):
        safeguards.require_disk_space(Path.cwd())
        with (
            entry.opened(find_config(args.repo, asv_args.config), settings) as project,
            entry.testbed_of(project, notify) as testbed,
        ):
            return _run(testbed, Options.of_asv_run(asv_args), args.others)
