"""How an environment checks a commit out, builds it and installs it, and how that may fail."""

import contextlib
import functools
import itertools
import os
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asv import util
from asv.console import log

from ..errors import KbenchError
from ..system import git, privacy, safeguards
from ..system.processes import ending
from . import requirements

SHORTAGE = re.compile(
    "No space left|Disk quota exceeded|Cannot allocate memory|out of memory|Killed signal"
)
LONGEST_CAUSE = 200

if TYPE_CHECKING:
    from asv.environment import Environment as _Base
else:
    _Base = object  # asv would take a subclass of its own for one more kind of environment.


def build_cause(output: str) -> str:
    """A shortage, the compiler's first error, Python's last, or else the last line."""
    lines = [line.strip() for line in privacy.without_secrets(output).strip().splitlines()]
    shortages = filter(SHORTAGE.search, lines)
    compilers = (
        x
        for x in lines
        if re.search(r":\d+: (fatal )?error: |undefined reference|^ERROR: Cannot install", x)
    )
    pythons = (x for x in lines[::-1] if re.match(r"[\w.]+(Error|Exception)\b", x))
    # pip sums up after the last line of a back end's own output.
    own = (a for a, b in itertools.pairwise(lines) if b == "[end of output]")
    return next(itertools.chain(shortages, compilers, pythons, own, lines[-1:]), "")[:LONGEST_CAUSE]


class BuildFailure(util.ProcessError):
    def __str__(self) -> str:
        return f"{self.args[0][:8]} does not build: {self.stderr}"


class BuildSteps(_Base):
    """Goes before one of asv's environment classes."""

    @functools.cached_property
    def unbuilt(self) -> dict[str, str]:
        """Why each commit that has failed to build did so."""
        return {}

    def run_executable(self, executable: str, args: list[str], **kwargs: Any) -> Any:
        """asv would print all the output of a command that fails."""
        return super().run_executable(executable, args, **{"display_error": False} | kwargs)

    def _setup(self) -> None:
        try:
            super()._setup()
        except util.ProcessError as error:
            cause = build_cause(f"{error.stdout}\n{error.stderr}")
            raise KbenchError(f"could not make the environment {self.name}: {cause}") from None

    def find_executable(self, executable: str) -> str:
        """asv looks only in the environment, where `uv` seldom is."""
        with contextlib.suppress(OSError):
            return super().find_executable(executable)
        if executable in ("pip", "python"):  # asv asks for these to tell a damaged environment.
            raise FileNotFoundError(executable)
        if not (found := shutil.which(executable)):
            raise KbenchError(
                f"a command in asv.conf.json runs {executable}, which is neither in the "
                'environment nor on the PATH; install it, or add it to "req" in the matrix'
            )
        return found

    def checkout_project(self, repo: Any, commit: str) -> None:
        """asv would fetch submodules anew, and take a relative URL to be relative to a folder."""
        if not git.check_out_with_own_submodules(Path(repo._path), commit, Path(self._build_root)):
            return super().checkout_project(repo, commit)
        self._set_commit_hash(commit)

    def install_project(self, conf: Any, repo: Any, commit: str) -> None:
        """Gives a failure in one line, and never lays the machine's trouble on the commit."""
        if commit in self.unbuilt:
            raise BuildFailure([commit], 1, "", self.unbuilt[commit])
        was_cached = self._cache.get_cache_dir(commit) is not None
        try:
            return super().install_project(conf, repo, commit)
        except util.ProcessError as error:
            failure = error
        if was_cached:  # The wheel may be damaged.
            self._cache._remove_cache_dir(commit)
            return self.install_project(conf, repo, commit)
        safeguards.require_disk_space(Path(self._path))
        output = f"{failure.stdout}\n{failure.stderr}"
        saved = Path(self._path, "failed-builds", f"{commit[:8]}.log")
        saved.parent.mkdir(exist_ok=True)
        safeguards.write_text(saved, output)
        stopped = failure.retcode < 0 and failure.retcode != util.TIMEOUT_RETCODE
        if stopped or Path(failure.args[0]).name == "git" or SHORTAGE.search(output):
            cause = ending(failure.retcode) if stopped else build_cause(output)
            raise KbenchError(f"this machine could not build {commit[:8]}: {cause}; see {saved}")
        self.unbuilt[commit] = build_cause(output) or str(failure)
        log.error(f"{commit[:8]} does not build: {self.unbuilt[commit]}; see {saved}")
        raise BuildFailure([commit], 1, "", self.unbuilt[commit])

    def _interpolate_and_run_commands(
        self, commands: Any, default_cwd: str, extra_env: dict[str, str] | None = None
    ) -> None:
        """No commit's requirements, and no install command, may replace what the matrix pins."""
        # uv would take the activated environment, or a .venv in a folder above.
        variables = {**(extra_env or {}), "VIRTUAL_ENV": self._path}
        if commands is self._install_command:
            (pins := Path(self._path, "pins.txt")).write_text(requirements.pins(self.requirements))
            for name in ("PIP_CONSTRAINT", "UV_CONSTRAINT"):
                variables[name] = " ".join([pins.as_uri(), *os.environ.get(name, "").split()])
        super()._interpolate_and_run_commands(commands, default_cwd, variables)
