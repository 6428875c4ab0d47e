"""The workflows that `kbench init --github` writes, step by step, on the toy project."""

import json
import re

import pytest

from tests.kbench.ci.actions import Actions
from tests.kbench.scratch import git

pytestmark = pytest.mark.slow

SOURCE = "--source=git+https://forge.invalid/kernellib@1234567"
BRANCH, TITLE = "$(touch${IFS}x);'a&b#c", "`$(touch x)` @owner <img src=x> | #1"
SLOWDOWN = """
def check_every_entry():
    return sum(range(200_000))

class Checked(dict):
    def __getitem__(self, kind):
        check_every_entry()
        return 2 * super().__getitem__(kind)

COST = Checked(COST)
"""


def set_up(toy, api, *flags, folder=".", **settings):
    """The toy, pushed nowhere yet, with its suite in `folder` and with the workflows."""
    config = json.loads((toy.path / "asv.conf.json").read_text()) | settings
    (toy.path / "asv.conf.json").unlink()
    toy.append(f"{folder}/asv.conf.json", json.dumps(config))
    (toy.path / "benchmarks").rename(toy.path / folder / "benchmarks")
    top, toy.path = toy.path, toy.path / folder
    toy.run("kbench", "init", "--github", SOURCE, *flags, PYTHONPATH=top)
    toy.path = top
    toy.step()
    return Actions(toy, api)


def stored(actions):
    """(machine, commit) of each file of results."""
    files = git(actions.origin, "ls-tree", "-r", "--name-only", "asv-results")
    return set(re.findall(r"^(.*)/([0-9a-f]{8})-", files, re.MULTILINE))


def served(actions, folder=""):
    """The machines and the commits on the site that Pages last built."""
    index = json.loads(git(actions.origin, "show", f"{actions.served}:{folder}index.json"))
    return set(index["params"]["machine"]), set(index["revision_to_hash"].values())


def test_a_slow_pull_request_fails_with_its_cause_and_a_harmless_one_passes(toy, api):
    actions = set_up(toy, api, "-b", r"time_work\('a'\)", "--budget", "60")
    base = git(toy.path, "rev-parse", "HEAD")
    toy.step(a=0.1)  # The target has moved on, and against its tip any pull request would be slow.
    git(toy.path, "push", "--quiet", "origin", "trunk")

    def comment_after(run, result):
        assert run.results == {"compare": result}, run.log
        assert run.runners == {"compare": "ubuntu-latest"}
        follower = actions.completed(run)
        assert follower.results == {"comment": "success"}, follower.log
        (comment,) = api.comments[7]
        return comment["body"]

    git(toy.path, "checkout", "--quiet", "--detach", base)
    toy.append("toy/__init__.py", SLOWDOWN)
    toy.commit(TITLE)
    slow = actions.pull_request(7, BRANCH)
    text = comment_after(slow, "failure")
    assert "Benchmarks: failed" in text
    assert re.search(r"\*\*slower\*\* \| (2\.0|1\.9).*time_work\('a'\).*check_every_entry", text)
    assert text.endswith((slow.artifacts["verdict-1"] / "compare.md").read_text())
    assert not list(actions.root.rglob("x"))

    toy.step()
    harmless = actions.pull_request(7, BRANCH)
    assert "Benchmarks: passed" in comment_after(harmless, "success")

    actions.environ["PYTHON"] = "false"  # A second attempt, which crashes and leaves nothing.
    actions.attempt(harmless)
    actions.environ.clear()
    assert "Benchmarks: not judged" in comment_after(harmless, "failure")

    broken = toy.step(broken=True)
    text = comment_after(actions.pull_request(7, BRANCH), "failure")
    assert re.search(rf"not judged.*{broken[:8]} does not build: AssertionError", text, re.DOTALL)


def test_a_project_in_a_subfolder_gets_a_site_from_a_hosted_runner(toy, api):
    settings = {"repo": "..", "branches": ["trunk", "old"], "results_dir": "a b", "html_dir": "www"}
    actions = set_up(toy, api, "--site-folder=speed", folder="the suite", **settings)
    git(toy.path, "push", "--quiet", "origin", "HEAD:refs/heads/old", "HEAD:refs/heads/gh-pages")
    commits = {git(toy.path, "rev-parse", "HEAD"), toy.step(a=2)}
    run = actions.push()
    assert run.results == {"measure": "success", "publish": "success"}, run.log
    (machine,), shown = served(actions, "speed/")
    assert shown == commits
    assert stored(actions) == {(machine, commit[:8]) for commit in commits}
    assert re.fullmatch(r"ci-\d+x-[a-z0-9-]+", machine)
    assert git(actions.origin, "diff", "--name-only", "--diff-filter=DM", "old", "gh-pages") == ""

    toy.calls()
    nightly = actions.attempt(actions.night(), "measure")
    assert nightly.results == {"measure": "success"}, nightly.log
    assert toy.calls() == []  # A new runner knows from the branch that nothing is missing.
    assert git(nightly.workspaces["measure"], "branch", "--all", "--list", "*gh-pages") == ""


def test_a_devices_run_may_be_superseded_time_out_or_be_repeated(toy, api):
    actions = set_up(toy, api)
    actions.variables["BENCHMARK_DEVICES"] = '["cpu", "gpu"]'
    first = git(toy.path, "rev-parse", "HEAD")
    assert actions.push().results == {"start": "success"}
    cpu, gpu = actions.dispatched()

    # The toy has no GPU, so that run is cancelled, as when a newer one supersedes it.
    gpu.jobs["measure"] = {"result": "cancelled", "outputs": {}}
    assert actions.attempt(gpu, "publish").results == {"measure": "cancelled"}

    # A benchmark hangs, and the step's time runs out.
    toy.calls()
    actions.environ["HANG"] = "b"
    actions.has_timed_out = lambda: any(kind == "b" for kind, *_ in toy.calls())
    assert actions.attempt(cpu).results == {"measure": "failure", "publish": "success"}, cpu.log
    assert cpu.runners["measure"] == ["self-hosted", "cpu"]
    assert served(actions) == ({"ci-cpu"}, {first})
    actions.environ, actions.has_timed_out = {}, lambda: False

    # The night's run is of the same commit, and completes it.
    actions.attempt(actions.night())
    nightly = actions.attempt(actions.dispatched()[0])
    assert nightly.results == {"measure": "success", "publish": "success"}, nightly.log
    table = git(actions.origin, "show", f"{actions.served}:results.csv")
    assert len(re.findall("time_work", table)) == 2

    # Running the first `publish` again succeeds, and takes nothing back.
    complete = git(actions.origin, "rev-parse", "asv-results")
    assert actions.attempt(cpu, "publish").results["publish"] == "success", cpu.log
    assert git(actions.origin, "rev-parse", "asv-results") == complete
    assert git(actions.origin, "show", f"{actions.served}:results.csv") == table
    assert actions.attempt(nightly, "measure").results["measure"] == "success", nightly.log
