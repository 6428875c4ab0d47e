"""`kbench init`: sets another JAX project up for asv and kbench. It replaces no file."""

import argparse
import configparser
import itertools
import json
import os
import re
import string
import tomllib
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from ...errors import KbenchError
from ...github import workflows as github
from ...project.adapted import KEY, recognised
from ...project.environment import VERSION
from ...system import git, safeguards
from ...units import counted
from ..entry import CONFIG

TEMPLATES, SUITE = Path(__file__).with_name("templates"), Path("benchmarks")
SPARE_SUITE = Path("asv_benchmarks")
NOT_THE_LIBRARY = re.compile(r"tests?|docs?|examples?|benchmarks?|scripts|tools|setup|conftest")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Run it in the folder that has pyproject.toml or setup.py."
    add = parser.add_argument
    add("--jax", metavar="VERSION", help="the JAX to pin (default: the one installed here)")
    add("--package", metavar="NAME", help="what the project is imported as (default: found)")
    github.add_arguments(parser)


def _distribution_name() -> str:
    found = {}
    try:
        if (path := Path("pyproject.toml")).exists():
            tables = tomllib.loads(path.read_text("utf-8-sig"))
            found = tables.get("project") or tables.get("tool", {}).get("poetry", {})
        if not found.get("name"):
            (parser := configparser.ConfigParser(interpolation=None)).read(
                path := Path("setup.cfg")
            )
            found = dict(parser["metadata"]) if "metadata" in parser else {}
    except (ValueError, configparser.Error) as error:
        raise KbenchError(f"cannot read {path}: {str(error).splitlines()[0]}") from None
    if found.get("name"):
        return found["name"]
    script = Path("setup.py").read_text(errors="replace") if Path("setup.py").exists() else ""
    named = re.search(r"\bname\s*=\s*['\"]([\w.-]+)['\"]", script)
    return named[1] if named else Path.cwd().name


def _package(project: str) -> str:
    roots = [Path("src"), Path("python"), Path()]
    packages = [path.parent.name for root in roots for path in root.glob("*/__init__.py")]
    modules = [path.stem for root in roots for path in root.glob("*.py")]
    if (usual := re.sub(r"\W", "_", project).lower()) in (*packages, *modules):
        return usual
    found = sorted({x for x in packages or modules if not NOT_THE_LIBRARY.fullmatch(x)})
    if len(found) != 1:
        seen = f"it could be {' or '.join(found)}" if found else "there is none here or in src/"
        raise KbenchError(f"name the project's package with --package: {seen}")
    return found[0]


def _configuration(project: str, jax: str, adapted: Mapping[str, list[str]]) -> str:
    top = Path(git.run(Path(), "rev-parse", "--show-toplevel"))
    below = {} if top == Path.cwd() else {"repo_subdir": os.path.relpath(Path.cwd(), top)}
    # With other files in it, asv would import those too.
    suite = SPARE_SUITE if adapted and SUITE.exists() else SUITE
    times = r"(?![\w.]*\.(track|peakmem)_)" if adapted else r"[\w.]*\.time_"
    settings = {
        "version": 1,
        "project": project,
        "repo": os.path.relpath(top),
        **below,
        "branches": ["HEAD"],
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
    """Those below this folder that git does not ignore."""
    names = git.run(Path(), "ls-files", "-z", "--cached", "--others", "--exclude-standard", pattern)
    return [path for path in map(Path, names.split("\0")) if path.is_file()]


def _advise(config: Path, adapted: Mapping[str, list[str]]) -> KbenchError:
    """A configuration has comments and an order of its own, so its owner makes the change."""
    advice = f'{config} exists; add "plugins": [".kbench.plugin"] to it instead'
    if adapted:
        moved = {k: [os.path.relpath(x, config.parent) for x in own] for k, own in adapted.items()}
        advice += f', and for your other benchmarks "{KEY}": {json.dumps(moved)}'
    return KbenchError(advice + ("" if config.parent == Path() else f"; work in {config.parent}"))


def _write_suite(args: argparse.Namespace) -> None:
    adapted = recognised(_files("*.py"))
    if existing := next(
        itertools.chain(Path().glob(f"{CONFIG}*"), _files(f":(glob)*/{CONFIG}")), None
    ):
        raise _advise(existing, adapted)
    if not any(Path(name).exists() for name in ("pyproject.toml", "setup.py")):
        raise KbenchError("there is no pyproject.toml or setup.py here, so pip cannot build it")
    if not VERSION.fullmatch(jax := args.jax or metadata.version("jax")):
        raise KbenchError(f"--jax is {jax!r}; give a release, such as 0.10.2")
    project = _distribution_name()
    files = {Path(".asv/.gitignore"): "*\n"}
    if adapted:
        found = " and ".join(f"{counted(len(x), 'file')} for {key}" for key, x in adapted.items())
        advice = f"{CONFIG} names {found}. Add what else they import to its matrix"
    else:
        if not (package := args.package or _package(project)).isidentifier():
            raise KbenchError(f"{package!r} cannot be imported; name the package with --package")
        files[SUITE / "__init__.py"] = ""
        for template in sorted(TEMPLATES.glob("*.txt")):
            text = string.Template(template.read_text()).substitute(package=package)
            files[SUITE / f"{template.stem}.py"] = text
        advice = f"Put a call of {package} into {SUITE}/example.py"
    files[Path(CONFIG)] = _configuration(project, jax, adapted)  # Last: it marks the work as done.
    for path, text in files.items():
        if is_new := not os.path.lexists(path):
            path.parent.mkdir(exist_ok=True)
            safeguards.write_text(path, text)
        print("Wrote" if is_new else "Kept", path)
    print(f"\nJAX is pinned at {jax}. {advice}, and then:")
    print("  kbench run HEAD~3..HEAD")


def main(args: argparse.Namespace) -> int:
    workflows = github.choices(args)
    if not (workflows and Path(CONFIG).exists()):
        _write_suite(args)
    if workflows:
        github.write(workflows)
    return 0
