"""Publishes the site through a branch. GitHub would not serve a second deployment of one commit."""

import argparse
import re
import shutil
import time
from pathlib import Path

from ..commands import entry
from ..commands.asv import publish as asv_publish
from ..errors import KbenchError
from ..system import git
from .branches import Branch
from .history import RESULTS
from .job import Job, NotFound

SITE = "gh-pages"


def folder_name(text: str) -> str:
    if text != "." and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a plain folder, such as benchmarks")
    return text


def _build(job: Job, html_dir: Path) -> None:
    results = Branch(Path.cwd(), RESULTS)
    with results.checked_out(results.fetch()) as stored:
        # Another device may have stored a later commit than this job checked out.
        git.run(Path(), "pull", "--quiet", "--ff-only")
        with entry.opened(entry.find_config(None, None), job.settings) as project:
            for name in filter(
                None, project.branches
            ):  # A checkout has only one branch of its own.
                is_own = git.run(Path(), "for-each-ref", f"refs/heads/{name}") or name == "HEAD"
                if not is_own and (tip := Branch(Path(), name).as_fetched()):
                    git.run(Path(), "branch", "--", name, tip)
            for path in project.results_dir.glob("*/*.json"):  # Committed with the project.
                if not (copy := stored / path.parent.name / path.name).exists():
                    copy.parent.mkdir(exist_ok=True)
                    shutil.copyfile(path, copy)
            asv_publish.write(project.configured(results_dir=str(stored), html_dir=str(html_dir)))


def _serve(job: Job) -> None:
    """A push with a workflow's token starts no build of Pages, so this asks for one."""
    try:
        pages = job.call("GET", "pages")
    except NotFound:
        pages = {}
    source = pages.get("source") or {}
    if pages.get("build_type") != "workflow" and source == {"branch": SITE, "path": "/"}:
        job.call("POST", "pages/builds")
        print(f"GitHub is building {pages['html_url']}")
    else:
        print(
            f"::warning::The site is not served. In Settings, Pages, deploy from {SITE}, /(root)."
        )


def publish(job: Job, folder: str) -> None:
    """The results are read after the site's branch, so a stale site's push is refused."""

    def build(site: Path, tip: str) -> None:
        try:
            _build(job, site / folder)
        except KbenchError as error:
            cause = str(error).replace(f"{site.parent}/", "")
            advice = "; give `kbench ci publish` a --folder" if "overwrite" in cause else ""
            raise KbenchError(cause + advice) from None
        if not tip or folder == ".":  # Other pages on the branch may need Jekyll.
            (site / ".nojekyll").touch()

    Branch(Path.cwd(), SITE, is_lazy=True).update(build, "Publish the benchmarks", int(time.time()))
    _serve(job)
