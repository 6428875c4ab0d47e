"""`kbench list`: the cases that this machine can run, by the names that -b takes."""

import argparse

from ..measure import choice
from ..measure.testbed import Testbed
from ..project.environment import first_environment, platform_of
from ..project.settings import Settings
from ..system import git, locks, safeguards
from . import entry, environ
from .arguments import add_selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Quote a name, and give it to -b of any command."
    add_selection(parser)


def main(args: argparse.Namespace, settings: Settings) -> int:
    with (
        environ.machine_to_ourselves(settings, safeguards.say) as settings,
        entry.opened_quietly(args.config, settings) as project,
        locks.folder_to_ourselves(project.env_dir, safeguards.say),
    ):
        env = first_environment(project, args.environment)
        # The suite is the same beside every commit, so one that is built already will do.
        commit = env.installed_commit_hash or git.resolve(project.repo, "HEAD")
        cases = choice.discover(Testbed(project), env, [commit], args.bench).cases
    for case in cases:
        if not case.missing_hardware(platform_of(env)):
            print(case.name)
    return 0
