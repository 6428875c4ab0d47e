"""`kbench init --github`: workflows whose steps are `kbench ci`."""

import argparse
import contextlib
import json
import math
import os
import re
import shlex
from importlib import metadata
from pathlib import Path
from typing import Any

import jinja2

from ..commands.arguments import add_cases, positive
from ..commands.entry import CONFIG
from ..errors import KbenchError
from ..project import config_file
from ..system import git, safeguards
from .history import RESULTS
from .site import SITE, folder_name

WORKFLOWS = "kbench-history.yml", "kbench-nightly.yml", "kbench-pull-request.yml"
FLAGS = "branch", "source", "install", "no_hosted", "site_folder", "paths", "bench", "budget"
PYTHON = "3.12"
# For installing and building, and for a comparison whose budget depends on the suite.
SPARE_MINUTES, USUAL_MINUTES = 30, 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "GitHub Actions", "-b, --budget and --paths apply to pull requests."
    )
    add, either = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add("--github", action="store_true", help="write workflows, also for an existing suite")
    add("--branch", metavar="NAME", help="the default branch (default: origin's, or this one)")
    either(
        "--source",
        metavar="URL",
        help="where pip gets kernellib, as git+https://HOST/PATH@COMMIT (default: where it did)",
    )
    either("--install", metavar="COMMAND", help="a shell command that makes .venv/bin/kbench")
    add("--no-hosted", action="store_true", help="keep no history without BENCHMARK_DEVICES")
    add("--site-folder", metavar="DIR", type=folder_name, help=f"the site's place on {SITE}")
    add("--paths", metavar="GLOB", nargs="+", help="judge only changes to these files")
    add_cases(group)  # type: ignore[arg-type]
    add("--budget", metavar="SECONDS", type=positive, help="as for `kbench compare`")


def _words(args: argparse.Namespace, *names: str) -> list[str]:
    """Returns those flags as a user would type them."""
    words = []
    for name in names:
        flag, value = f"--{name.replace('_', '-')}", getattr(args, name)
        if value is True:
            words.append(flag)
        elif name == "paths" and value:
            words += [flag, *map(shlex.quote, value)]
        elif isinstance(value, float):
            words.append(f"{flag}={value:g}")
        elif value:
            values = value if name == "bench" else [value]
            words += [f"{flag}={shlex.quote(text)}" for text in values]
    return words


def _installed_source() -> str:
    """pip's record of the commit that it installed (PEP 610), less any credentials."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        record = json.loads(metadata.distribution("kernellib").read_text("direct_url.json") or "{}")
        address = re.fullmatch(r"https://(?:[^/]*@)?(.*)", record.get("url", ""))
        if address and record.get("vcs_info", {}).get("vcs") == "git":
            below = f"#subdirectory={record['subdirectory']}" if "subdirectory" in record else ""
            return f"git+https://{address[1]}@{record['vcs_info']['commit_id']}{below}"
    raise KbenchError(
        "kernellib is not on PyPI, and this copy is not from git over https; say where the "
        "workflows get it, with --source git+https://HOST/PATH@COMMIT"
    )


def _installing(source: str) -> dict[str, str]:
    if not (address := re.fullmatch(r"(?:git\+)?https://([^/\s]+)/\S+", source)):
        raise KbenchError("--source must start with git+https://, or with https:// for an archive")
    if "@" in address[1]:
        raise KbenchError("--source holds credentials, which the workflows would publish")
    requirement = shlex.quote(f"kernellib[bench] @ {source}")
    command = f"python3 -m venv --clear .venv && .venv/bin/pip install --quiet {requirement}"
    return {"install_command": command, "source_host": address[1]}


def _default_branch() -> str:
    for ref in ("refs/remotes/origin/HEAD", "HEAD"):
        with contextlib.suppress(KbenchError):
            name = git.run(Path(), "symbolic-ref", ref)
            return re.sub(r"^refs/(remotes/origin|heads)/", "", name)
    raise KbenchError("HEAD is on no branch; name the default branch with --branch")


def choices(args: argparse.Namespace) -> dict[str, Any] | None:
    """What the flags put into the workflows. They are checked before any file is written."""
    if not args.github:
        if stray := _words(args, *FLAGS):
            raise KbenchError(f"{stray[0].partition('=')[0]} needs --github")
        return None
    top = Path(git.run(Path(), "rev-parse", "--show-toplevel"))
    branch = args.branch or _default_branch()
    git.run(Path(), "check-ref-format", "--branch", branch)
    command, folder = " ".join(_words(args, "github", *FLAGS)), os.path.relpath(Path.cwd(), top)
    for text in (branch, folder, *_words(args, *FLAGS)):
        if "${{" in text or not text.isprintable():
            raise KbenchError(f"a workflow cannot hold {text!r} as text")
    return {
        "top": top,
        "folder": folder,
        "command": f"kbench init {command}",
        "branch": branch,
        "branch_filter": re.sub(r"[+!]", r"\\\g<0>", branch),
        "install_command": args.install,
        "source_host": "",
        **({} if args.install else _installing(args.source or _installed_source())),
        "hosted": not args.no_hosted,
        "paths": args.paths,
        "publish_flags": f" --folder {args.site_folder}" if args.site_folder else "",
        "compare_flags": "".join(f" {word}" for word in _words(args, "bench", "budget")),
        "minutes": SPARE_MINUTES + math.ceil(args.budget / 60) if args.budget else USUAL_MINUTES,
    }


def _of_the_suite(top: Path) -> dict[str, Any]:
    """Returns what the workflows must install for asv. The last Python runs kbench."""
    settings = config_file.settings(Path(CONFIG))
    if not any(name.lstrip(".") == "kbench.plugin" for name in settings.get("plugins", ())):
        raise KbenchError(f'add "plugins": [".kbench.plugin"] to {CONFIG} first')
    if Path(settings.get("repo", "")).resolve() != top:
        here = os.path.relpath(top)
        raise KbenchError(f'set "repo" to "{here}" in {CONFIG}, so that asv sees a pull request')
    named = [
        python
        for python in map(str, settings.get("pythons", ()))
        if re.fullmatch(r"3\.\d+", python)
    ]
    pythons = [*(python for python in named if python != PYTHON), PYTHON]
    keys = "environment_type", "build_command", "install_command", "uninstall_command"
    uses = json.dumps([settings.get(key) for key in keys])
    return {"pythons": "\n".join(pythons), "needs_uv": bool(re.search(r"\buv\b", uses))}


def write(chosen: dict[str, Any]) -> None:
    templates = jinja2.Environment(
        "<%", "%>", "<<", ">>",  # GitHub has the braces.
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )  # fmt: skip
    templates.filters["quoted"] = lambda text: json.dumps(text, ensure_ascii=False)
    chosen = chosen | _of_the_suite(chosen["top"]) | {"SITE": SITE, "RESULTS": RESULTS}
    folder = Path(os.path.relpath(chosen["top"] / ".github/workflows"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise KbenchError(f"{folder} is not a folder, so the workflows cannot go there") from None
    for name in WORKFLOWS:
        text = templates.get_template(name).render(chosen)
        path = folder / name
        if not os.path.lexists(path):
            safeguards.write_text(path, text)
            print("Wrote", path)
        elif path.is_file() and path.read_bytes() == text.encode():
            print("Kept", path)
        else:
            print(f"Kept {path}, which differs; delete it to have it written anew")
    print(f"\nPush these to {chosen['branch']}. After the first run, let Pages deploy from {SITE}.")
