"""asv's virtualenv environments, with the right JAX in them and labels that say what ran."""

import copy
import functools
import itertools
import os
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from asv.console import log
from asv.plugins.uv import Uv
from asv.plugins.virtualenv import Virtualenv

from ..cluster import joining as clusters
from ..errors import KbenchError
from ..system import cuda_driver, hardware, settings
from . import requirements
from .build_steps import BuildSteps

OLDEST_JAX = (0, 7, 0)
FIRST_JAX_WITHOUT_PYTHON_311 = (0, 11, 0)
NEWER_PYTHONS = ("3.12", "3.13", "3.14")
# Set for a suite that has results from plain asv. Its CPU series go on under their old names.
UNLABELLED = "KBENCH_UNLABELLED_HISTORY"
VERSION = re.compile(r"\d+\.\d+\.\d+(\.\d+|\.dev\d{8})?")
NIGHTLY_INDEX = "https://us-python.pkg.dev/ml-oss-artifacts-published/jax/simple/"
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
OF_VARIABLES = ("env", "env_nobuild")  # The kinds of entry in asv's matrix.

PYTHON, JAX = ("python", None), ("req", "jax")
Entries = dict[tuple[str, str | None], str]


def device(matrix: Mapping[str, str] | None = None) -> hardware.Device:
    """Under the variables of an entry of asv's matrix, which come before the shell's."""
    variables = {**os.environ, **(matrix or {})}
    if not (cluster := clusters.current()):
        return hardware.detect(variables)
    of_the_pool = cluster.pool.kind.device
    if (chosen := hardware.chosen_platform(variables)) not in ("", "cpu", of_the_pool.platform):
        raise KbenchError(f"{chosen} was asked for, and the pool has {cluster.pool.kind}")
    return hardware.Device("cpu") if chosen == "cpu" else of_the_pool


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def index_for(*versions: str) -> list[str]:
    """pip's flags to find these versions of JAX. Its nightly builds are not on PyPI."""
    if not any(".dev" in version for version in versions):
        return []
    return ["--extra-index-url", os.environ.get("KBENCH_NIGHTLY_INDEX") or NIGHTLY_INDEX]


def chosen_jax_versions() -> list[str]:
    versions = os.environ.get("KBENCH_JAX", "").replace(",", " ").split()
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
        found = Virtualenv._find_python(candidate)
        if found and subprocess.run([found, "-c", ""], capture_output=True).returncode == 0:
            return candidate
    raise KbenchError(f"JAX {jax} needs Python 3.12 or newer; put python3.12 on the PATH")


def with_chosen_jax(iter_matrix: Callable[..., Iterator[Entries]], *args: Any) -> list[Entries]:
    """asv's matrix, with the releases in KBENCH_JAX in place of the pinned one."""
    versions, matrix = chosen_jax_versions(), []
    for entries in iter_matrix(*args):
        packages = (key for key in entries if key[0] == "req")
        jax = next((key for key in packages if settings.is_jax(str(key[1]))), JAX)
        variants = [
            entries | {jax: version, PYTHON: _python_for(version, entries[PYTHON])}
            for version in versions
        ]
        matrix += [each for each in variants or [entries] if each not in matrix]
    return matrix


def with_labels(parse_entries: Callable[[Entries], Any], entries: Entries) -> Any:
    """asv's reading of one matrix entry, plus the device and the settings of this run."""
    python, packages, variables = parse_entries(entries)
    matrix = {name: value for (_, name), value in variables.items()}
    found = device(matrix)
    labels = settings.labels(found, {**os.environ, **matrix}, matrix)
    if found.platform == "cpu" and os.environ.get(UNLABELLED):
        del labels["KBENCH_DEVICE"]
    if found.jax_extra and any(map(settings.is_jax, packages)):
        labels["KBENCH_JAX_EXTRA"] = found.jax_extra
    if (cluster := clusters.current()) and cluster.pool.kind.share:
        labels[settings.SHARE] = cluster.pool.kind.share
    of_the_build = *settings.BUILD_SETTINGS, "KBENCH_JAX_EXTRA"
    for name, value in labels.items():
        if name not in matrix:
            variables["build" if name in of_the_build else "nobuild", name] = value
    return python, packages, variables


def name_without_secrets(
    asvs: Callable[..., str],
    tool: str,
    python: str,
    packages: Any,
    tagged: Any,
    build: bool = False,
) -> str:
    """An environment's name goes into logs and into the names of result files."""
    shown = settings.without_secret_values({name: x for (_, name), x in tagged.items()})
    return asvs(tool, python, packages, {key: shown[key[1]] for key in tagged}, build)


def matrix_variables(conf: Any) -> list[dict[str, Any]]:
    """Returns each table of variables in asv's matrix, and in the entries that it includes."""
    tables = (entry.get(kind) for entry in (conf.matrix, *conf.include) for kind in OF_VARIABLES)
    return [table for table in tables if isinstance(table, dict)]


def overridden(conf: Any, changes: Mapping[str, str]) -> Any:
    """A copy of asv's configuration, whose matrix has these values for the variables it sets."""
    changed = copy.copy(conf)
    changed.matrix = copy.deepcopy(conf.matrix)
    for entries in (changed.matrix.get(kind, {}) for kind in OF_VARIABLES):
        entries.update({name: [changes[name]] for name in entries.keys() & changes.keys()})
    return changed


def _preallocates(conf: Any) -> bool:
    """Whether the user has JAX take most of a card at once."""
    given = [place.get(PREALLOCATE) for place in (os.environ, *matrix_variables(conf))]
    values = itertools.chain.from_iterable(x if isinstance(x, list) else [x] for x in given)
    return any(x not in (None, "", "0", "false", "False") for x in values)


def choose_whole_processes(conf: Any) -> None:
    """On a GPU with no room for a second process, a sound commit's cases would fail."""
    platform = device().platform
    is_exclusive = platform == "gpu" and cuda_driver.ask(os.environ).is_exclusive
    if is_exclusive or (platform in ("gpu", "rocm") and _preallocates(conf)):
        os.environ["KBENCH_WHOLE_PROCESSES"] = os.environ.get("KBENCH_WHOLE_PROCESSES") or "1"


def platform_of(env: Any) -> str:
    return env.env_vars.get("KBENCH_DEVICE", "cpu")


def worker_variables(env: Any, inherited: Mapping[str, str]) -> dict[str, str]:
    """What a measuring process gets, from what asv would give a benchmark in that environment."""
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
        if index := index_for(jax := requirements.jax_version(self.requirements)):
            wanted.append(f"jaxlib=={jax}")  # A nightly JAX would take the last release's.
        output, _, code = self._run_pip(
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
