"""Runs a repository's workflows as GitHub documents it: `run:` for real, `uses:` by stand-ins."""

import dataclasses
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from tests.kbench.ci.api import REPOSITORY, token
from tests.kbench.scratch import ROOT, git

HISTORY, NIGHTLY, PULL_REQUEST = (f"kbench-{x}.yml" for x in ("history", "nightly", "pull-request"))
# It serves only a git that has been given the job's token.
WITH_A_TOKEN = 'echo "$TOKEN" | grep -q contents: && git-upload-pack'
FORK = {"id": 2, "owner": {"login": "stranger"}}
# `python3 -m venv` gives a pip that installs this checkout, and `gh` notes what it is asked.
TOOLS = {
    "python3": 'mkdir -p "${@: -1}/bin" && cp "$(dirname "$0")/pip.sh" "${@: -1}/bin/pip"',
    "pip.sh": '[[ ${@: -1} = "kernellib[bench] @ "* ]] && cp "$TOOLS/kbench.sh" "${0%pip}kbench"',
    "kbench.sh": f'PYTHONPATH={shlex.quote(str(ROOT))} exec "$PYTHON" -P -m kbench "$@"',
    "gh": '[[ $GH_TOKEN = *actions:write* ]] && echo "$@" >>"$TOOLS/dispatched"',
}


def evaluate(expression, contexts, has_failed=False):
    def look_up(path):
        found = contexts
        for key in path.split("."):
            found = (found or {}).get(key)
        return found

    def in_python(word):
        operators = {"&&": " and ", "||": " or ", "!": " not "}
        is_path = word[0][0].isalpha() and word[0][-1] != "("
        return f"look_up({word[0]!r})" if is_path else operators.get(word[0], word[0])

    functions = {"look_up": look_up, "fromJSON": json.loads, "format": str.format}
    functions |= {"always": lambda: True, "cancelled": lambda: False}
    functions["success"] = lambda: not has_failed
    return eval(re.sub(r"'[^']*'|&&|\|\||!=?|[a-z][\w.-]*\(?", in_python, expression), functions)


def expand(value, contexts):
    if isinstance(value, dict):
        return {key: expand(x, contexts) for key, x in value.items()}
    if isinstance(value, list):
        return [expand(x, contexts) for x in value]
    if not isinstance(value, str):
        return value
    if whole := re.fullmatch(r"\$\{\{([^$]*)\}\}", value):
        return evaluate(whole[1], contexts)
    return re.sub(r"\$\{\{(.*?)\}\}", lambda x: str(evaluate(x[1], contexts) or ""), value)


def is_due(job_or_step, contexts, has_failed):
    condition = job_or_step.get("if", "success()").removeprefix("${{").removesuffix("}}")
    if not re.search(r"(always|cancelled|success)\(", condition):
        condition = f"success() && ({condition})"
    return evaluate(condition, contexts, has_failed)


@dataclasses.dataclass
class Run:
    workflow: dict
    github: dict
    inputs: dict
    commit: str
    jobs: dict = dataclasses.field(default_factory=dict)
    artifacts: dict = dataclasses.field(default_factory=dict)
    runners: dict = dataclasses.field(default_factory=dict)
    workspaces: dict = dataclasses.field(default_factory=dict)
    log: str = ""

    @property
    def results(self):
        return {name: x["result"] for name, x in self.jobs.items() if x["result"] != "skipped"}


class Actions:
    def __init__(self, toy, api, branch="trunk"):
        self.toy, self.api, self.branch = toy, api, branch
        self.root, self.variables, self.runs = toy.path.parent, {}, {}
        self.origin, self.tools = self.root / "origin.git", self.root / "tools"
        self.environ, self.served, self._clock = {}, None, itertools.count(10)
        self.has_timed_out = lambda: False
        git(self.root, "init", "--quiet", "--bare", f"--initial-branch={branch}", self.origin)
        git(self.origin, "config", "uploadpack.allowFilter", "true")
        git(toy.path, "remote", "add", "origin", self.origin)
        self.tools.mkdir()
        for name, script in TOOLS.items():
            (self.tools / name).write_text(f"#!/bin/bash\n{script}\n")
            (self.tools / name).chmod(0o755)
        api.build_pages = lambda: setattr(self, "served", git(self.origin, "rev-parse", "gh-pages"))

    def start(self, file, event_name, event=None, inputs=None, ref=None):
        """A run that has yet to do any job."""
        commit = git(self.origin, "rev-parse", ref or self.branch)
        workflow = yaml.safe_load(git(self.origin, "show", f"{commit}:.github/workflows/{file}"))
        assert event_name in workflow[True]  # YAML reads `on` as true.
        github = {"event_name": event_name, "event": event or {}, "run_attempt": 0}
        github["run_id"] = len(self.runs) + 1
        self.runs[github["run_id"]] = run = Run(workflow, github, inputs or {}, commit)
        return run

    def attempt(self, run, *only):
        """All its jobs, or only those, as when failed jobs are run again."""
        run.github["run_attempt"] += 1
        run.github["started"] = f"2030-01-01T00:00:{next(self._clock)}Z"
        for name in only or run.workflow["jobs"]:
            job = run.workflow["jobs"][name]
            needs = {job["needs"]: run.jobs[job["needs"]]} if "needs" in job else {}
            contexts = {"github": run.github, "inputs": run.inputs, "vars": self.variables}
            contexts["needs"] = needs
            run.jobs[name] = {"result": "skipped"}
            if is_due(job, contexts, any(x["result"] != "success" for x in needs.values())):
                matrix = expand(job.get("strategy", {}).get("matrix", {}), contexts)
                for values in itertools.product(*matrix.values()):
                    contexts["matrix"] = dict(zip(matrix, values, strict=True))
                    self._job(run, name, job, contexts)
        return run

    def push(self):
        git(self.toy.path, "push", "--quiet", "origin", self.branch)
        return self.attempt(self.start(HISTORY, "push"))

    def dispatched(self):
        """The runs that `gh workflow run` has asked for, not yet attempted."""
        lines = (self.tools / "dispatched").read_text().splitlines()
        (self.tools / "dispatched").unlink()
        form = rf"workflow run (\S+) --repo {REPOSITORY} --ref (\S+)(?: --raw-field device=(.*))?"
        asked = (re.fullmatch(form, line).groups() for line in lines)
        return [self.start(x, "workflow_dispatch", {}, {"device": d}, ref) for x, ref, d in asked]

    def night(self):
        """The run that the schedule sets off, not yet attempted."""
        self.attempt(self.start(NIGHTLY, "schedule"))
        (run,) = self.dispatched()
        return run

    def pull_request(self, number, branch):
        """Proposes the toy's HEAD from a fork, and judges it."""
        git(self.toy.path, "push", "--quiet", "--force", "origin", f"HEAD:refs/pull/{number}/head")
        self.api.propose(number, FORK, branch, sha := git(self.toy.path, "rev-parse", "HEAD"))
        event = {"pull_request": self.api.pulls[number]}
        return self.attempt(self.start(PULL_REQUEST, "pull_request", event, ref=sha))

    def completed(self, run):
        """The run that a pull request's run sets off when it ends."""
        head = run.github["event"]["pull_request"]["head"]
        (conclusion,) = run.results.values()
        about = {"id": run.github["run_id"], "run_attempt": run.github["run_attempt"]}
        about |= {"event": "pull_request", "conclusion": conclusion, "pull_requests": []}
        about |= {"head_sha": head["sha"], "head_branch": head["ref"], "head_repository": FORK}
        about |= {"run_started_at": run.github["started"], "html_url": "https://run.invalid"}
        follower = self.start(HISTORY, "workflow_run", {"workflow_run": about})
        assert run.workflow["name"] in follower.workflow[True]["workflow_run"]["workflows"]
        return self.attempt(follower)

    def _job(self, run, name, job, contexts):
        labels = run.runners[name] = expand(job["runs-on"], contexts)
        is_own, temporary = "self-hosted" in labels, Path(tempfile.mkdtemp(dir=self.root))
        workspace = self.root / "-".join(labels) if is_own else Path(f"{temporary}-work")
        workspace.mkdir(exist_ok=True)
        run.workspaces[name] = workspace
        runner = {"temp": str(temporary), "workspace": workspace}
        runner["environment"] = "self-hosted" if is_own else "github-hosted"
        granted = token(job.get("permissions", run.workflow["permissions"]))
        contexts = contexts | {"runner": runner, "steps": {}}
        contexts["github"] = run.github | {"token": granted, "server_url": "https://forge.invalid"}
        has_failed = False
        for step in job["steps"]:
            if not is_due(step, contexts, has_failed):
                continue
            if "run" in step:
                is_ok, outputs = self._shell(run, job, expand(step, contexts), contexts)
            else:
                action = re.fullmatch(r"actions/(.*)@v\d", step["uses"])[1].replace("-", "_")
                given = expand(step["with"], contexts)
                is_ok, outputs = getattr(self, f"_{action}")(run, given, contexts)
            contexts["steps"][step.get("id")] = {"outputs": outputs}
            has_failed |= not (is_ok or step.get("continue-on-error"))
        outputs = expand(job.get("outputs", {}), contexts)
        run.jobs[name] = {"result": "failure" if has_failed else "success", "outputs": outputs}

    def _shell(self, run, job, step, contexts):
        runner = contexts["runner"]
        files = {x: Path(runner["temp"], x) for x in ("OUTPUT", "STEP_SUMMARY", "EVENT_PATH")}
        files["OUTPUT"].write_text("")
        files["EVENT_PATH"].write_text(json.dumps(run.github["event"]))
        ours = files | {"ACTIONS": "true", "API_URL": self.api.url, "REPOSITORY": REPOSITORY}
        ours["REF_NAME"] = self.branch
        ours["BASE_REF"] = evaluate("github.event.pull_request.base.ref", contexts) or ""
        variables = {f"GITHUB_{name}": value for name, value in ours.items()}
        variables |= {"RUNNER_TEMP": runner["temp"], "RUNNER_ENVIRONMENT": runner["environment"]}
        variables |= {"TOOLS": self.tools, "PYTHON": sys.executable, "no_proxy": "127.0.0.1"}
        variables |= expand(job.get("env", {}), contexts) | step.get("env", {}) | self.environ
        if runner["environment"] == "github-hosted":  # It remembers no machine.
            variables["HOME"] = runner["temp"]
        environ = self.toy.environ(**variables)
        environ["PATH"] = f"{self.tools}{os.pathsep}{environ['PATH']}"
        folder = (run.workflow.get("defaults", {}).get("run", {}) | step).get("working-directory")
        with (log := Path(runner["temp"], "log")).open("w") as file:
            process = subprocess.Popen(
                ["bash", "-e", "-c", step["run"]],
                cwd=runner["workspace"] / (folder or ""),
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                process_group=0,
            )
            while process.poll() is None:
                if "timeout-minutes" in step and self.has_timed_out():
                    os.killpg(process.pid, signal.SIGINT)
                    process.wait()
                time.sleep(0.02)
        run.log += f"$ {step['run']}\n{log.read_text()}"
        outputs = dict(line.split("=", 1) for line in files["OUTPUT"].read_text().splitlines())
        return process.returncode == 0, outputs

    def _checkout(self, run, given, contexts):
        """Of a private repository: without credentials, git cannot even fetch."""
        path, ref = contexts["runner"]["workspace"], given.get("ref", self.branch)
        if not (path / ".git").exists():
            git(path, "init", "--quiet")
            git(path, "remote", "add", "origin", self.origin)
        git(path, "config", "remote.origin.uploadpack", "git-upload-pack")
        git(path, "fetch", "--quiet", f"--depth={given.get('fetch-depth', 1)}", "origin", ref)
        place = ("-B", ref, f"origin/{ref}") if ref == self.branch else ("--detach", "FETCH_HEAD")
        git(path, "checkout", "--quiet", "--force", *place)
        if not (has_credentials := given.get("persist-credentials", True)):
            git(path, "config", "remote.origin.uploadpack", WITH_A_TOKEN)
        if not (has_credentials and "contents:write" in contexts["github"]["token"]):
            git(path, "config", "remote.origin.receivepack", "false")
        return True, {}

    def _setup_python(self, run, given, contexts):
        return True, {}

    def _upload_artifact(self, run, given, contexts):
        if given["name"] in run.artifacts and not given.get("overwrite"):
            return False, {}
        if not os.path.exists(given["path"]):
            return True, {}
        hidden = None if given.get("include-hidden-files") else shutil.ignore_patterns(".*")
        copy = Path(contexts["runner"]["temp"], "artifact")
        run.artifacts[given["name"]] = shutil.copytree(given["path"], copy, ignore=hidden)
        return True, {"artifact-id": str(len(run.artifacts))}

    def _download_artifact(self, run, given, contexts):
        if "run-id" in given:
            assert "actions:read" in given["github-token"]
            run = self.runs[given["run-id"]]
        if is_there := given["name"] in run.artifacts:
            shutil.copytree(run.artifacts[given["name"]], given["path"])
        return is_there, {}
