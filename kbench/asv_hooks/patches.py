"""Every place where asv is changed. It has no hooks for these, so its release is pinned.

One more patch has to be in place before kbench is imported: see autoload/kbench_loader.py.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import asv.environment
from asv import util
from asv.commands import Command
from asv.commands.asv_profiling import Profile
from asv.commands.check import Check
from asv.commands.compare import Compare
from asv.commands.continuous import Continuous
from asv.commands.find import Find
from asv.commands.publish import Publish
from asv.commands.rm import Rm
from asv.commands.run import Run
from asv.commands.setup import Setup
from asv.commands.show import Show
from asv.config import Config
from asv.environment import Environment
from asv.machine import Machine
from asv.plugins.uv import Uv
from asv.plugins.virtualenv import Virtualenv
from asv_runner.console import Log

from ..commands.asv import (
    check,
    compare,
    continuous,
    find,
    guard,
    machine,
    profile,
    publish,
    remove,
    run,
    show,
)
from ..project import environment
from ..project.log import with_short_names
from ..project.project import Project
from ..report import asv_values
from ..system import safeguards


class Around(NamedTuple):
    """A replacement that is given asv's own function as its first argument."""

    wrapper: Callable[..., Any]


class ForProject(NamedTuple):
    """A replacement that is given the project, where asv passes its configuration."""

    function: Callable[..., Any]

    def __call__(self, conf: Config, *args: Any, **flags: Any) -> Any:
        return self.function(Project.of(conf), *args, **flags)


PATCHES: list[tuple[Any, str, Any]] = [
    # Whole commands.
    (Run, "run_from_conf_args", ForProject(run.main)),
    (Continuous, "run", ForProject(continuous.main)),
    (Find, "run", ForProject(find.main)),
    (Profile, "run", ForProject(profile.main)),
    (Check, "run", ForProject(check.main)),
    (Rm, "run", ForProject(remove.main)),
    (Publish, "run", ForProject(publish.main)),
    # Parts of commands.
    (Compare, "print_table", ForProject(compare.print_table)),
    (Setup, "run", Around(guard.on_a_testbed)),
    (Show, "run", Around(show.by_exact_names)),
    (Show, "_iter_results", Around(show.without_secrets)),
    (Show, "_print_benchmark", Around(show.print_benchmark)),
    # The entry of every command, which reads the project.
    *(
        (command, "run_from_conf_args", Around(guard.entered))
        for command in util.iter_subclasses(Command)
    ),
    # What results are filed under.
    (Machine, "load", machine.load),
    (asv.environment, "iter_matrix", Around(environment.with_chosen_jax)),
    (asv.environment, "get_env_name", Around(environment.name_without_secrets)),
    (Environment, "__init__", Around(environment.with_labels)),
    (Virtualenv, "tool_name", "plain-virtualenv"),  # Leaves its name to JaxVirtualenv.
    (Uv, "tool_name", "plain-uv"),
    # Helpers that most commands use.
    (Log, "info", Around(with_short_names)),
    (util, "write_json", Around(safeguards.write_atomically)),
    (util, "human_value", Around(asv_values.human_value)),
]


def _around(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a plain function, which unlike a `partial` can be a method."""
    return lambda *args, **flags: wrapper(original, *args, **flags)


@functools.cache
def apply() -> None:
    for owner, name, new in PATCHES:
        original = getattr(owner, name)
        if isinstance(new, Around):
            new = _around(new.wrapper, original)
        is_of_the_class = inspect.ismethod(original) or isinstance(
            vars(owner).get(name), staticmethod
        )
        setattr(owner, name, staticmethod(new) if is_of_the_class else new)
