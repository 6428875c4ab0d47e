"""`kbench list`: the cases that this machine can run, by the names that -b takes."""

import argparse
import collections

from ..measure import choice
from ..measure.survey import early_skips
from ..measure.testbed import Testbed
from ..project.building import Builder
from ..project.environment import first_environment, platform_of
from ..project.settings import Settings
from ..system import locks, safeguards
from ..units import counted, one_line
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
        commit = env.installed_commit_hash or project.commit_to_run()
        testbed, platform = Testbed(project), platform_of(env)
        cases = choice.discover(testbed, env, [commit], args.bench).cases
        cases = [case for case in cases if not case.missing_hardware(platform)]
        with testbed.runner(platform) as runner:
            skips = early_skips(runner, cases, Builder(project, env).without_project())
    for case in cases:
        if case not in skips:
            print(case.name)
    for cause, count in collections.Counter(skip.cause for skip in skips.values()).items():
        safeguards.say(one_line(f"Left out {counted(count, 'case')}: {cause}"))
    return 0
