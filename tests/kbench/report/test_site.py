import errno
import json
import os
import random
import shutil
import subprocess
import sys
import urllib.parse

import pytest

from kbench import cli
from kbench.commands import entry
from kbench.commands.asv import publish
from kbench.errors import KbenchError
from kbench.history import counts
from kbench.model.roofline import Facts
from kbench.report.site import index as site
from kbench.system import git as kbench_git
from tests.kbench.report.store import BASELINE, BYTES, MARKUP, NATIVE, RATIO, ROOT, TIME, Store
from tests.kbench.scratch import git

LIMIT = "limits.Xla.time_read_to_completion"
ONE = {(TIME, *NATIVE): 1.0}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(counts, "read", lambda _: Facts({}, {}))  # It would import JAX anew.
    return Store(tmp_path / "a repo")


def test_a_sure_step_is_listed_though_its_levels_are_within_the_threshold(tmp_path):
    store = Store(tmp_path, ["A commit"] * 6)
    store.add_paired_history({TIME: 1}, factors=[1.04, 1.04, 1, 1.14, 1.13, 1.1])
    site.build(store.project)
    ((*_, jumps),) = store.published("regressions.json")["regressions"]
    hashes = store.published("index.json")["revision_to_hash"]
    assert [hashes[str(after)] for _, after, *_ in jumps] == [store.commits[3]]


def test_planted_steps_are_listed_and_noise_is_not(tmp_path):
    store, rng = Store(tmp_path, ["A commit"] * 16), random.Random(0)
    for i in range(16):
        values = {
            (TIME, *NATIVE): rng.uniform(1, 1.1) * (1.3 if i >= 8 else 1),
            (TIME, *BASELINE): rng.uniform(1, 1.1) * (1.5 if i == 15 else 1),
            (BYTES, *NATIVE): 10**6 + (i >= 12),
            (RATIO, *NATIVE): 1 + (i >= 4),
            (LIMIT,): 1 + (i >= 8),
        }
        store.add(i, values, machine=MARKUP)
    site.build(store.project)
    listed = store.published("regressions.json")["regressions"]
    hashes = store.published("index.json")["revision_to_hash"]
    found = {(name.split("(")[0], hashes[str(jumps[0][1])]) for name, *_, jumps in listed}
    assert found == {(TIME, store.commits[8]), (BYTES, store.commits[12])}
    assert all("'native'" in name for name, *_ in listed)
    assert (store.html / urllib.parse.unquote(listed[0][1])).is_file()


def test_names_descriptions_and_filters(store):
    store.add(0, ONE | {(TIME, *BASELINE): 2.0, (TIME, "rows_f32", "xla"): 2.0})
    store.add(0, {(BYTES, *NATIVE): 8}, jax="0.12.1", KBENCH_DEVICE="gpu")
    site.build(store.project)
    index = store.published("index.json")
    assert index["params"]["device"] == ["cpu", "gpu"]
    assert index["params"]["jax"] == ["0.10.2", "0.12.1"]
    assert set(index["benchmarks"]) == {TIME, BYTES}
    time = index["benchmarks"][TIME]
    assert (time["title"], time["unit"]) == ("argmax: to completion", "seconds")
    assert time["description"].startswith("kl.argmax, against jnp.argmax. One compiled call")
    assert time["params"][1] == ["'native'", "'xla'", "'baseline'"]
    # The site asks for every benchmark in every environment.
    assert len(list(store.html.glob(f"graphs/branch*/**/{TIME}.json"))) == 2


def test_what_asv_takes_for_html_is_escaped(store):
    store.benchmarks[TIME] |= {"pretty_name": MARKUP, "code": MARKUP}
    store.save_benchmarks()
    store.add(0, ONE, machine=MARKUP, cpu=MARKUP, **{"<b>": "x"})
    site.build(store.project)
    index = store.published("index.json")
    benchmark = index["benchmarks"][TIME]
    as_html = [benchmark["pretty_name"], benchmark["code"], *index["machines"][MARKUP].values()]
    assert [text for text in [*as_html, *index["params"]] if "<" in text] == []
    assert index["params"]["machine"] == [MARKUP]


def edited(change):
    def corrupt(content):
        data = json.loads(content)
        change(data)
        return json.dumps(data).encode()

    return corrupt


def column(index, value):
    return edited(lambda data: data["results"][TIME].__setitem__(index, value(data)))


def results_of(value):
    return column(0, lambda data: [value] * len(data["results"][TIME][0]))


CORRUPTIONS = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[:200],
    "binary": lambda content: b"\xff\xfe\x00" + content,
    "a list": lambda content: b"[]",
    "a number": lambda content: b"7",
    "deeply nested": lambda content: b"[" * 100_000,
    "no commit": edited(lambda data: data.pop("commit_hash")),
    "a bad commit": edited(lambda data: data.update(commit_hash="main")),
    "a bad date": edited(lambda data: data.update(date="today")),
    "no machine": edited(lambda data: data["params"].pop("machine")),
    "a long label": edited(lambda data: data["params"].update(cpu="x" * 300)),
    "results as a list": edited(lambda data: data.update(results=[])),
    "too few results": column(0, lambda data: [1.0]),
    "text results": results_of("fast"),
    "infinite results": results_of(float("inf")),
    "bad parameters": column(1, lambda data: 3),
    "a bad version": column(2, lambda data: [1]),
    "a bad start": column(3, lambda data: 1e30),
}


def test_corrupt_files_are_named_and_left_alone(store):
    store.add(0, ONE)
    sound = store.add(1, ONE)
    content = sound.read_bytes().replace(store.commits[1].encode(), store.commits[2].encode())
    corrupt = {sound.with_name(f"{name}.json"): how(content) for name, how in CORRUPTIONS.items()}
    corrupt[sound.with_name("machine.json")] = b"{"
    for path, damaged in corrupt.items():
        path.write_bytes(damaged)
    problems = site.build(store.project).problems
    assert len(problems) == len(corrupt)
    for path, damaged in corrupt.items():
        assert sum(f"desk/{path.name}: " in line for line in problems) == 1
        assert path.read_bytes() == damaged
    assert set(store.published("index.json")["revision_to_hash"].values()) == {*store.commits[:2]}


@pytest.mark.parametrize("content", ["{", '{"version": 2, "a": 1}'])
def test_a_corrupt_benchmark_list_leaves_the_old_site(store, content):
    store.add(0, ONE)
    site.build(store.project)
    (store.results / "benchmarks.json").write_text(content)
    with pytest.raises(KbenchError, match=r"benchmarks\.json is corrupt.*just-discover"):
        site.build(store.project)
    assert TIME in store.published("index.json")["benchmarks"]


def test_a_range_leaves_out_other_commits(store):
    for i in range(3):
        store.add(i, ONE)
    site.build(store.project, "HEAD~1..HEAD")
    assert list(store.published("index.json")["revision_to_hash"].values()) == store.commits[2:]


MINE = ["CNAME", ".git/HEAD", ".nojekyll", "notes/thesis.tex", "graphs/mine.png"]


def put(store, names):
    for name in names:
        (store.html / name).parent.mkdir(parents=True, exist_ok=True)
        (store.html / name).write_text("mine")


def files(store):
    return {path: path.read_bytes() for path in store.html.rglob("*") if path.is_file()}


def test_publishing_replaces_only_what_it_made(store):
    gone = store.add(0, ONE, machine="gone")
    put(store, MINE)
    publish.write(store.project)
    assert list(store.html.glob("graphs/**/machine-gone"))
    shutil.rmtree(gone.parent)
    store.add(0, ONE)
    publish.write(store.project)
    assert not list(store.html.glob("graphs/**/machine-gone"))
    assert [(store.html / name).read_text() for name in MINE] == ["mine"] * len(MINE)


def test_a_site_from_before_the_listing_is_replaced_and_keeps_the_users_files(store):
    store.add(0, ONE)
    put(store, ["asv.js", "index.html", "graphs/stale.json", "report.html", "CNAME"])
    publish.write(store.project)
    assert [path.name for path, text in files(store).items() if text == b"mine"] == ["CNAME"]


def test_a_file_in_the_way_stops_publishing_and_is_kept(store):
    store.add(0, ONE)
    put(store, ["index.html"])
    with pytest.raises(KbenchError, match=r"would overwrite .*index\.html"):
        publish.write(store.project)
    assert list(files(store).values()) == [b"mine"]


@pytest.mark.parametrize("as_copied", [False, True])
def test_a_full_disk_is_one_line_and_leaves_the_old_site(store, monkeypatch, capsys, as_copied):
    def fail(*args, **options):
        error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        raise shutil.Error([("a", "b", str(error))]) if as_copied else error

    store.add(0, ONE)
    publish.write(store.project)
    before = files(store)
    monkeypatch.setattr(shutil, "copyfile", fail)
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(entry.plugin_manager, "import_plugin", lambda name: None)
    assert cli.main(["report", "--config", str(store.config)]) == 2
    assert capsys.readouterr().err == "kbench: the disk is full\n"
    assert files(store) == before


def test_the_command_finds_the_configuration_above_and_fails_in_one_line(store):
    command = [sys.executable, "-m", "kbench", "report"]
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=store.results, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        2,
        f"kbench: there are no results in {store.results}\n",
    )


def test_the_list_never_shows_an_older_time_as_the_newest(store):
    store.add(0, ONE | {(TIME, *BASELINE): 2.0, (BYTES, *NATIVE): 8})
    store.add(1, {(TIME, *NATIVE): None, (TIME, *BASELINE): 2.0})
    site.build(store.project)
    (path,) = store.html.glob("graphs/branch*/**/summary.json")
    rows = {
        x["pretty_name"].partition(")")[2]: x["last_value"] for x in json.loads(path.read_text())
    }
    old, new = (commit[:8] for commit in store.commits[:2])
    assert rows == {"": 2.0, f": failed at {new}": None, f": not measured since {old}": 8}


@pytest.mark.parametrize(
    ("remote", "address"),
    [
        ("git@github.com:a/b.git", "https://github.com/a/b/commit/"),
        ("ssh://git@gitlab.example:2222/a/sub/b.git", "https://gitlab.example/a/sub/b/commit/"),
        ("https://me:s3cr@t@forge.example:8443/a/b/", "https://forge.example:8443/a/b/commit/"),
        ("https://bitbucket.org/a/b.git", "https://bitbucket.org/a/b/commits/"),
        ("/srv/git/b.git", None),
        ("file:///srv/git/b.git", None),
        ('https://forge.example/"><img>', None),
    ],
)
def test_a_commits_address_comes_from_the_remote(tmp_path, remote, address):
    git(tmp_path, "init", "--quiet")
    git(tmp_path, "remote", "add", "upstream", remote)
    assert kbench_git.commit_address(tmp_path) == address


def test_a_configured_address_wins_and_without_a_remote_the_report_stands_in(store):
    store.add(0, ONE)
    publish.write(store.project)
    assert store.published("index.json")["show_commit_url"] == "report.html#view=compare&b="
    git(store.config.parent, "remote", "add", "origin", "git@github.com:a/b.git")
    project = store.project.configured(show_commit_url="https://mine.example/")
    assert f"https://mine.example/{store.commits[0]}" in publish.write(project).report.read_text()


def test_only_plain_asvs_results_keep_the_device_out_of_the_labels(store):
    path = store.add(0, ONE)  # Its name does not show its label, like one that asv has shortened.
    path.with_name("cut-short.json").write_text("{")
    assert not store.project.has_unlabelled_history
    path.write_bytes(edited(lambda data: data.update(env_vars={}))(path.read_bytes()))
    assert store.project.has_unlabelled_history
