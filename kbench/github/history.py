"""Measures a branch's newest commits on one runner, and keeps the results on a branch.

A stored commit is dated when its run began. So, of two copies of a file, the later run's wins,
in whatever order runs end or are repeated.
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

from ..commands import entry
from ..errors import KbenchError
from ..system import git, safeguards
from ..units import counted
from . import hosted
from .branches import Branch
from .job import Job

RESULTS = "asv-results"
# Travels with the results, and says whose they are. asv reads only files that end in .json.
LABEL = ".kbench-run"
COMMITS_AT_ONCE, COMMITS_ON_OWN_RUNNER, COMMITS_ON_HOSTED_RUNNER = 20, 60, 20


def _is_hosted(job: Job) -> bool:
    return job.variable("RUNNER_ENVIRONMENT") == "github-hosted"


def _machine(job: Job) -> str:
    return hosted.name() if _is_hosted(job) else f"ci-{job.variable('KBENCH_DEVICE')}"


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    safeguards.write_atomically(lambda name: shutil.copyfile(source, name), target)


def restore(job: Job) -> None:
    """Fetches this machine's stored results. Newer ones that the runner still holds stay."""
    with entry.opened(entry.find_config(None, None), job.settings) as project:
        results = project.results_dir.resolve()
    branch, machine = Branch(Path.cwd(), RESULTS), _machine(job)
    tip = branch.as_fetched()  # This job has no credentials to fetch with.
    dates = branch.dates(tip)
    with branch.checked_out(tip) as stored:
        for path in stored.glob(f"{machine}/*.json"):
            name = f"{machine}/{path.name}"
            local = results / name
            if not local.exists() or local.stat().st_mtime < dates[name]:
                _copy(path, local)
    if _is_hosted(job):
        hosted.describe_as_before(results)
    results.mkdir(parents=True, exist_ok=True)
    commit = git.resolve(Path(), "HEAD")
    label = {"machine": machine, "commit": commit, "began": int(time.time())}
    safeguards.write_text(results / LABEL, json.dumps(label))
    job.append("GITHUB_OUTPUT", f"results={results}")
    print(f"This machine is {machine}.")


def measure(job: Job) -> int:
    """Measures the newest commits first, so that a time-out costs only the oldest."""
    most = COMMITS_ON_HOSTED_RUNNER if _is_hosted(job) else COMMITS_ON_OWN_RUNNER
    commits = git.run(Path(), "rev-list", "--first-parent", f"--max-count={most}", "HEAD").split()
    command = [sys.executable, "-P", "-m", "asv", "run", "HASHFILE:-", "--skip-existing"]
    command += ["--machine", _machine(job), "--config", str(entry.find_config(None, None))]
    statuses = []
    for first in range(0, len(commits), COMMITS_AT_ONCE):
        batch = " ".join(commits[first : first + COMMITS_AT_ONCE])
        statuses.append(subprocess.run(command, input=batch, text=True).returncode)
    return int(any(statuses))


def store(handed_on: Path) -> None:
    try:
        label = json.loads((handed_on / LABEL).read_bytes())
        machine, commit, began = label["machine"], label["commit"], int(label["began"])
    except (OSError, ValueError, LookupError, TypeError):
        raise KbenchError(f"{handed_on} does not hold the results of `kbench ci measure`") from None
    files = [path for path in handed_on.glob("*/*.json") if path.parent.name == machine]
    branch = Branch(Path.cwd(), RESULTS)

    def add(stored: Path, tip: str) -> None:
        dates = branch.dates(tip)
        for path in (*files, *handed_on.glob("benchmarks.json")):
            name = str(path.relative_to(handed_on))
            if dates.get(name, 0) <= began:
                _copy(path, stored / name)

    branch.update(add, f"Add results of {machine} up to {commit[:8]}", began)
    print(f"The branch {RESULTS} has the {counted(len(files), 'file')} of {machine}.")
