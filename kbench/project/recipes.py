"""Keeps apart the builds of one commit that were made under different variables or commands.

asv files a wheel under its commit alone, so it would install one that was built with other flags.
"""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

from asv.environment import Environment as AsvEnvironment

from ..system.digests import digest
from ..system.known_settings import KNOWN
from ..system.labels import OF_A_LIBRARY, LabelRules
from .project import Project

OF_THE_TOOLCHAIN = frozenset(
    """
    AR ARCHFLAGS CC CFLAGS CMAKE_ARGS CMAKE_BUILD_TYPE CPPFLAGS CUDAFLAGS CUDAARCHS CXX CXXFLAGS FC
    FFLAGS LDFLAGS LDSHARED NVCC_APPEND_FLAGS NVCC_PREPEND_FLAGS RUSTFLAGS SKBUILD_CMAKE_ARGS
    SKBUILD_CMAKE_BUILD_TYPE SKBUILD_CMAKE_DEFINE
    """.split()  # noqa: SIM905
)
# In an environment: asv's own wheels, the commands that made them, and all other recipes' wheels.
ASVS_WHEELS, COMMANDS_FILE, OTHER_WHEELS = "asv-build-cache", "built-with.txt", "other-wheels"


def _may_reach_a_build(name: str, rules: LabelRules) -> bool:
    """The shell's settings of JAX and the maths libraries do not. The project's own may."""
    if name in OF_THE_TOOLCHAIN:
        return True
    is_a_librarys = name in KNOWN or bool(OF_A_LIBRARY.fullmatch(name))
    return rules.is_recorded(name) and not is_a_librarys


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How an environment turns a commit into a build."""

    commands: list[Any]
    variables: dict[str, str]  # Beyond those that the environment is named for.

    @classmethod
    def of(cls, project: Project, env: AsvEnvironment) -> "Recipe":
        of_the_shell = {
            name: value
            for name, value in project.settings.variables.items()
            if value and _may_reach_a_build(name, project.rules)
        }
        variables = {**of_the_shell, **project.compared_settings}
        unnamed = {
            name: value for name, value in variables.items() if name not in env.build_env_vars
        }
        return cls(env._get_install_checksum(), unnamed)

    @property
    def parts(self) -> list[Any]:
        return [*self.commands, *sorted(self.variables.items())]

    @property
    def fingerprint(self) -> str:
        """Returns what results record of it: all but the variables that name their series."""
        flags = sorted(item for item in self.variables.items() if item[0] in OF_THE_TOOLCHAIN)
        commands = [part for part in self.commands if isinstance(part, list)]  # Not the time limit.
        return digest([*commands, *flags])[:6]

    def place_of(self, commit: str) -> str:
        """Returns the name of the folder in which that commit's build runs."""
        return (digest([commit, *self.parts]) if self.variables else commit)[:16]

    def wheels_in(self, root: Path) -> Path:
        """Returns the folder for this recipe's wheels, having emptied it of any other's."""
        if self.variables:
            return root / OTHER_WHEELS / digest(self.parts)
        noted, commands = root / COMMANDS_FILE, digest(self.commands)
        if noted.exists() and noted.read_text("utf-8") != commands:
            shutil.rmtree(root / ASVS_WHEELS, ignore_errors=True)
        noted.write_text(commands, "utf-8")
        return root / ASVS_WHEELS
