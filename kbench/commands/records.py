"""`kbench.results`: finds out what a path holds, and reads it as flat records."""

import contextlib
import os
import warnings
from pathlib import Path

from asv.config import Config

from ..errors import KbenchError
from ..history import collecting
from ..history.store import reading
from ..project import config_file
from ..project.project import Project
from ..report import records
from ..report.records import FlatRecord
from . import environ
from .entry import CONFIG, nearest_config


def _stored(config: Config, home: Path, has_commits: bool) -> list[FlatRecord]:
    with contextlib.chdir(home):
        project = Project.read(config, environ.read())
        stored = reading.load(project)
        known = (
            collecting.commits_of(project.checkout, project.first_branch()) if has_commits else {}
        )
    for problem in stored.problems:
        warnings.warn(problem, stacklevel=4)
    commits = collecting.with_strays(known, stored)
    return list(records.of_results(collecting.collect(project, stored, "", commits, {})))


def at(given: str | os.PathLike[str]) -> list[FlatRecord]:
    path = Path(given).expanduser().resolve()
    if not path.exists():
        raise KbenchError(f"there is no {path}")
    if (path / "benchmarks.json").exists():
        config = Config()
        config.results_dir = str(path)
        return _stored(config, path, has_commits=False)
    if path.is_dir():
        if not (path_of_config := nearest_config(path)):
            raise KbenchError(f"there is no {CONFIG} in {path} or above it")
        path = path_of_config
    document = config_file.settings(path)  # A command's JSON is of version 1 too.
    if "repo" in document:
        return _stored(Config.from_json(document), path.parent, has_commits=True)
    if not records.is_a_commands(document):
        raise KbenchError(f"{path} is neither asv's configuration nor the JSON of a kbench command")
    return list(records.of_a_command(document))
