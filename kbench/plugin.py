"""The asv plugin, named in asv.conf.json, so that plain asv commands need no wrapper.

asv has no hooks for any of this, so its functions are wrapped. That is why asv is pinned.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import asv.commands
import asv.environment
from asv import util
from asv.machine import Machine, MachineCollection
from asv.plugins.virtualenv import Virtualenv

from . import environment
from .errors import KbenchError


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces `owner.name` by `wrapper`, which is given the original first."""
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))


def _machine_or_defaults(load: Callable[..., Any], name: str, _path: str | None = None) -> Any:
    """asv would ask questions on a new machine, or stop if there is no terminal."""
    try:
        return load(name, _path=_path)
    except util.UserError:
        return Machine.get_defaults() | {"machine": name}


def _run_command(run: Callable[..., Any], conf: Any, args: Any) -> Any:
    os.environ.setdefault("KBENCH_DATA_CACHE", str(Path(conf.env_dir).resolve().parent / "data"))
    try:
        return run(conf, args)
    except KbenchError as error:
        raise util.UserError(str(error)) from None


@functools.cache
def setup() -> None:
    Virtualenv.tool_name = "plain-virtualenv"  # Leaves the name to JaxVirtualenv.
    _wrap(asv.environment, "iter_matrix", environment.with_chosen_jax)
    _wrap(asv.environment, "_parse_matrix_entries", environment.with_labels)
    _wrap(MachineCollection, "load", _machine_or_defaults)
    for command in util.iter_subclasses(asv.commands.Command):
        _wrap(command, "run_from_conf_args", _run_command)
