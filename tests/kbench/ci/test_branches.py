"""The branches of results and of the site, when several runs write them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kbench import cli
from kbench.errors import KbenchError
from kbench.github import history, hosted, site
from kbench.github.job import Job
from kbench.project import machines
from kbench.project.settings import Settings
from kbench.report.site.folder import staged
from tests.kbench.scratch import ROOT, git

pytestmark = pytest.mark.usefixtures("job")


@pytest.fixture
def origin(tmp_path, monkeypatch):
    """With two clones. This process works in `first`."""
    git(tmp_path, "init", "--quiet", "--bare", "--initial-branch=trunk", "origin")
    git(tmp_path, "clone", "--quiet", "origin", "first")
    monkeypatch.chdir(tmp_path / "first")
    config = {"version": 1, "repo": ".", "branches": ["HEAD"]}
    Path("asv.conf.json").write_text(json.dumps(config))
    git(".", "add", ".")
    git(".", "commit", "--quiet", "--message=Code")
    git(".", "push", "--quiet", "--set-upstream", "origin", "trunk")
    git(tmp_path, "clone", "--quiet", "origin", "second")
    return tmp_path / "origin"


def job():
    return Job(Settings(dict(os.environ)))


def handed_on(origin, machine, began, files):
    (folder := origin.with_name(f"{machine} {began}")).mkdir()
    label = json.dumps({"machine": machine, "commit": "c0ffee", "began": began})
    for name, text in (files | {history.LABEL: label}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def files(origin, branch):
    names = git(origin, "ls-tree", "-r", "--name-only", branch).splitlines()
    return {name: git(origin, "show", f"{branch}:{name}") for name in names}


def test_machines_that_store_at_once_lose_no_result(origin):
    runs, names = [], ("cpu", "gpu", "tpu")
    for name in names:
        git(origin.parent, "clone", "--quiet", "origin", name)
        folder = handed_on(origin, name, 10**9, {f"{name}/a.json": name})
        command = [sys.executable, "-m", "kbench", "ci", "store", folder]
        environ = os.environ | {"PYTHONPATH": str(ROOT)}
        runs.append(subprocess.Popen(command, cwd=origin.with_name(name), env=environ))
    assert [run.wait() for run in runs] == [0, 0, 0]
    history.store(folder)
    assert files(origin, "asv-results") == {f"{name}/a.json": name for name in names}
    assert git(origin, "rev-list", "--count", "asv-results") == "3"


def test_a_run_that_ends_late_replaces_nothing_newer(origin):
    newer = {"benchmarks.json": "new", "cpu/a.json": "new"}
    history.store(handed_on(origin, "cpu", 2 * 10**9, newer))
    older = dict.fromkeys([*newer, "cpu/b.json", "gpu/a.json", "cpu/.b.json.1.partial"], "old")
    history.store(handed_on(origin, "cpu", 10**9, older))
    assert files(origin, "asv-results") == newer | {"cpu/b.json": "old"}
    assert git(".", "status", "--porcelain") == ""


def test_a_refused_push_is_an_error(origin, capsys):
    (hook := origin / "hooks/pre-receive").write_text("#!/bin/sh\nexit 1\n")
    hook.chmod(0o755)
    folder = handed_on(origin, "cpu", 10**9, {"cpu/a.json": ""})
    assert cli.main(["ci", "store", str(folder)]) == 2
    assert "cannot write the branch asv-results" in capsys.readouterr().err


def restore(origin, runner):
    os.environ.update(RUNNER_ENVIRONMENT=runner, KBENCH_DEVICE="cpu")
    os.environ.update(GITHUB_OUTPUT=str(origin / "output"))
    history.restore(job())


def test_a_runner_keeps_only_what_is_newer_than_the_branch(origin):
    stored = {f"ci-cpu/{name}.json": "stored" for name in ("missing", "newer", "older")}
    history.store(handed_on(origin, "ci-cpu", 10**9, stored))
    (folder := Path("results/ci-cpu")).mkdir(parents=True)
    for name in ("newer", "older"):
        (folder / f"{name}.json").write_text("own")
    os.utime(folder / "older.json", (0, 0))
    restore(origin, "self-hosted")
    found = {path.stem: path.read_text() for path in folder.iterdir()}
    assert found == {"missing": "stored", "newer": "own", "older": "stored"}


def test_a_hosted_runners_new_kernel_starts_no_new_series(origin, monkeypatch):
    path = "asv.machine.MachineCollection.get_machine_file_path"
    monkeypatch.setattr(path, lambda: str(origin / "machines.json"))
    before = {"machine": (name := hosted.name()), "os": "Linux 1.0", "ram": "1"}
    stored = {f"{name}/machine.json": json.dumps(before | {"version": 1})}
    history.store(handed_on(origin, name, 10**9, stored))
    restore(origin, "github-hosted")
    assert vars(machines.load(Settings(), machine_name=name)) == before


def test_a_site_built_before_anothers_results_came_does_not_replace_theirs(origin, monkeypatch):
    def write(project):
        seen = sorted(path.parent.name for path in Path(project.results_dir).glob("*/a.json"))
        commit = git(".", "log", "-1", "--format=%s")
        Path(project.html_dir, "index.html").write_text(f"{seen} at {commit}")
        if seen == ["cpu"]:  # Meanwhile, a later commit's run on another device ends.
            with monkeypatch.context() as patch:
                patch.chdir(origin.with_name("second"))
                git(".", "commit", "--quiet", "--allow-empty", "--message=Later")
                git(".", "push", "--quiet")
                history.store(handed_on(origin, "gpu", 10**9, {"gpu/a.json": ""}))
                site.publish(job(), ".")

    monkeypatch.setattr(site.asv_publish, "write", write)
    history.store(handed_on(origin, "cpu", 10**9, {"cpu/a.json": ""}))
    site.publish(job(), ".")
    assert files(origin, "gh-pages") == {".nojekyll": "", "index.html": "['cpu', 'gpu'] at Later"}


def test_a_refused_push_gives_the_servers_reason(origin):
    reason = "File results.csv is 230.00 MB; this exceeds the limit"
    (hook := origin / "hooks/pre-receive").write_text(f"#!/bin/sh\necho 'error: {reason}'; false")
    hook.chmod(0o755)
    with pytest.raises(KbenchError, match=reason):
        history.store(handed_on(origin, "cpu", 10**9, {"cpu/a.json": ""}))


def test_the_sites_earlier_files_are_not_fetched(origin, monkeypatch):
    git(origin, "config", "uploadpack.allowFilter", "true")
    other = origin.with_name("second")
    for text in ("first", "second"):
        (other / "page").write_text(text)
        git(other, "add", "page")
        git(other, "commit", "--quiet", "--message=Site")
    git(other, "push", "--quiet", "origin", "HEAD:gh-pages")
    monkeypatch.setattr(site.asv_publish, "write", lambda project: None)
    site.publish(job(), ".")
    assert files(origin, "gh-pages")["page"] == "second"
    missing = git(".", "rev-list", "--objects", "--missing=print", "origin/gh-pages")
    assert f"?{git(other, 'rev-parse', 'HEAD~1:page')}" in missing


def test_other_pages_on_the_branch_are_not_overwritten(origin, monkeypatch):
    def write(project):
        with staged(project.html_dir) as folder:
            folder.mkdir()
            Path(folder, "asv.conf.json").write_text("ours")

    monkeypatch.setattr(site.asv_publish, "write", write)
    git(".", "push", "--quiet", "origin", "trunk:gh-pages")
    with pytest.raises(KbenchError, match=r"overwrite gh-pages/asv\.conf\.json.*--folder"):
        site.publish(job(), ".")
    assert files(origin, "gh-pages") == files(origin, "trunk")


@pytest.mark.parametrize("pages", [None, {"build_type": "workflow"}, {"source": {"branch": "a"}}])
def test_a_site_that_pages_does_not_serve_gets_a_warning(origin, api, pages, monkeypatch, capsys):
    monkeypatch.setattr(site.asv_publish, "write", lambda project: None)
    api.pages = pages and api.pages | pages
    site.publish(job(), ".")
    assert "::warning::The site is not served" in capsys.readouterr().out


def test_outside_a_workflow_nothing_is_pushed(origin, monkeypatch, capsys):
    monkeypatch.delenv("GITHUB_ACTIONS")
    assert cli.main(["ci", "publish"]) == 2
    assert "GITHUB_ACTIONS is not set" in capsys.readouterr().err
