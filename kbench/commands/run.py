"""`kbench run`: set-up, `asv run`, the site, and a summary."""

import argparse
import contextlib
import hashlib
import os
import time
from pathlib import Path
from typing import Any

from ..errors import KbenchError
from ..project.adapted import Adapted
from ..report import summary
from ..report.progress import notify
from ..system import locks, safeguards
from . import entry as project
from . import guards
from .arguments import add_cluster, with_cluster
from .asv import publish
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


def _journal(conf: Any, *identity: object) -> Path:
    """Only the same command, on the same suite with the same settings, resumes a run."""
    settings = [os.environ.get(name) for name in ("KBENCH_LARGE", "KBENCH_REMEASURE")]
    digest = hashlib.sha256(repr((identity, settings)).encode())
    for path in (*sorted(Path(conf.benchmark_dir).rglob("*")), *Adapted.of(conf).every_file):
        if path.suffix in (".py", ".toml"):
            digest.update(path.read_bytes())
    return Path(conf.env_dir).parent / "unfinished" / digest.hexdigest()[:16]


def _run(conf: Any, args: argparse.Namespace, flags: list[str]) -> int:
    guards.check_patterns(args.bench or [])
    environments = project.environment_names(conf, args.env_spec)
    if not (args.range or all(name.startswith("existing-") for name in environments)):
        args.range = DEFAULT_RANGE
    spec = args.range
    commits = project.commits_to_run(conf, args)
    # The journal holds when the run began, which each of its results records.
    journal = _journal(conf, environments, spec if spec == "NEW" else commits, flags)
    if journal.exists():
        notify("Resuming: what this command has stored is kept")
        began, *commits = journal.read_text().split()
    elif not commits:
        if spec != "NEW":
            raise KbenchError(f"there are no commits in {spec}")
        print("There is no new commit to measure.")
        return 0
    else:
        began = str(round(1000 * time.time()))
        journal.parent.mkdir(parents=True, exist_ok=True)
        safeguards.write_text(journal, " ".join([began, *commits]))
    if spec:
        args.range, args.date_period, args.steps = commits, None, None
    found = project.run(conf, args, int(began))
    if not found.get("is_unfinished"):  # Else the same command takes up what was given up.
        journal.unlink()
    if "failures" not in found:  # It was only to discover.
        return 0
    troubles = [*found["failures"], *found["losses"]]
    if not (found["has_results"] or any(troubles)):
        print("Nothing was measured.")
        return NOTHING_MEASURED
    if found["saved"]:
        site = publish.write(conf)
        lines = summary.lines(found["commits"], troubles, site.verdict, site.directions())
    else:
        lines = summary.lines(found["commits"], troubles, None)
    print("", *lines, sep="\n")
    return 1 if any(troubles) else 0


def main(args: argparse.Namespace) -> int:
    asv_args = project.run_flags(args.others)
    project.speak(asv_args.verbose)
    with (
        with_cluster(args),
        guards.machine(notify),
        # Updating the clone would change the suite under another node's run.
        locks.folder_to_ourselves(CLONES, notify) if args.repo else contextlib.nullcontext(),
    ):
        safeguards.require_disk_space(Path.cwd())
        with (
            project.opened(find_config(args.repo, asv_args.config)) as conf,
            guards.measuring(conf, notify),
        ):
            return _run(conf, asv_args, args.others)
