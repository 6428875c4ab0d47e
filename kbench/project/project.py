"""The project that a command works on: asv's configuration and the settings, read once."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from asv import util
from asv.config import Config
from asv.plugins.git import Git
from asv.repo import get_repo
from asv.results import Results

from ..errors import KbenchError
from ..system import cores, cuda_driver, git, hardware, labels, privacy
from ..system.hardware import Device
from ..system.labels import LabelRules
from . import requirements
from .adapted import KEY, Adapted
from .config_file import MALFORMED
from .layout import Layout
from .settings import DATA_CACHE, Settings

OF_VARIABLES = ("env", "env_nobuild")  # The kinds of entry in asv's matrix.
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@dataclasses.dataclass(frozen=True)
class PoolHardware:
    """What each worker of a cluster has. Results are filed under it."""

    device: Device
    share: str  # Of its host, if it has only a part.
    description: str
    machine: Mapping[str, str] | None  # As asv describes its host. None: that is this machine.


@dataclasses.dataclass(frozen=True, eq=False)
class Project:
    """asv works in the folder of its configuration, and the folders here are relative to that."""

    asv: Config
    settings: Settings
    home: Path  # The folder of asv.conf.json.
    rules: LabelRules
    # It has results from plain asv, whose CPU series go on under their old names.
    has_unlabelled_history: bool
    pool: PoolHardware | None = None
    # One arm's `--settings`. Any of them may be read by a build.
    compared_settings: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        # asv hands only its configuration from call to call, so that carries the project.
        vars(self.asv)["kbench_project"] = self

    @classmethod
    def of(cls, config: Config) -> "Project":
        """Returns the project whose configuration asv has passed on."""
        project: Project = vars(config)["kbench_project"]
        return project

    @classmethod
    def read(cls, config: Config, settings: Settings) -> "Project":
        if config.build_command is None:
            config.build_command = requirements.BUILD_COMMAND
        if config.install_command is None:
            config.install_command = requirements.INSTALL_COMMAND
        declared = tuple(itertools.chain(*_matrix_variables(config)))
        rules = LabelRules(config.project, _listed_settings(config), declared)
        # Workers run in other folders, so they need absolute paths.
        above = Path(config.env_dir).resolve().parent
        is_the_users = Path.cwd().resolve().is_relative_to(above)
        data = str((Path(config.env_dir).resolve() if is_the_users else above) / "data")
        paths = {DATA_CACHE: settings.variables.get(DATA_CACHE, data)}
        tuning = labels.tuning_variable(config.project)
        if settings.get(tuning) not in ("", labels.NO_TUNING):
            paths[tuning] = str(Path(settings.get(tuning)).absolute())
        is_unlabelled = _is_unlabelled(Path(config.results_dir))
        return cls(config, settings.with_variables(paths), Path.cwd(), rules, is_unlabelled)

    def configured(self, **changes: object) -> "Project":
        """Returns a copy with other values for some keys of asv.conf.json."""
        config = copy.copy(self.asv)
        vars(config).update(changes)
        return dataclasses.replace(self, asv=config)

    def with_settings(self, settings: Settings) -> "Project":
        return dataclasses.replace(self, asv=copy.copy(self.asv), settings=settings)

    def with_pool(self, pool: PoolHardware) -> "Project":
        return dataclasses.replace(self, asv=copy.copy(self.asv), pool=pool)

    def under(self, variables: Mapping[str, str]) -> "Project":
        """Returns the project as one arm of `--settings` has it. They win over asv's matrix."""
        config = copy.copy(self.asv)
        config.matrix = copy.deepcopy(config.matrix)
        for kind in OF_VARIABLES:
            entries = config.matrix.get(kind, {})
            entries.update({name: [variables[name]] for name in entries.keys() & variables.keys()})
        settings = self.settings.with_variables(variables)
        return dataclasses.replace(self, asv=config, settings=settings, compared_settings=variables)

    @property
    def name(self) -> str:
        return str(self.asv.project)

    @property
    def repo(self) -> Path:
        return Path(str(self.asv.repo)).resolve()

    @property
    def builds_nothing(self) -> bool:
        """Whether it is only benchmarks, of JAX or of whatever else the matrix installs."""
        return self.asv.install_command == []

    def require_builds(self) -> None:
        if self.builds_nothing:
            raise KbenchError(
                'the "install_command" of asv.conf.json is empty, so no two commits would differ; '
                "use `kbench compare` with --jax, --settings or --cases, or `kbench blame --jax`"
            )

    def commit_to_run(self) -> str:
        """Returns a commit of the working tree, or "" if there is nothing to build."""
        return "" if self.builds_nothing else git.working_tree(self.repo)

    @property
    def branches(self) -> list[str | None]:
        return list(self.asv.branches)

    @property
    def suite_dir(self) -> Path:
        return Path(self.asv.benchmark_dir)

    @property
    def env_dir(self) -> Path:
        return Path(self.asv.env_dir)

    @property
    def results_dir(self) -> Path:
        return Path(self.asv.results_dir)

    @property
    def html_dir(self) -> Path:
        return Path(self.asv.html_dir)

    @property
    def thresholds(self) -> Mapping[str, Any]:
        return dict(self.asv.regressions_thresholds)

    @property
    def launch_method(self) -> str | None:
        method: str | None = self.asv.launch_method
        return method

    @functools.cached_property
    def layout(self) -> Layout:
        """It is read on first use, since reading results needs no suite."""
        root = Path(os.path.abspath(self.suite_dir))
        adapted = Adapted.of(getattr(self.asv, KEY, {}))
        return Layout(self.name, root, (self.env_dir / "setup_cache").resolve(), adapted)

    def repository(self, branches: Sequence[str | None] = ()) -> Git:
        """Returns asv's object for it, having checked that it has these branches."""
        try:
            repo = get_repo(self.asv)
        except util.UserError:
            raise KbenchError(f"{self.repo} is not a git repository") from None
        require_branches(repo, branches)
        return cast(Git, repo)

    @property
    def checkout(self) -> Path:
        """Where git can be asked about its commits. For a URL, that is asv's mirror."""
        return Path(get_repo(self.asv)._path)

    def first_branch(self) -> str:
        """Returns the branch that the report follows."""
        return str(self.repository(self.branches[:1]).get_branch_name(self.branches[0]))

    def device(self, matrix: Mapping[str, str] | None = None) -> Device:
        """Returns the device to measure. An entry of asv's matrix comes before the shell."""
        variables = {**self.settings.variables, **(matrix or {})}
        if not self.pool:
            return hardware.detect(variables)
        chosen = hardware.chosen_platform(variables)
        if chosen not in ("", "cpu", self.pool.device.platform):
            raise KbenchError(f"{chosen} was asked for, and the pool has {self.pool.description}")
        return Device("cpu") if chosen == "cpu" else self.pool.device

    @property
    def share_of_host(self) -> str:
        """The label of the part of a host that measures, which is empty for a whole one."""
        if self.pool:
            return self.pool.share
        return "" if self.settings.get(labels.SHARE) == "off" else cores.share()

    def admits_one_process(self, platform: str) -> bool:
        """On a device with no room for a second process, a sound commit's cases would fail."""
        switch = self.settings.get("KBENCH_WHOLE_PROCESSES")
        if platform == "tpu" or switch:
            return platform == "tpu" or switch == "1"
        is_exclusive = platform == "gpu" and cuda_driver.ask(self.settings.variables).is_exclusive
        return is_exclusive or (platform in ("gpu", "rocm") and self._preallocates())

    def _preallocates(self) -> bool:
        """Returns whether the user has JAX take most of a card at once."""
        values: list[object] = [self.settings.get(PREALLOCATE)]
        for table in _matrix_variables(self.asv):
            given = table.get(PREALLOCATE)
            values += given if isinstance(given, list) else [given]
        return any(value not in (None, "", "0", "false", "False") for value in values)


def _matrix_variables(config: Config) -> list[dict[str, Any]]:
    """Returns each table of variables in asv's matrix, and in the entries that it includes."""
    entries = config.matrix, *config.include
    tables = (entry.get(kind) for entry in entries for kind in OF_VARIABLES)
    return [table for table in tables if isinstance(table, dict)]


def _listed_settings(config: Config) -> tuple[str, ...]:
    ours = getattr(config, KEY, None)
    names = ours.get("settings", []) if isinstance(ours, dict) else []
    if not (isinstance(names, list) and all(re.fullmatch(r"\w+", str(name)) for name in names)):
        raise KbenchError('"settings" in asv.conf.json must be a list of variables\' names')
    for name in filter(privacy.says_secret, map(str, names)):
        raise KbenchError(
            f'"settings" in asv.conf.json has {name}, whose name says that it is a secret; '
            "its value is never stored, so remove it from the list or rename it"
        )
    return tuple(map(str, names))


def _is_unlabelled(results_dir: Path) -> bool:
    """Returns whether the history is plain asv's, whose results name no device."""
    paths = sorted(results_dir.glob("*/*-*.json"))
    if any("KBENCH_DEVICEcpu" in path.name for path in paths):
        return False
    for path in paths:  # asv shortens a long name to a hash.
        with contextlib.suppress(*MALFORMED):
            is_labelled = "KBENCH_DEVICE" in path.name
            if not (is_labelled or "KBENCH_DEVICE" in Results.load(str(path)).env_vars):
                return True
    return False


def require_branches(repo: Git, branches: Sequence[str | None]) -> None:
    """asv would end in a traceback, and only once all is measured."""
    for name in map(repo.get_branch_name, branches) if repo.dvcs == "git" else ():
        if name != "HEAD" and not git.exists(Path(repo._path), name):
            raise KbenchError(
                f"asv follows the branch {name!r}, and the repository has none; create it, or "
                'set "branches" in asv.conf.json, for example to ["HEAD"]'
            )
