"""What surrounds every asv command: its settings, its locks, and one line for each error."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from asv import util

from ..cluster import joining as clusters
from ..errors import KbenchError
from ..history.store import reading
from ..measure import discovery as suite
from ..project import environment, requirements
from ..report.progress import notify
from ..system import git, locks, privacy, safeguards, settings

# The commands that build or measure, and would disturb a measurement.
EXCLUSIVE_COMMANDS = {"Run", "Continuous", "Find", "Profile", "Setup", "Check"}


def check_patterns(patterns: str | list[str]) -> None:
    """asv would find out with a traceback, and only after building an environment."""
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise KbenchError(f"{pattern!r} is not a regular expression: {error}") from None


def _listed_settings(conf: Any) -> list[str]:
    ours = getattr(conf, "kbench", None)
    names = ours.get("settings", []) if isinstance(ours, dict) else []
    if not (isinstance(names, list) and all(re.fullmatch(r"\w+", str(x)) for x in names)):
        raise KbenchError('"settings" in asv.conf.json must be a list of variables\' names')
    for name in filter(privacy.says_secret, map(str, names)):
        raise KbenchError(
            f'"settings" in asv.conf.json has {name}, whose name says that it is a secret; '
            "its value is never stored, so remove it from the list or rename it"
        )
    return list(map(str, names))


def adopt(conf: Any) -> None:
    """Fills in the configuration, and tells all that this process starts of the project."""
    os.environ[settings.PROJECT] = conf.project
    os.environ[settings.LISTED] = " ".join(_listed_settings(conf))
    os.environ[settings.DECLARED] = " ".join(itertools.chain(*environment.matrix_variables(conf)))
    os.environ[environment.UNLABELLED] = "1" if reading.are_unlabelled(conf) else ""
    if conf.build_command is None:
        conf.build_command = requirements.BUILD_COMMAND
    if conf.install_command is None:
        conf.install_command = requirements.INSTALL_COMMAND
    if tuning := os.environ.get(name := settings.tuning_variable(conf.project)):
        os.environ[name] = str(settings.tuning_folder(conf.project) or tuning)  # Workers move.
    os.environ.setdefault("KBENCH_DATA_CACHE", str(Path(conf.env_dir).resolve().parent / "data"))


def machine(notify: locks.Notify) -> contextlib.AbstractContextManager[None]:
    return locks.machine_to_ourselves(notify, shared=clusters.has_a_scheduler())


@contextlib.contextmanager
def measuring(conf: Any, notify: locks.Notify) -> Iterator[None]:
    """What a command that builds or measures needs, once it has the `machine`."""
    with locks.folder_to_ourselves(conf.env_dir, notify):
        safeguards.require_disk_space(Path(conf.env_dir))
        with clusters.joined(conf):
            environment.choose_whole_processes(conf)
            yield


@safeguards.ending_with_the_reader()
def guarded(run: Callable[..., Any], conf: Any, args: Any, **options: Any) -> Any:
    os.environ["KBENCH_QUICK"] = "1" if getattr(args, "quick", False) else ""
    try:
        adopt(conf)
        with contextlib.ExitStack() as stack:
            git.require_git()
            check_patterns(getattr(args, "bench", None) or [])
            if run.__qualname__.startswith("Show."):
                args.bench = suite.with_exact_names(args.bench or ())
            if run.__qualname__.partition(".")[0] in EXCLUSIVE_COMMANDS:
                stack.enter_context(machine(notify))
                stack.enter_context(measuring(conf, notify))
            return run(conf, args, **options)
    except KbenchError as error:
        raise util.UserError(str(error)) from None
    except KeyboardInterrupt:
        raise util.UserError("Interrupted.") from None
    except OSError as error:
        if safeguards.is_a_full_disk(error):
            raise util.UserError("the disk is full") from None
        raise
