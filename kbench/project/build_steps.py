"""How an environment checks a commit out, builds it and installs it, and how that may fail."""

import contextlib
import itertools
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asv import util
from asv.config import Config
from asv.console import log
from asv.plugins.git import Git

from ..errors import KbenchError, abridged
from ..system import git, safeguards
from ..system.processes import ending
from . import requirements
from .project import Project
from .settings import Settings

SHORTAGE = re.compile(
    "No space left|Disk quota exceeded|Cannot allocate memory|out of memory|Killed signal"
)
COMPILER_ERROR = re.compile(r":\d+: (fatal )?error: |undefined reference|^ERROR: Cannot install")
PYTHON_ERROR = re.compile(r"[\w.]+(Error|Exception)\b")
# Then the reason is on the next line.
ENDS_IN_A_COLON = re.compile(r"^(\s*[\w.]+(?:Error|Exception)\b.*:)\s*\n\s*", re.MULTILINE)
LONGEST_CAUSE = 400

if TYPE_CHECKING:
    from asv.environment import Environment as _Base
else:
    _Base = object  # asv would take a subclass of its own for one more kind of environment.


def build_cause(output: str, settings: Settings) -> str:
    """Returns a shortage, the compiler's first error, Python's last, or else the last line."""
    text = ENDS_IN_A_COLON.sub(r"\1 ", settings.loggable(output).strip())
    lines = [line.strip() for line in text.splitlines()]
    shortages = filter(SHORTAGE.search, lines)
    of_the_compiler = filter(COMPILER_ERROR.search, lines)
    of_python = filter(PYTHON_ERROR.match, reversed(lines))
    # pip sums up after the last line of a back end's own output.
    of_the_back_end = (
        line for line, after in itertools.pairwise(lines) if after == "[end of output]"
    )
    likeliest_first = itertools.chain(
        shortages, of_the_compiler, of_python, of_the_back_end, lines[-1:]
    )
    return abridged(next(likeliest_first, ""), LONGEST_CAUSE)


class BuildFailure(util.ProcessError):
    def __str__(self) -> str:
        return f"{self.args[0][:8]} does not build: {self.stderr}"


class BuildSteps(_Base):
    """Goes before one of asv's environment classes."""

    def __init__(self, config: Config, *args: Any) -> None:
        project = Project.of(config)
        self.settings, self._compared_settings = project.settings, project.compared_settings
        self.unbuilt: dict[str, str] = {}  # Why each commit that has failed to build did so.
        super().__init__(config, *args)  # type: ignore[no-untyped-call]

    def run_executable(self, executable: str, args: list[str], **kwargs: Any) -> Any:
        """asv would print all the output of a command that fails."""
        return super().run_executable(executable, args, **{"display_error": False} | kwargs)  # type: ignore[no-untyped-call]

    def _setup(self) -> None:
        try:
            super()._setup()  # type: ignore[no-untyped-call]
        except util.ProcessError as error:
            cause = build_cause(f"{error.stdout}\n{error.stderr}", self.settings)
            raise KbenchError(f"could not make the environment {self.name}: {cause}") from None

    def find_executable(self, executable: str) -> str:
        """Looks on the PATH too. asv looks only in the environment, where `uv` seldom is."""
        with contextlib.suppress(OSError):
            return str(super().find_executable(executable))  # type: ignore[no-untyped-call]
        if executable in ("pip", "python"):  # asv asks for these to tell a damaged environment.
            raise FileNotFoundError(executable)
        if not (path := shutil.which(executable)):
            raise KbenchError(
                f"a command in asv.conf.json runs {executable}, which is neither in the "
                'environment nor on the PATH; install it, or add it to "req" in the matrix'
            )
        return path

    def checkout_project(self, repo: Git, commit: str) -> None:
        """asv would fetch submodules anew, and take a relative URL to be relative to a folder."""
        if not git.check_out_with_own_submodules(Path(repo._path), commit, Path(self._build_root)):
            super().checkout_project(repo, commit)  # type: ignore[no-untyped-call]
            return
        self._set_commit_hash(commit)  # type: ignore[no-untyped-call]

    def install_project(self, config: Config, repo: Git, commit: str) -> None:
        """Gives a failure in one line, and never lays the machine's trouble on the commit."""
        if commit in self.unbuilt:
            raise BuildFailure([commit], 1, "", self.unbuilt[commit])  # type: ignore[no-untyped-call]
        was_cached = self._cache.get_cache_dir(commit) is not None
        try:
            super().install_project(config, repo, commit)  # type: ignore[no-untyped-call]
            return
        except util.ProcessError as error:
            failure = error
        if was_cached:  # The wheel may be damaged.
            self._cache._remove_cache_dir(commit)
            return self.install_project(config, repo, commit)
        safeguards.require_disk_space(Path(self._path))
        output = f"{failure.stdout}\n{failure.stderr}"
        saved = Path(self._path, "failed-builds", f"{commit[:8]}.log")
        saved.parent.mkdir(exist_ok=True)
        safeguards.write_text(saved, output)
        stopped = failure.retcode < 0 and failure.retcode != util.TIMEOUT_RETCODE
        if stopped or Path(failure.args[0]).name == "git" or SHORTAGE.search(output):
            cause = ending(failure.retcode) if stopped else build_cause(output, self.settings)
            raise KbenchError(f"this machine could not build {commit[:8]}: {cause}; see {saved}")
        self.unbuilt[commit] = build_cause(output, self.settings) or str(failure)
        log.error(f"{commit[:8]} does not build: {self.unbuilt[commit]}; see {saved}")
        raise BuildFailure([commit], 1, "", self.unbuilt[commit])  # type: ignore[no-untyped-call]

    def _interpolate_and_run_commands(
        self, commands: Any, default_cwd: str, extra_env: dict[str, str] | None = None
    ) -> None:
        """No commit's requirements, and no install command, may replace what the matrix pins."""
        # uv would take the activated environment, or a .venv in a folder above.
        variables = {**self._compared_settings, **(extra_env or {}), "VIRTUAL_ENV": self._path}
        if commands is self._install_command:
            (pins := Path(self._path, "pins.txt")).write_text(requirements.pins(self.requirements))
            for name in ("PIP_CONSTRAINT", "UV_CONSTRAINT"):
                variables[name] = " ".join([pins.as_uri(), *self.settings.get(name).split()])
        super()._interpolate_and_run_commands(commands, default_cwd, variables)  # type: ignore[no-untyped-call]
