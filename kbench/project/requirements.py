"""What goes into an environment, and which of that belongs to one build."""

import re
import shlex
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..system.labels import is_jax
from ..system.processes import KBENCH

PINNED = dict(re.findall(r"^(\w+)==(.*)", (KBENCH / "requirements.txt").read_text(), re.MULTILINE))
BUILD_TOOLS = ("setuptools>=70.1", "wheel")

# In the place of asv's own, which fail on a second wheel and replace the pinned JAX.
BUILD_COMMAND = ["python -m pip wheel --no-deps --wheel-dir {build_cache_dir} {build_dir}"]
INSTALL_COMMAND = [
    "in-dir={env_dir} python -m pip install --no-deps --force-reinstall {wheel_file}",
    "in-dir={env_dir} python -m pip install {wheel_file}",
]


def _name(requirement: str) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", requirement.removeprefix("pip+"))[0])


def jax_version(matrix: Mapping[str, str]) -> str:
    return next((version or "" for name, version in matrix.items() if is_jax(name)), "")


def _with_extra(name: str, jax_extra: str | None) -> str:
    """An extra that the matrix itself names is left as it is."""
    is_bare = name.removeprefix("pip+").lower() == "jax"
    return f"jax[{jax_extra}]" if is_bare and jax_extra else name


def _declared(name: str, version: str | None) -> list[str]:
    """As asv's matrix has it: a bare version is exact, and a name may bring pip's flags."""
    name, version = name.removeprefix("pip+"), version or ""
    text = f"{name}=={version}" if version[:1].isdigit() else f"{name}{version}"
    return shlex.split(text) if text.startswith("-") else [text]


def of_environment(
    matrix: Mapping[str, str], for_building: Mapping[str, str], jax_extra: str | None
) -> list[str]:
    """Returns pip's arguments. `for_building` is what asv adds, such as a build's `requires`."""
    wanted = [f"asv_runner=={PINNED['asv_runner']}", *BUILD_TOOLS]
    if jax_extra and jax_extra.startswith("cuda"):
        wanted.append("absl-py")  # Mosaic GPU imports it without depending on it.
    left_out = "asv-runner", *(("jax", "jaxlib") if any(map(is_jax, matrix)) else ())
    tools = {name: version for name, version in for_building.items() if _name(name) not in left_out}
    # asv moves an entry of the matrix to `for_building` if both have it.
    for name, version in (*tools.items(), *matrix.items()):
        wanted += _declared(_with_extra(name, jax_extra), version)
    return wanted


def pins(matrix: Mapping[str, str]) -> str:
    """pip's constraints, under which a commit is installed."""
    exact = (item for item in matrix.items() if (item[1] or "")[:1].isdigit())
    return "".join(f"{_name(name)}=={version}\n" for name, version in exact)


def installed_project(name: str, packages: str) -> metadata.Distribution | None:
    """asv's `project` is only a title in some suites. Then it is what pip last took from a file."""
    if named := next(iter(metadata.distributions(name=name, path=[packages])), None):
        return named
    local = Path(packages).glob("*.dist-info/direct_url.json")
    newest = max(local, key=lambda path: path.stat().st_mtime, default=None)
    return metadata.Distribution.at(newest.parent) if newest else None


def moved_pins(
    changed: Mapping[str, metadata.Distribution | None], matrix: Mapping[str, str]
) -> str:
    """Returns the pins that an install has broken, in words such as "jax==0.10.2 with 0.9.0"."""
    moved = []
    for pin in map(Requirement, pins(matrix).splitlines()):
        installed = changed.get(pin.name)
        if installed and not pin.specifier.contains(installed.version, prereleases=True):
            moved.append(f"{pin} with {installed.version}")
    return ", ".join(moved)
