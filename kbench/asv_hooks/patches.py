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
from asv.commands.show import Show
from asv.machine import Machine
from asv.plugins.uv import Uv
from asv.plugins.virtualenv import Virtualenv
from asv.results import Results

from ..commands import guards
from ..commands.asv import check, compare, continuous, find, profile, publish, remove, run, show
from ..history.store import withholding
from ..project import environment, machines
from ..report import asv_values as values
from ..system import safeguards
from .release import require_the_pinned_asv


class Around(NamedTuple):
    """A replacement that is given asv's own function as its first argument."""

    wrapper: Callable[..., Any]


PATCHES: list[tuple[Any, str, Any]] = [
    # Whole commands.
    (Run, "run", run.run),
    (Continuous, "run", continuous.run),
    (Find, "run", find.run),
    (Profile, "run", profile.run),
    (Check, "run", check.run),
    (Rm, "run", remove.run),
    (Publish, "run", publish.run),
    (Compare, "print_table", compare.print_table),
    (Show, "_print_benchmark", Around(show.print_benchmark)),
    *((x, "run_from_conf_args", Around(guards.guarded)) for x in util.iter_subclasses(Command)),
    # What results are filed under.
    (Machine, "load", machines.load),
    (asv.environment, "iter_matrix", Around(environment.with_chosen_jax)),
    (asv.environment, "_parse_matrix_entries", Around(environment.with_labels)),
    (asv.environment, "get_env_name", Around(environment.name_without_secrets)),
    (Results, "load", Around(withholding.load)),
    (Virtualenv, "tool_name", "plain-virtualenv"),  # Leaves its name to JaxVirtualenv.
    (Uv, "tool_name", "plain-uv"),
    # Two helpers that most commands use.
    (util, "write_json", Around(safeguards.write_atomically)),
    (util, "human_value", Around(values.human_value)),
]


@functools.cache
def apply() -> None:
    require_the_pinned_asv()
    safeguards.prepare_process()
    for owner, name, new in PATCHES:
        original = getattr(owner, name)
        if isinstance(new, Around):
            new = functools.partial(new.wrapper, original)
        setattr(owner, name, staticmethod(new) if inspect.ismethod(original) else new)
