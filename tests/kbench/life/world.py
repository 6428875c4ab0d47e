"""A project whose commits are measured by the real commands, in this process.

Git, the suite's files, the result files and the site are real. Builds, workers and the clock are
simulated: a worker runs the suite's own text, and takes what it returns for the seconds.
"""

import argparse
import contextlib
import hashlib
import inspect
import io
import json
import os
import random
import types
from pathlib import Path
from unittest import mock

from asv.config import Config

from kbench.asv_hooks import patches
from kbench.commands import accept, environ
from kbench.commands.asv import measuring, publish, run
from kbench.history import loading
from kbench.measure import discovery
from kbench.measure.options import Options
from kbench.measure.runner import LocalRunner
from kbench.measure.testbed import Testbed
from kbench.model.arms import Arm
from kbench.model.endings import Ending
from kbench.project.project import Project
from kbench.project.recipes import Recipe
from kbench.project.selection import Selection
from kbench.worker.protocol import Opened, Sampled
from tests.kbench.scratch import git
from tests.kbench.stand_in import StandInWorker, host_of

SECRET, NAME = "made-up-secret-123", "virtualenv-py3.11"
TIME, COUNT = "suite.time_work", "suite.track_items"
# The machine's speed in a run, and one process's deviation from it.
DRIFTS, NOISE = (0.8, 1.0, 1.25), 0.01
SUITE = '''
"""Remark {remark}."""
SIZE = {size}

def rows():
    return int(read("da" + "ta/rows"))

def time_work():
    return {factor} * toy.seconds * SIZE * rows()

def track_items():
    return toy.items * SIZE * outside
'''


class Killed(BaseException):
    pass


class Worker(StandInWorker):
    """Answers as a process of that commit would."""

    def __init__(self, world, arm):
        self._world, self._library = world, world.libraries[arm.commit]
        self._bias = world.random.lognormvariate(0, NOISE)

    def _after_a_call(self, case, answer):
        """`answer` is given what the benchmark returns."""
        if self._world.is_failing or self._library.raises:
            return Ending("failed", f"OSError: {os.environ['TOY_API_KEY']} was refused")
        return answer(self._world.functions(self._library)[case.method]())

    def inputs(self, case):
        paths = [self._world.path / "data/rows"] if case.benchmark == TIME else []
        return self._after_a_call(case, lambda _: paths)

    def open(self, case):
        return self._after_a_call(case, lambda _: Opened(counts_its_samples=True))

    def take_sample(self, case, turn):
        factor = self._world.drift * self._bias
        return self._after_a_call(case, lambda seconds: Sampled(seconds * factor, 1, is_done=True))

    def read(self, case):
        return self._after_a_call(case, lambda value: value)

    def run_for_evidence(self, case):
        return Ending("skipped", "a simulation has no evidence")


class World:
    def __init__(self, path, seed):
        self.path, self.random = Path(path).resolve(), random.Random(seed)
        self.commits, self.libraries, self.build_variables = [], {}, {}
        # `outside` is something that no file of the project holds.
        self.suite = {"remark": 0, "size": 1, "factor": 1, "rows": 1, "outside": 1}
        self.drift, self.is_failing, self._starts_left, self._clock = 1.0, False, None, 2e9
        self._write("benchmarks/__init__.py", "")
        self._write(".gitignore", "/results\n/html\n/env\n")
        settings = {"version": 1, "project": "toy", "repo": ".", "branches": ["main"]}
        self._write("asv.conf.json", json.dumps(settings | {"regressions_thresholds": {".*": 0.1}}))
        git(self.path, "init", "--quiet", "--initial-branch=main")
        self.edit_suite()

    def _write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def edit_suite(self, **changes):
        self.suite = self.suite | changes
        self._write("benchmarks/suite.py", SUITE.format(**self.suite))
        self._write("data/rows", str(self.suite["rows"]))

    def commit(self, seconds, items, raises=False):
        library = types.SimpleNamespace(seconds=seconds, items=items, raises=raises)
        self._write("toy/__init__.py", f"# {library}\n")
        git(self.path, "add", "--all")
        git(self.path, "commit", "--quiet", "--allow-empty", "-m", f"Commit\r{len(self.commits)}")
        self.commits.append(git(self.path, "rev-parse", "HEAD"))
        self.libraries[self.commits[-1]] = library

    def functions(self, library):
        names = {"toy": library, "outside": self.suite["outside"]}
        names["read"] = lambda name: (self.path / name).read_text()
        path = self.path / "benchmarks/suite.py"
        exec(compile(path.read_text(), str(path), "exec"), names)
        return names

    def _about(self, name, kind, unit):
        text = (self.path / "benchmarks/suite.py").read_text().splitlines(keepends=True)
        start = next(i for i, line in enumerate(text) if name.removeprefix("suite.") in line)
        code = "".join(inspect.getblock(text[start:]))
        version = hashlib.sha256(code.encode()).hexdigest()
        about = {"name": name, "type": kind, "unit": unit, "code": code, "version": version}
        return about | {"params": [], "param_names": []}

    def _discover(self, testbed, environments, commits, patterns):
        found = [self._about(TIME, "time", "seconds"), self._about(COUNT, "track", "items")]
        return Selection(testbed.project, found, patterns)

    def _arm(self, commit):
        build = (
            self.path / "env" / hashlib.sha256(repr(self.libraries[commit]).encode()).hexdigest()
        )
        self._write(build / "toy/__init__.py", "")
        return Arm("", "python", {}, commit, build)

    def _start(self, arm, number, cases):
        if self._starts_left is not None:
            self._starts_left -= 1
            if self._starts_left < 0:
                raise Killed
        return Worker(self, arm)

    @contextlib.contextmanager
    def _command(self):
        """Yields the project, with all that is simulated in its place."""
        env = types.SimpleNamespace(python="3.11", requirements={}, env_vars={}, name=NAME)
        env.dir_name, env.can_install_project = "toy", lambda: True
        recipe = Recipe([], self.build_variables)

        def builder(project, env):
            return types.SimpleNamespace(
                project=project, env=env, recipe=recipe, arm=self._arm, prune=lambda: None
            )

        machine = {"machine": "desk", "version": 1}
        self._write("results/desk/machine.json", json.dumps(machine))
        self._clock += 3600

        def runner(testbed, platform, options, timed_cases):
            return contextlib.nullcontext(LocalRunner(host_of(self._start, quick=options.quick)))

        with (
            contextlib.chdir(self.path),
            contextlib.redirect_stdout(io.StringIO()),
            mock.patch.dict(os.environ, TOY_API_KEY=SECRET, KBENCH_DEVICE="cpu"),
            mock.patch.object(run, "machine_and_environments", return_value=(machine, [env])),
            mock.patch.object(run.Setup, "perform_setup"),
            mock.patch.object(discovery, "discover", self._discover),
            mock.patch.object(measuring, "Builder", builder),
            mock.patch.object(Testbed, "runner", runner),
        ):
            patches.apply()
            yield Project.read(Config.load("asv.conf.json"), environ.read())

    def run(self, commits, drift=1.0, fails=False, killed_after=None, **flags):
        """`asv run`. Returns whether it reached its end."""
        self.drift, self.is_failing, self._starts_left = drift, fails, killed_after
        with self._command() as project, contextlib.suppress(Killed):
            options = Options(commits[::-1], pull=False, began=round(1000 * self._clock), **flags)
            run.measure_range(Testbed(project), options)
            return True
        return False

    def verdict(self):
        with self._command() as project:
            return loading.verdict(project)

    def publish(self):
        with self._command() as project:
            return publish.write(project).verdict

    def accept(self, commit):
        with self._command():
            accept.main(argparse.Namespace(commit=commit, bench=None, config=None), environ.read())

    def result_file(self, commit):
        return self.path / f"results/desk/{commit[:8]}-{NAME}.json"
