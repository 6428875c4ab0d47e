"""Really produces every status in the table of docs/exit-statuses.md."""

import contextlib
import json
import re
import shutil

import asv.commands
import pytest

from kbench import cli
from kbench.harness.peers import Target
from kbench.peers import session
from tests.kbench.scratch import ROOT, git
from tests.kbench.simulated_session import SimulatedSession
from tests.kbench.toy import Toy

OF_ASV = "run", "continuous", "compare", "find", "publish", "check"
# Counts need one block, so these runs are short.
SUITE = """
import os, toy

class Size:
    def setup(self):
        if os.environ.get("SKIP"):
            raise NotImplementedError
    def track_it(self):
        return toy.SIZE + 0
"""
HARNESS_SUITE = """
from kbench.harness import Benchmark

class Counts(Benchmark):
    def track_it(self):
        return 1
"""
STEPS = {
    "first": {},
    "equal": {},
    "larger": {"size": 16},
    "fails": {"size": None},
    "unbuilt": {"broken": True},
}


def documented():
    """Returns a command and a status for each cell that is not empty."""
    text, cells = (ROOT / "docs/exit-statuses.md").read_text("utf-8"), []
    for command, rest in re.findall(r"^\| `(.*?)` \|(.*)\|$", text, re.MULTILINE):
        *usual, other = map(str.strip, rest.split("|"))
        statuses = [status for status, meaning in enumerate(usual) if meaning]
        statuses += map(int, re.findall(r"(\d+): ", other))
        cells += [(command, status) for status in statuses]
    return cells


class Project(Toy):
    """A toy with a tag at each of STEPS. Its branch and its stored results end at `larger`."""

    def __init__(self, folder):
        super().__init__(folder / "toy", folder)
        (self.path / "benchmarks/suite.py").write_text(SUITE)
        for tag, step in STEPS.items():
            git(self.path, "tag", tag, self.step(**step))
        git(self.path, "reset", "--hard", "larger")
        self.run("asv", "run", "ALL")
        shutil.copytree(self.path / ".asv/results", folder / "results")

    def restore(self):
        git(self.path, "reset", "--hard", "larger")
        git(self.path, "clean", "--force")
        shutil.rmtree(self.path / ".asv/results")
        shutil.copytree(self.shared / "results", self.path / ".asv/results")


@pytest.fixture(scope="module")
def built_project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("statuses"))


def in_this_process(main, arguments):
    try:
        return main(arguments)
    except SystemExit as ending:
        return ending.code


def wrong_flag(command):
    program, *arguments = command.split()
    main = cli.main if program == "kbench" else asv.commands.make_argparser()[0].parse_args
    return lambda request: in_this_process(main, [*arguments, "a", "b", "--nonesuch"])


def on_the_toy(command, prepare=lambda project: None, **variables):
    def scenario(request):
        project = request.getfixturevalue("built_project")
        project.restore()
        prepare(project)
        process = project.start(*command.split(), **variables)
        output, _ = process.communicate()
        print(output)
        assert not re.search(r'(kbench/cli|asv/main)\.py", line', output), "it crashed"
        return process.returncode

    scenario.is_slow = True
    return scenario


def simulated(command, prints, **behaviour):
    def scenario(request):
        patch, folder, output = map(request.getfixturevalue, ("monkeypatch", "tmp_path", "capsys"))
        asking = contextlib.nullcontext(SimulatedSession(**behaviour))
        patch.setattr(session, "opened", lambda *_, **__: asking)
        patch.setenv("TOY_TUNING", str(folder))
        status = cli.main(command.split()[1:])
        assert prints in output.readouterr().out
        return status

    return scenario


def judging(base, head):
    """A pull request from `head` to a branch that ends at `base`."""

    def check_out(project):
        git(project.path, "update-ref", "refs/remotes/origin/base", base)
        git(project.path, "reset", "--hard", head)

    variables = {"GITHUB_ACTIONS": "true", "GITHUB_BASE_REF": "base"}
    variables["GITHUB_STEP_SUMMARY"] = "../summary.md"
    command = "kbench ci judge ../verdict"
    if base == head:
        command += " -b nonesuch"
    return on_the_toy(command, check_out, **variables)


def damage_a_result(project):
    commit = git(project.path, "rev-parse", "equal")
    (path,) = project.path.glob(f".asv/results/*/{commit[:8]}*.json")
    path.write_text("{")


def remove_the_results(project):
    for path in project.path.glob(".asv/results/*/*-*.json"):
        path.unlink()


def log_a_cluster_run(project):
    wave = {"client_seconds": 1, "set_up_seconds": [1], "tasks": [["a task", 5]]}
    (project.shared / "tasks.json").write_text(json.dumps({"waves": [wave]}))


def give_a_benchmark_an_argument(project):
    project.append("benchmarks/suite.py", "\ndef time_it(missing): pass\n")


def start_anew(project):
    git(project.path, "rm", "asv.conf.json")
    project.append("setup.py", "")


def write_a_harness_suite(project):
    (project.path / "benchmarks/suite.py").write_text(HARNESS_SUITE)


MET, MISSED, ABSENT = Target("JAX", 1.5), Target("JAX", 3), Target("PyTorch", 1)
PEERS = "kbench peers --targets"
SCENARIOS = {
    "kbench compare": {
        0: on_the_toy("kbench compare first equal"),
        1: on_the_toy("kbench compare equal larger"),
        3: on_the_toy("kbench compare fails larger"),
        125: on_the_toy("kbench compare larger unbuilt"),
    },
    "kbench compare --bisect": {
        0: on_the_toy("kbench compare --bisect first equal"),
        1: on_the_toy("kbench compare --bisect larger fails"),
        125: on_the_toy("kbench compare --bisect fails larger"),
        128: wrong_flag("kbench compare --bisect"),
    },
    "kbench blame": {
        0: on_the_toy("kbench blame first equal"),
        1: on_the_toy("kbench blame larger fails"),
        3: on_the_toy("kbench blame fails unbuilt"),
    },
    "kbench regressions": {
        0: on_the_toy("kbench regressions first..equal"),
        1: on_the_toy("kbench regressions"),
        3: on_the_toy("kbench regressions first..equal", damage_a_result),
    },
    "kbench run": {
        0: on_the_toy("kbench run larger^!"),
        1: on_the_toy("kbench run fails^!"),
        3: on_the_toy("kbench run first^! --dry-run", SKIP=1),
    },
    "kbench peers": {
        0: simulated(PEERS, "1 of 1 target met, in 1 of the suite's 40", targets=(MET,)),
        1: simulated(PEERS, "MISSED", targets=(MISSED, ABSENT)),
        3: simulated(PEERS, "` PyTorch ` is not installed", targets=(MET, ABSENT)),
    },
    "kbench check": {
        0: simulated("kbench check", "Clear: "),
        1: simulated("kbench check", "1 failure", admission="failed"),
        3: simulated("kbench check", "Every kernel declined", admission="skipped"),
    },
    "kbench tune": {
        0: simulated("kbench tune", "takes fast"),
        3: simulated("kbench tune", "the table stays as it is", tuned_seconds=(0.5, 2)),
    },
    "kbench versions": {
        0: on_the_toy("kbench versions --keep", write_a_harness_suite),
        1: on_the_toy("kbench versions", write_a_harness_suite),
    },
    "kbench init": {0: on_the_toy("kbench init --package toy", start_anew)},
    "kbench list": {0: on_the_toy("kbench list")},
    "kbench plan": {0: on_the_toy("kbench plan", log_a_cluster_run)},
    "kbench accept": {0: on_the_toy("kbench accept larger")},
    "kbench report": {0: on_the_toy("kbench report")},
    "kbench ci": {
        0: judging("first", "equal"),
        1: judging("equal", "larger"),
        3: judging("first", "first"),
        125: judging("larger", "unbuilt"),
    },
    "asv run": {
        0: on_the_toy("asv run larger^!"),
        1: on_the_toy("asv run nonesuch^!"),
        2: on_the_toy("asv run fails^!"),
    },
    "asv continuous": {
        0: on_the_toy("asv continuous first equal"),
        1: on_the_toy("asv continuous equal larger"),
        2: on_the_toy("asv continuous larger fails"),
        3: on_the_toy("asv continuous first equal", remove_the_results, SKIP=1),
    },
    "asv compare": {
        0: on_the_toy("asv compare equal larger"),
        1: on_the_toy("asv compare equal unbuilt"),
    },
    "asv find": {
        0: on_the_toy("asv find first..larger track_it"),
        1: on_the_toy("asv find larger..unbuilt track_it"),
    },
    "asv publish": {0: on_the_toy("asv publish"), 1: on_the_toy("asv publish --config nonesuch")},
    "asv check": {
        0: on_the_toy("asv check"),
        1: on_the_toy("asv check", give_a_benchmark_an_argument),
    },
}
for name, scenarios in SCENARIOS.items():
    if "--bisect" not in name:
        scenarios.setdefault(2, wrong_flag(name))


def test_the_table_has_every_command_and_a_scenario_for_every_cell():
    commands = {f"kbench {name}" for name in cli.COMMANDS} | {f"asv {name}" for name in OF_ASV}
    assert commands <= {command for command, _ in documented()}
    produced = [(command, status) for command, own in SCENARIOS.items() for status in own]
    assert sorted(documented()) == sorted(produced)


def marked(command, status):
    is_slow = getattr(SCENARIOS.get(command, {}).get(status), "is_slow", False)
    return pytest.param(command, status, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize(("command", "status"), [marked(*cell) for cell in documented()])
def test_the_command_gives_the_status(command, status, request):
    assert SCENARIOS[command][status](request) == status
