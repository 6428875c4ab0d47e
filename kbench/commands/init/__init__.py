"""`kbench init`: sets another JAX project up for asv and kbench. It replaces no file."""

import argparse
import configparser
import json
import os
import re
import string
import tomllib
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from ... import features
from ...errors import KbenchError
from ...project.adapted import KEY, recognised
from ...project.environment import VERSION
from ...project.settings import Settings
from ...system import git, safeguards
from ...units import counted
from ..entry import CONFIG

TEMPLATES, SUITE = Path(__file__).with_name("templates"), Path("benchmarks")
WORKFLOWS = "github.workflows"
SPARE_SUITE = Path("asv_benchmarks")
NOT_THE_LIBRARY = re.compile(r"tests?|docs?|examples?|benchmarks?|scripts|tools|setup|conftest")
NOT_THE_USERS = re.compile(r"(^|/)(\.|site-packages/)")
# They are what the matrix installs, so their own repository is not built.
OF_THE_MATRIX = ("jax", "jaxlib")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Run it in the folder that has pyproject.toml or setup.py, or only benchmarks."
    add = parser.add_argument
    add("--jax", metavar="VERSION", help="the JAX to pin (default: the one installed here)")
    add("--package", metavar="NAME", help="what the project is imported as (default: found)")
    if features.is_present(WORKFLOWS):
        features.load(WORKFLOWS).add_arguments(parser)


def _declared_name(path: Path) -> str | None:
    """Returns the name that pyproject.toml, setup.cfg or setup.py gives the project."""
    if path.suffix == ".toml":
        tables = tomllib.loads(path.read_text("utf-8-sig"))
        name: str | None = (tables.get("project") or tables.get("tool", {}).get("poetry", {})).get(
            "name"
        )
        return name
    if path.suffix == ".cfg":
        parser = configparser.ConfigParser(interpolation=None)
        parser.read(path)
        return parser.get("metadata", "name", fallback=None)
    named = re.search(
        r"\b(?:project_)?name\s*=\s*['\"]([\w.-]+)['\"]", path.read_text(errors="replace")
    )
    return named[1] if named else None


def _distribution_name() -> str:
    for path in filter(Path.exists, map(Path, ("pyproject.toml", "setup.cfg", "setup.py"))):
        try:
            if name := _declared_name(path):
                return name
        except (ValueError, configparser.Error) as error:
            raise KbenchError(f"cannot read {path}: {str(error).splitlines()[0]}") from None
    return Path.cwd().name


def _package(project: str) -> str:
    roots = [Path("src"), Path("python"), Path()]
    packages = [path.parent.name for root in roots for path in root.glob("*/__init__.py")]
    modules = [path.stem for root in roots for path in root.glob("*.py")]
    if (usual := re.sub(r"\W", "_", project).lower()) in (*packages, *modules):
        return usual
    candidates = sorted(
        {name for name in packages or modules if not NOT_THE_LIBRARY.fullmatch(name)}
    )
    if len(candidates) != 1:
        seen = (
            f"it could be {' or '.join(candidates)}"
            if candidates
            else "there is none here or in src/"
        )
        raise KbenchError(f"name the project's package with --package: {seen}")
    return candidates[0]


def _history(builds: bool) -> dict[str, Any]:
    """Returns the keys that say which commits asv builds."""
    if not builds:
        return {"repo": ".", "dvcs": "none", "build_command": [], "install_command": []}
    top = Path(git.run(Path(), "rev-parse", "--show-toplevel"))
    below = {} if top == Path.cwd() else {"repo_subdir": os.path.relpath(Path.cwd(), top)}
    return {"repo": os.path.relpath(top), **below, "branches": ["HEAD"]}


def _configuration(project: str, jax: str, adapted: Mapping[str, list[str]], builds: bool) -> str:
    # With other files in it, asv would import those too.
    suite = SPARE_SUITE if adapted and SUITE.exists() else SUITE
    times = r"(?![\w.]*\.(track|peakmem)_)" if adapted else r"[\w.]*\.time_"
    settings = {
        "version": 1,
        "project": project,
        **_history(builds),
        "plugins": [".kbench.plugin"],
        "environment_type": "virtualenv",
        "matrix": {"req": {"jax": [jax]}},
        "build_cache_size": 32,
        "regressions_thresholds": {
            r"[\w.]*\.track_": 0,
            r"[\w.]*\.peakmem_": 0.05,
            times: 0.1,
        },
        "benchmark_dir": str(suite),
        **({KEY: adapted} if adapted else {}),
        **{f"{name}_dir": f".asv/{name}" for name in ("env", "results", "html")},
    }
    lines = (f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in settings.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _files(pattern: str) -> list[Path]:
    """Those below this folder that git does not ignore, or without git that are not installed."""
    if not git.is_in_a_repository(Path()):
        below = Path().rglob(pattern.rpartition("/")[2])
        return [path for path in below if not NOT_THE_USERS.search(path.as_posix())]
    names = git.run(Path(), "ls-files", "-z", "--cached", "--others", "--exclude-standard", pattern)
    return [path for path in map(Path, names.split("\0")) if path.is_file()]


def _advise(config: Path, adapted: Mapping[str, list[str]]) -> KbenchError:
    """Returns an error that says how to change an existing configuration, which is its owner's."""
    advice = f'{config} exists; add "plugins": [".kbench.plugin"] to it instead'
    if adapted:
        moved = {
            key: [os.path.relpath(path, config.parent) for path in paths]
            for key, paths in adapted.items()
        }
        advice += f', and for your other benchmarks "{KEY}": {json.dumps(moved)}'
    return KbenchError(advice + ("" if config.parent == Path() else f"; work in {config.parent}"))


def _example(package: str) -> dict[Path, str]:
    if not package.isidentifier():
        raise KbenchError(f"{package!r} cannot be imported; name the package with --package")
    files = {SUITE / "__init__.py": ""}
    for template in sorted(TEMPLATES.glob("*.txt")):
        text = string.Template(template.read_text()).substitute(package=package)
        files[SUITE / f"{template.stem}.py"] = text
    return files


def _write_suite(args: argparse.Namespace) -> None:
    adapted = recognised(_files("*.py"))
    for existing in [*Path().glob(f"{CONFIG}*"), *_files(f":(glob)*/{CONFIG}")]:
        raise _advise(existing, adapted)
    jax = args.jax or metadata.version("jax")
    if not VERSION.fullmatch(jax):
        raise KbenchError(f"--jax is {jax!r}; give a release, such as 0.10.2")
    project = _distribution_name()
    has_a_package = any(Path(name).exists() for name in ("pyproject.toml", "setup.py"))
    builds = has_a_package and project not in OF_THE_MATRIX
    files = {Path(".asv/.gitignore"): "*\n"}
    if adapted:
        listed = " and ".join(
            f"{counted(len(paths), 'file')} for {key}" for key, paths in adapted.items()
        )
        advice = f"{CONFIG} names {listed}. Add what else they import to its matrix"
    elif builds:
        package = args.package or _package(project)
        files |= _example(package)
        advice = f"Put a call of {package} into {SUITE}/example.py"
    elif any(SUITE.glob("*.py")):
        files[SUITE / "__init__.py"] = ""
        advice = f"Add what else {SUITE}/ imports to the matrix of {CONFIG}"
    else:
        raise KbenchError(
            "there is no pyproject.toml or setup.py here, so pip cannot build it, and there are "
            f"no benchmarks: no file for google_benchmark or pytest-benchmark, and no {SUITE}/"
        )
    # Last: it marks the work as done.
    files[Path(CONFIG)] = _configuration(project if builds else "benchmarks", jax, adapted, builds)
    for path, text in files.items():
        if is_new := not os.path.lexists(path):
            path.parent.mkdir(exist_ok=True)
            safeguards.write_text(path, text)
        print("Wrote" if is_new else "Kept", path)
    if builds:
        print(f"\nJAX is pinned at {jax}. {advice}, and then:\n  kbench run HEAD~3..HEAD")
    else:
        print(f"\nNothing here is built, and JAX {jax} comes from the index. {advice}, and then:")
        print(f"  kbench list\n  kbench blame --jax OLDER {jax} -b NAME")


def main(args: argparse.Namespace, settings: Settings) -> int:
    github: Any = features.load(WORKFLOWS) if features.is_present(WORKFLOWS) else None
    workflows = github.choices(args) if github else None
    if not (workflows and Path(CONFIG).exists()):
        _write_suite(args)
    if workflows:
        github.write(workflows)
    return 0
