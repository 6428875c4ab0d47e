"""The entry of every asv command: it reads the project, and gives one line for each error."""

import argparse
from collections.abc import Callable
from typing import Any

from asv import util
from asv.config import Config

from ...errors import KbenchError
from ...project.project import Project
from ...project.selection import check_patterns
from ...system import git, safeguards
from .. import entry, environ


@safeguards.ending_with_the_reader()
def entered(command: Callable[..., Any], config: Config, args: argparse.Namespace) -> Any:
    try:
        project = Project.read(config, environ.read())
        git.require_git()
        check_patterns(getattr(args, "bench", None) or [])
        return command(project.asv, args)
    except KbenchError as error:
        raise util.UserError(str(error)) from None
    except KeyboardInterrupt:
        raise util.UserError("Interrupted.") from None
    except OSError as error:
        if safeguards.is_a_full_disk(error):
            raise util.UserError("the disk is full") from None
        raise


def on_a_testbed(command: Callable[..., Any], conf: Config, **flags: Any) -> Any:
    """Runs a command of asv's own that builds, and so would disturb a measurement."""
    with entry.alone_with(Project.of(conf)) as testbed:
        return command(testbed.project.asv, **flags)
