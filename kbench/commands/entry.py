"""How a command gets its project, and the machine or the cluster to itself."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from asv import util
from asv.config import Config
from asv.console import log
from asv.plugin_manager import plugin_manager

from .. import features
from ..errors import KbenchError
from ..measure.testbed import Testbed
from ..project import config_file
from ..project.log import notify
from ..project.project import Project
from ..project.settings import Settings
from ..system import git, locks, safeguards
from . import environ

CONFIG = "asv.conf.json"
CLONES = Path(".kbench")
LOADER = "asv.plugins.kbench_loader"


def nearest_config(folder: Path) -> Path | None:
    """Returns the configuration in that folder, or else in the nearest one above it."""
    return next(filter(Path.is_file, (each / CONFIG for each in (folder, *folder.parents))), None)


def find_config(url: str | None, given: str | None) -> Path:
    if given and url:
        raise KbenchError("give --repo or --config, not both")
    if given:
        if not Path(given).is_file():
            raise KbenchError(f"there is no file {Path(given).resolve()}")
        return Path(given).resolve()
    path = git.clone(url, CLONES).resolve() / CONFIG if url else nearest_config(Path.cwd())
    if path and path.is_file():
        return path
    if url:
        raise KbenchError(f"{url} has no {CONFIG}, so it has no suite to run")
    raise KbenchError(f"there is no {CONFIG} here or above; run in a checkout, or give --repo URL")


def speak(verbose: bool = False) -> None:
    """Turns asv's log on. Doing so twice would print every line twice."""
    if not any(handler.emit == log._stream_formatter for handler in log._logger.handlers):
        log.enable(verbose)


@contextlib.contextmanager
def opened(path: Path, settings: Settings) -> Iterator[Project]:
    """Yields the project, in its folder and with its plugins. asv's errors become kbench's."""
    git.require_git()
    speak()
    try:
        with contextlib.chdir(path.parent):
            config = Config.from_json(config_file.settings(path))
            for plugin in config.plugins:
                if plugin.startswith("kbench.") and LOADER not in sys.modules:
                    raise KbenchError(
                        f'this asv cannot find "{plugin}", and its commands would run without it; '
                        f'write ".{plugin}" in {path}'
                    )
                plugin_manager.import_plugin(plugin)
            yield Project.read(config, settings)
    except util.UserError as error:
        raise KbenchError(str(error)) from None
    finally:
        log.flush()


@contextlib.contextmanager
def opened_quietly(given: str | None, settings: Settings) -> Iterator[Project]:
    """Yields the same, for a command that prints only its result. asv's log goes beside that."""
    path = find_config(None, given)
    with contextlib.redirect_stdout(sys.stderr), opened(path, settings) as project:
        yield project


@contextlib.contextmanager
def testbed_of(project: Project, notify: locks.Notify) -> Iterator[Testbed]:
    """Yields what a command builds and measures with, once it has the machine to itself."""
    with locks.folder_to_ourselves(project.env_dir, notify):
        safeguards.require_disk_space(project.env_dir)
        if project.settings.names_a_cluster:
            with features.load("cluster.joining").joined(project) as testbed:
                yield testbed
        else:
            if share := project.share_of_host:
                notify(f"This run has {share}, so its results are a series of their own")
            yield Testbed(project)


@contextlib.contextmanager
def alone_with(project: Project) -> Iterator[Testbed]:
    """Yields the testbed of one of asv's commands."""
    with (
        environ.machine_to_ourselves(project.settings, notify) as settings,
        testbed_of(project.with_settings(settings), notify) as testbed,
    ):
        yield testbed


@contextlib.contextmanager
def measuring(given: str | None, settings: Settings) -> Iterator[Testbed]:
    """Yields the testbed of one of kbench's commands that prints only its result."""
    find_config(None, given)  # A slip is refused before any wait for the machine.
    with (
        environ.machine_to_ourselves(settings, safeguards.say) as settings,
        opened_quietly(given, settings) as project,
        testbed_of(project, safeguards.say) as testbed,
    ):
        yield testbed
