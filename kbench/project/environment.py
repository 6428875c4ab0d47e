"""asv's virtualenv environments, with the right JAX in them and labels that say what ran."""

import functools
import re
import subprocess
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, cast

from asv.config import Config
from asv.console import log
from asv.environment import Environment as AsvEnvironment
from asv.environment import get_environments
from asv.plugins.uv import Uv
from asv.plugins.virtualenv import Virtualenv

from ..errors import KbenchError
from ..system import hardware
from ..system.labels import BUILD_SETTINGS, SHARE, is_jax, without_secret_values
from . import requirements
from .build_steps import BuildSteps
from .project import PREALLOCATE, Project
from .settings import Settings

OLDEST_JAX = (0, 7, 0)
FIRST_JAX_WITHOUT_PYTHON_311 = (0, 11, 0)
NEWER_PYTHONS = ("3.12", "3.13", "3.14")
VERSION = re.compile(r"\d+\.\d+\.\d+(\.\d+|\.dev\d{8})?")
NIGHTLY_INDEX = "https://us-python.pkg.dev/ml-oss-artifacts-published/jax/simple/"

PYTHON, JAX = ("python", None), ("req", "jax")
Entries = dict[tuple[str, str | None], str]


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def index_for(settings: Settings, *versions: str) -> list[str]:
    """Returns pip's flags to find these versions of JAX. Its nightly builds are not on PyPI."""
    if not any(".dev" in version for version in versions):
        return []
    return ["--extra-index-url", settings.get("KBENCH_NIGHTLY_INDEX") or NIGHTLY_INDEX]


def chosen_jax_versions(settings: Settings) -> list[str]:
    versions = settings.get("KBENCH_JAX").replace(",", " ").split()
    for version in versions:
        if not VERSION.fullmatch(version):
            raise KbenchError(
                f"KBENCH_JAX has {version!r}; give releases, such as 0.10.2, "
                "or nightly builds, such as 0.12.2.dev20261201"
            )
        if _release(version) < OLDEST_JAX:
            raise KbenchError(f"KBENCH_JAX has {version}; the suite runs on JAX 0.7.0 and newer")
    return list(dict.fromkeys(versions))


@functools.cache
def _python_for(jax: str, python: str) -> str:
    if python != "3.11" or _release(jax) < FIRST_JAX_WITHOUT_PYTHON_311:
        return python
    for candidate in NEWER_PYTHONS:
        # A version manager's shim can be on the PATH and still not run.
        path = Virtualenv._find_python(candidate)
        if path and subprocess.run([path, "-c", ""], capture_output=True).returncode == 0:
            return candidate
    raise KbenchError(f"JAX {jax} needs Python 3.12 or newer; put python3.12 on the PATH")


def with_chosen_jax(
    asvs: Callable[..., Iterator[Entries]],
    environment_type: str,
    pythons: Sequence[str],
    config: Config,
    *args: Any,
) -> list[Entries]:
    """Returns asv's matrix, with the releases in KBENCH_JAX in the place of the pinned one."""
    versions, matrix = chosen_jax_versions(Project.of(config).settings), []
    for entries in asvs(environment_type, pythons, config, *args):
        packages = (key for key in entries if key[0] == "req")
        jax = next((key for key in packages if is_jax(str(key[1]))), JAX)
        variants = [
            entries | {jax: version, PYTHON: _python_for(version, entries[PYTHON])}
            for version in versions
        ]
        matrix += [variant for variant in variants or [entries] if variant not in matrix]
    return matrix


def _labels(
    project: Project, packages: Collection[str], matrix: Mapping[str, str]
) -> dict[str, str]:
    device = project.device(matrix)
    labels = project.rules.labels(device, {**project.settings.variables, **matrix}, matrix)
    if device.platform == "cpu" and project.has_unlabelled_history:
        del labels["KBENCH_DEVICE"]
    if device.jax_extra and any(map(is_jax, packages)):
        labels["KBENCH_JAX_EXTRA"] = device.jax_extra
    if share := project.share_of_host:
        labels[SHARE] = share
    return labels


def with_labels(
    asvs: Callable[..., None],
    env: AsvEnvironment,
    config: Config,
    python: str,
    packages: Mapping[str, str],
    variables: Mapping[tuple[str, str], str],
) -> None:
    """Makes an environment as asv does, with the device and the settings among its variables."""
    project, labelled = Project.of(config), dict(variables)
    matrix = {name: value for (_, name), value in variables.items()}
    for name, value in _labels(project, packages, matrix).items():
        is_of_the_build = name in (*BUILD_SETTINGS, "KBENCH_JAX_EXTRA")
        if name not in matrix:
            labelled["build" if is_of_the_build else "nobuild", name] = value
    asvs(env, config, python, packages, labelled)


def name_without_secrets(
    asvs: Callable[..., str],
    tool: str,
    python: str,
    packages: Any,
    tagged: Any,
    build: bool = False,
) -> str:
    """An environment's name goes into logs and into the names of result files."""
    shown = without_secret_values({name: value for (_, name), value in tagged.items()})
    return asvs(tool, python, packages, {key: shown[key[1]] for key in tagged}, build)


def platform_of(env: AsvEnvironment) -> str:
    return str(env.env_vars.get("KBENCH_DEVICE", "cpu"))


def worker_variables(env: AsvEnvironment, inherited: Mapping[str, str]) -> dict[str, str]:
    """Returns what a measuring process gets, from what asv would give a benchmark there."""
    platform, jax = platform_of(env), requirements.jax_version(env.requirements)
    labelled = hardware.Device(platform, env.env_vars.get("KBENCH_DEVICE_MODEL", ""))
    variables = {**labelled.variables, **inherited, **hardware.confining(platform, inherited)}
    if platform in ("gpu", "rocm"):  # Several processes are alive, and each would take 75%.
        variables[PREALLOCATE] = inherited.get(PREALLOCATE) or "false"
    pinned = jax if VERSION.fullmatch(jax) else ""
    return variables | {"KBENCH_DEVICE": platform, "KBENCH_PINNED_JAX": pinned}


class NotInstallable(KbenchError):
    """pip cannot give an environment its packages."""


class JaxVirtualenv(BuildSteps, Virtualenv):
    """Installs JAX once, with its extra: asv's own parser reads `jax[cuda13]` as `jax==13`."""

    tool_name = "virtualenv"

    def _install_requirements(self) -> None:
        extra = self.build_env_vars.get("KBENCH_JAX_EXTRA")
        wanted = requirements.of_environment(self.requirements, self._base_requirements, extra)
        jax = requirements.jax_version(self.requirements)
        index = index_for(self.settings, jax)
        if index:
            wanted.append(f"jaxlib=={jax}")  # A nightly JAX would take the last release's.
        output, _, code = self._run_pip(  # type: ignore[no-untyped-call]
            ["install", *index, *wanted],
            valid_return_codes=None,
            return_stderr=True,
            redirect_stderr=True,
            display_error=False,
            timeout=3600,
        )
        if code:
            log.debug(output)
            cause = (re.findall(r"^ERROR: (.*)", output, re.MULTILINE) or [output.strip()])[-1]
            raise NotInstallable(f"could not install {' '.join(wanted)}: {cause}")


class UvEnvironment(BuildSteps, Uv):
    tool_name = "uv"


def first_environment(project: Project, spec: str | None) -> AsvEnvironment:
    """Returns the first that asv would use."""
    # The second time, asv says what it has against each.
    for is_verbose in (False, True):
        for env in get_environments(project.asv, [spec] if spec else None, verbose=is_verbose):
            return cast(AsvEnvironment, env)
    raise KbenchError(f"asv has no environment {spec or 'that this machine can make'}")


def _with_jax(project: Project, spec: str | None, release: str) -> AsvEnvironment:
    if len(release.replace(",", " ").split()) != 1:
        raise KbenchError(f"--jax needs two releases, such as 0.10.2, and got {release!r}")
    settings = project.settings.with_variables({"KBENCH_JAX": release})
    try:
        return first_environment(project.with_settings(settings), spec)
    except KbenchError as error:
        raise KbenchError(str(error).replace("KBENCH_JAX has", "--jax has")) from None


def jax_environments(
    project: Project, spec: str | None, releases: Sequence[str]
) -> list[AsvEnvironment]:
    """Returns one for each release, on the same Python, so that JAX is all that differs."""
    environments = [_with_jax(project, spec, release) for release in releases]
    pythons = {env.python for env in environments}
    if len(pythons) == 1:
        return environments
    newest = f"{project.asv.environment_type}:{max(pythons, key=_release)}"
    return [_with_jax(project, newest, release) for release in releases]
