"""`judge` runs a pull request's code and can write nothing. `comment` writes, and runs none."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..commands import compare
from ..errors import KbenchError
from ..system import git, safeguards
from .comment import Outcome
from .job import Job

REPORT, TABLE, NOTES = "compare.json", "compare.md", "notes.json"
AUTHOR = "github-actions[bot]"
MARK = re.compile(r"<!-- kbench (\S+) (\d+) (\d+) -->")
LARGEST_FILE = 32 << 20


def judge(job: Job, folder: Path, flags: Sequence[str]) -> int:
    target = job.variable("GITHUB_BASE_REF")
    tip = git.resolve(Path(), f"refs/remotes/origin/{target}")
    folder.mkdir(parents=True, exist_ok=True)
    parser = argparse.ArgumentParser(prog="kbench compare", allow_abbrev=False)
    compare.add_arguments(parser)
    files = "--json", str(folder / REPORT), "--markdown", str(folder / TABLE)
    args = parser.parse_args([*flags, *files, git.run(Path(), "merge-base", tip, "HEAD"), "HEAD"])
    errors: list[str] = []
    try:
        status, errors = compare.compared(args, job.settings)
    except KbenchError as error:
        errors = [str(error)]
        raise
    finally:
        notes = {"target": target, "errors": list(map(job.settings.publishable, errors))}
        safeguards.write_text(folder / NOTES, json.dumps(notes))
    if (folder / TABLE).exists():
        job.append("GITHUB_STEP_SUMMARY", (folder / TABLE).read_text("utf-8"))
    return status


def _untrusted(path: Path) -> dict[str, Any]:
    """Returns a JSON object that a pull request has written, or {} for anything else."""
    try:
        document = json.loads(path.read_bytes()) if path.stat().st_size <= LARGEST_FILE else None
    except (OSError, ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _pull_requests(job: Job, run: dict[str, Any], target: object) -> list[int]:
    """Returns the open pull requests whose head the run judged.

    GitHub is asked, since the event lists none from a fork.
    """
    source = run["head_repository"]
    if not source:  # The fork is deleted.
        return []
    head = f"{source['owner']['login']}:{run['head_branch']}"
    pulls = [
        pull
        for pull in job.listed("pulls", state="open", head=head)
        if pull["head"]["sha"] == run["head_sha"]
        if (pull["head"]["repo"] or {}).get("id") == source["id"]
    ]
    # One branch can be proposed to several. The run's own word only chooses among those.
    if len(pulls) > 1 and target is not None:
        pulls = [pull for pull in pulls if pull["base"]["ref"] == target]
    return [pull["number"] for pull in pulls]


def _keep_one_comment(job: Job, number: int, order: tuple[str, int, int], text: str) -> str:
    """Writes kbench's one comment, unless a later run has. Returns what it did, in words."""
    body = {"body": "<!-- kbench {} {} {} -->\n".format(*order) + text}
    comments = f"issues/{number}/comments"
    for existing in job.listed(comments):
        is_the_bots = (existing["user"] or {}).get("login") == AUTHOR
        mark = MARK.match(existing["body"]) if is_the_bots else None
        if not mark:
            continue
        if (mark[1], int(mark[2]), int(mark[3])) > order:
            return "Kept a later run's comment"
        job.call("PATCH", f"issues/comments/{existing['id']}", body)
        return "Updated the comment"
    job.call("POST", comments, body)
    return "Commented"


def comment(job: Job, folder: Path) -> None:
    run = job.event().get("workflow_run") or {}
    if run.get("event") != "pull_request":
        raise KbenchError("this event is not the end of a pull request's run")
    notes = _untrusted(folder / NOTES)
    outcome = Outcome(run["conclusion"], _untrusted(folder / REPORT), notes.get("errors"))
    text = outcome.markdown(run["head_sha"], run["html_url"])
    order = run["run_started_at"], run["id"], run["run_attempt"]  # A re-run starts anew.
    numbers = _pull_requests(job, run, notes.get("target"))
    if not numbers:
        print(f"No open pull request ends at {run['head_sha'][:8]} any more.")
    for number in numbers:
        print(f"{_keep_one_comment(job, number, order, text)} on #{number}.")
