"""`kbench ci`: the steps of the workflows that `kbench init --github` writes."""

import argparse
from pathlib import Path

from ..errors import KbenchError
from ..project.settings import Settings
from . import history, pull_request, site
from .job import Job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    steps = parser.add_subparsers(dest="step", required=True)

    def step(name: str, summary: str) -> argparse.ArgumentParser:
        return steps.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    step("restore", f"take this machine's results from the branch {history.RESULTS}")
    step("measure", "measure what the newest commits lack")
    step("store", f"add a run's results to the branch {history.RESULTS}").add_argument(
        "folder", type=Path, help="the results that the run handed on"
    )
    step(
        "publish", f"build the site from all stored results, on the branch {site.SITE}"
    ).add_argument(
        "--folder",
        type=site.folder_name,
        default=".",
        help="where on the branch (default: the top)",
    )
    step(
        "judge", "compare HEAD with its merge base; other flags go to `kbench compare`"
    ).add_argument("folder", type=Path, help="where to leave the verdict")
    step("comment", "show a finished run's verdict on its pull request").add_argument(
        "folder", type=Path, help="what `judge` left, which is not trusted and may be missing"
    )
    parser.set_defaults(others=[])


def main(args: argparse.Namespace, settings: Settings) -> int:
    job = Job(settings)
    job.variable("GITHUB_ACTIONS")  # These steps push, and move the checkout.
    if args.step == "judge":
        return pull_request.judge(job, args.folder, args.others)
    if args.others:
        raise KbenchError(f"unrecognized arguments: {' '.join(args.others)}")
    if args.step == "measure":
        return history.measure(job)
    if args.step == "restore":
        history.restore(job)
    elif args.step == "store":
        history.store(args.folder)
    elif args.step == "publish":
        site.publish(job, args.folder)
    else:
        pull_request.comment(job, args.folder)
    return 0
