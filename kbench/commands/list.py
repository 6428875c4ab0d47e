"""`kbench list`: the cases that this machine can run, by the names that -b takes."""

import argparse
import contextlib
import sys
from pathlib import Path

from ..measure import choice
from ..project import building
from ..report.progress import notify
from ..system import git, locks
from . import entry as project
from .arguments import add_selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Quote a name, and give it to -b of any command."
    add_selection(parser)


def main(args: argparse.Namespace) -> int:
    with (
        contextlib.redirect_stdout(sys.stderr),
        project.opened(project.find_config(None, args.config)) as conf,
        locks.machine_to_ourselves(notify),
        locks.folder_to_ourselves(conf.env_dir, notify),
    ):
        env = building.environment(conf, args.environment)
        # The suite is the same beside every commit, so one that is built already will do.
        commit = env.installed_commit_hash or git.resolve(Path(conf.repo), "HEAD")
        cases = choice.discover(conf, env, [commit], args.bench).cases
    for case in cases:
        if not case.missing_hardware(project.platform_of(env)):
            print(case.name)
    return 0
