"""An asv project, as kbench's own commands use it."""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import asv.commands
from asv import util
from asv.commands.run import Run
from asv.config import Config
from asv.console import log
from asv.environment import get_environments
from asv.plugin_manager import plugin_manager

from ..asv_hooks import patches
from ..errors import KbenchError
from ..project import config_file, environment
from ..project.environment import platform_of as platform_of
from ..report.site.index import repository
from ..system import git
from ..system.safeguards import say
from . import guards
from .asv.options import Options, choose_commits

CONFIG = "asv.conf.json"
CLONES = Path(".kbench")
LOADER = "asv.plugins.kbench_loader"


def find_config(url: str | None, given: str | None) -> Path:
    if given and url:
        raise KbenchError("give --repo or --config, not both")
    if given:
        if not Path(given).is_file():
            raise KbenchError(f"there is no file {Path(given).resolve()}")
        return Path(given).resolve()
    folders = [git.clone(url, CLONES).resolve()] if url else [Path.cwd(), *Path.cwd().parents]
    for folder in folders:
        if (folder / CONFIG).is_file():
            return folder / CONFIG
    if url:
        raise KbenchError(f"{url} has no {CONFIG}, so it has no suite to run")
    raise KbenchError(f"there is no {CONFIG} here or above; run in a checkout, or give --repo URL")


def speak(verbose: bool = False) -> None:
    """Turns asv's log on. Doing so twice would print every line twice."""
    if not any(handler.emit == log._stream_formatter for handler in log._logger.handlers):
        log.enable(verbose)


@contextlib.contextmanager
def opened(config: Path) -> Iterator[Config]:
    """asv's configuration, in its folder and with its plugins. asv's errors become kbench's."""
    git.require_git()
    speak()
    try:
        with contextlib.chdir(config.parent):
            patches.apply()
            conf = Config.from_json(config_file.settings(config))
            for plugin in conf.plugins:
                if plugin.startswith("kbench.") and LOADER not in sys.modules:
                    raise KbenchError(
                        f'this asv cannot find "{plugin}", and its commands would run without it; '
                        f'write ".{plugin}" in {config}'
                    )
                plugin_manager.import_plugin(plugin)
            guards.adopt(conf)
            yield conf
    except util.UserError as error:
        if str(error) == "Interrupted.":
            raise KeyboardInterrupt from None
        raise KbenchError(str(error)) from None
    finally:
        log.flush()


@contextlib.contextmanager
def measuring(given: str | None) -> Iterator[Config]:
    """`opened`, for a command that has the machine to itself and prints only its result."""
    config = find_config(None, given)
    with (
        guards.machine(say),
        contextlib.redirect_stdout(sys.stderr),
        opened(config) as conf,
        guards.measuring(conf, say),
    ):
        yield conf


def run_flags(flags: Sequence[str]) -> argparse.Namespace:
    return asv.commands.make_argparser()[0].parse_args(["run", *flags])


def commits_to_run(conf: Config, args: argparse.Namespace) -> list[str]:
    options = Options(args.range, args.steps, args.date_period)
    return choose_commits(conf, repository(conf, [] if args.dry_run else conf.branches), options)


def run(conf: Config, args: argparse.Namespace, began: int) -> dict[str, Any]:
    """`asv run`, less what the run that began at that time has stored. Returns what it found."""
    found: dict[str, Any] = {}
    Run.run_from_conf_args(conf, args, resumes=began, _returns=found)
    return found


def environment_names(conf: Config, spec: list[str] | None) -> list[str]:
    return [env.name for env in get_environments(conf, spec, verbose=False)]


def platform() -> str:
    return environment.device().platform
