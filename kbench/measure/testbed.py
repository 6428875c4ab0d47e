"""Gives a command the runner for its suite, on this machine or on the cluster."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..cluster import joining as clusters
from ..report.progress import notify
from ..system import ignored, settings
from .runner import Runner, nothing
from .workers import Suite, Workers

MOST_NAMED = 5


@functools.cache  # A command opens several runners, and says this once.
def _name_what_stays(left_behind: tuple[Path, ...]) -> None:
    names = [os.path.relpath(path) for path in left_behind if path.name != "__pycache__"]
    if names:
        listed = ", ".join(names[:MOST_NAMED]) + (" and more" if names[MOST_NAMED:] else "")
        notify(f"Workers do not get what git ignores: {listed}; to send one, {ignored.REMEDY}")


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
        if not dispatcher.is_local:
            suite = suite.without_ignored_files()
            _name_what_stays(suite.left_behind)
        make_workers = functools.partial(Workers, suite)
        stage = dispatcher.stage(make_workers, [*suite.files(), tables], suite.left_behind)
        yield dataclasses.replace(runner, cluster=stage)
        return
    with contextlib.closing(Workers(suite)) as workers:
        yield workers.serving(runner)
