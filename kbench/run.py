"""`kbench run`: set-up, `asv run`, a comparison of the range's ends, and the site."""

import argparse
import contextlib
import hashlib
import io
import os
import re
from pathlib import Path
from typing import Any

import asv.commands
import asv.commands.run
from asv import util
from asv.commands.compare import Compare
from asv.config import Config
from asv.console import log
from asv.environment import get_environments
from asv.machine import Machine
from asv.repo import get_repo
from asv.results import Results, get_existing_hashes

from . import history, plugin, report, safeguards
from .errors import KbenchError
from .progress import NO_BUILD, Progress, failures

CONFIG = "asv.conf.json"
DEFAULT_RANGE = "HEAD~3..HEAD"
CLONES = Path(".kbench")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kbench run [RANGE] [--repo URL] [flags of asv run]"
    parser.epilog = (
        f"RANGE is a git range, by default {DEFAULT_RANGE}. Every other flag goes to `asv run`, "
        "such as -b REGEX to choose benchmarks. After an interrupt, the same command resumes."
    )
    parser.add_argument(
        "--repo", metavar="URL", help=f"benchmark this repository, in a clone under {CLONES}/"
    )
    parser.set_defaults(others=[])


def find_config(url: str | None, given: str | None) -> Path:
    if given and url:
        raise KbenchError("give --repo or --config, not both")
    if given:
        return Path(given).resolve()
    folders = [history.clone(url, CLONES).resolve()] if url else [Path.cwd(), *Path.cwd().parents]
    for folder in folders:
        if (folder / CONFIG).is_file():
            return folder / CONFIG
    if url:
        raise KbenchError(f"{url} has no {CONFIG}, so it has no suite to run")
    raise KbenchError(f"there is no {CONFIG} here or above; run in a checkout, or give --repo URL")


def _choose_commits(conf: Config, args: argparse.Namespace) -> list[str]:
    """As asv would. It is done here so that a resumed run leaves out, and never adds, commits."""
    spec = args.range or DEFAULT_RANGE
    if spec in ("EXISTING", "TAGS") or spec.startswith("HASHFILE:"):
        raise KbenchError(f"{spec} is not a range with two ends; use `asv run {spec}`")
    try:
        repo = get_repo(conf)
    except util.UserError:
        raise KbenchError(f"{Path(conf.repo).resolve()} is not a git repository") from None
    if spec in ("NEW", "ALL"):
        done = get_existing_hashes(conf.results_dir) if spec == "NEW" else []
        commits = repo.get_new_branch_commits(conf.branches, done)
    else:
        commits = repo.get_hashes_from_range("-1 HEAD" if spec == "HEAD" else spec)
    if args.date_period:
        commits = repo.filter_date_period(commits, args.date_period)
    if args.steps:
        commits = util.pick_n(commits, args.steps)
    if not commits:
        raise KbenchError(f"there are no commits in {spec}")
    args.date_period = args.steps = None
    return commits


def _journal(conf: Config, *identity: object) -> Path:
    """Only the same command, on the same suite with the same settings, resumes a run."""
    digest = hashlib.sha256(repr((identity, os.environ.get("KBENCH_LARGE"))).encode())
    for path in sorted(Path(conf.benchmark_dir).rglob("*")):
        if path.suffix in (".py", ".toml"):
            digest.update(path.read_bytes())
    return Path(conf.env_dir).parent / "unfinished" / f"{digest.hexdigest()[:16]}.json"


def _measure(args: argparse.Namespace, progress: Progress) -> int:
    unbuilt: set[tuple[str, str]] = set()

    def note_unbuilt(skip: Any, benchmarks: Any, env: Any, results: Any) -> Any:
        unbuilt.add((results.commit_hash, results.env_name))
        return skip(benchmarks, env, results=results)

    def note_stored(save: Any, results: Any, folder: str) -> None:
        if failures(results):  # A disk that filled meanwhile is no fault of the commit's.
            safeguards.require_disk_space(Path(folder))
        save(results, folder)
        key = results.commit_hash, results.env_name
        progress.record(*key, [NO_BUILD] if key in unbuilt else failures(results))

    plugin.wrap(asv.commands.run, "skip_benchmarks", note_unbuilt)
    plugin.wrap(Results, "save", note_stored)
    # Interleaved rounds store a commit several times, so a stored one may be unfinished.
    args.range = progress.commits if args.interleave_rounds else progress.remaining()
    if finished := len(progress.commits) - len(args.range):
        plugin.notify(f"Resuming: {finished} of {len(progress.commits)} commits are finished")
    return (args.func(args) or 0) if args.range else 0


def _compare(conf: Config, args: argparse.Namespace, commits: list[str], names: list[str]) -> None:
    machine = Machine.load(machine_name=args.machine).machine
    table = io.StringIO()
    log.flush()
    with contextlib.redirect_stdout(table):
        Compare.print_table(
            conf, commits[-1], commits[0], factor=1.1, split=True, machine=machine, env_names=names
        )
    for line in table.getvalue().splitlines():
        if not re.match(r"\|\s*\|\s*n/a\s*\|\s*n/a\s*\|", line):  # Skipped at both ends.
            print(line.rstrip())


def _run(config: Path, args: argparse.Namespace, flags: list[str]) -> int:
    conf = Config.load(str(config))
    commits = _choose_commits(conf, args)
    names = [env.name for env in get_environments(conf, args.env_spec, verbose=False)]
    progress = Progress(_journal(conf, commits, names, flags), commits, names, plugin.notify)
    status = _measure(args, progress)
    if status == 1:  # asv has said why it ran nothing.
        return 2
    problems = progress.problems()
    built = [commit for commit in commits if NO_BUILD not in problems.get(commit, ())]
    if not args.dry_run and Path(conf.results_dir, "benchmarks.json").exists():
        if len(built) > 1:
            _compare(conf, args, built, names)
        report.publish(conf)
    for commit, lines in problems.items():
        for line in lines:
            print(f"kbench: commit {commit[:8]}: {line}")
    progress.close()
    return 1 if status or problems else 0


def main(args: argparse.Namespace) -> int:
    history.require_git()
    asv_args = asv.commands.make_argparser()[0].parse_args(["run", *args.others])
    log.enable(asv_args.verbose)
    plugin.setup()
    try:
        with safeguards.machine_to_ourselves(plugin.notify):
            safeguards.require_disk_space(Path.cwd())
            config = find_config(args.repo, asv_args.config)
            asv_args.config = str(config)
            with contextlib.chdir(config.parent):
                return _run(config, asv_args, args.others)
    except util.UserError as error:
        if str(error) == "Interrupted.":
            raise KeyboardInterrupt from None
        raise KbenchError(str(error)) from None
    finally:
        log.flush()
