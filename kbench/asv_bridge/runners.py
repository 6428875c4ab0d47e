"""Gives a command the runner for its suite, on this machine or on the cluster."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from ..engine.runner import Runner, nothing
from ..system import settings
from . import clusters
from .workers import Suite, Workers


@contextlib.contextmanager
def opened(
    conf: Any,
    platform: str,
    attributes: Mapping[str, Any] | None = None,
    launch_method: str | None = None,
    quick: bool = False,
) -> Iterator[Runner]:
    suite, runner = Suite.of(conf, attributes, launch_method), Runner.on(platform, nothing, quick)
    if dispatcher := clusters.current():
        tables = settings.tuning_folder(conf.project, os.environ)
        stage = dispatcher.stage(functools.partial(Workers, suite), [*suite.files(), tables])
        yield dataclasses.replace(runner, cluster=stage)
        return
    with contextlib.closing(Workers(suite)) as workers:
        yield workers.serving(runner)
