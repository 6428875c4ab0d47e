"""What the commands print and write, whole. `GOLDEN=write` rewrites the files beside this one.

A difference is a change for users and their scripts, so it belongs in the changelog.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kbench.report.store import BASELINE, BYTES, NATIVE, ROOT, TIME, Store
from tests.kbench.scratch import git
from tests.kbench.toy import Toy

XLA, LIMIT = ("rows_f32", "xla"), "limits.Xla.time_read_to_completion"
PAIRED = "kernels.rope.Rope.time_to_completion"


def assert_golden(name, text):
    path = Path(__file__).with_name(f"{name}.txt")
    text = "".join(f"{line.rstrip()}\n" for line in text.splitlines())
    if os.environ.get("GOLDEN") == "write":
        path.write_text(text, "utf-8")
    assert text == path.read_text("utf-8")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """On one machine results without records, and on another paired ones."""
    store = Store(tmp_path_factory.mktemp("golden"), [f"Commit {i}" for i in range(8)])
    names = TIME, BYTES, LIMIT, PAIRED, "dispatch.DevicePut.time_to_completion"
    store.benchmarks = {name: store.benchmarks[name] for name in names}
    store.save_benchmarks()
    for i in (0, 1, 2, 3, 5, 6, 7):
        times = {(TIME, *NATIVE): 0.001 if i < 4 else 0.002, (TIME, *BASELINE): 0.004}
        others = {(TIME, *XLA): 0.003 if i < 7 else None, (BYTES, *NATIVE): 4096 + 64 * (i > 1)}
        store.add(i, times | others | {(LIMIT,): 0.05}, machine="plain")
    store.add_paired_history({PAIRED: 2}, [1, 1.01, 1.3, 1.3, 0.99, 1, 1.2, 1.21])
    return store


def run(store, command):
    done = subprocess.run(
        [sys.executable, "-m", *command.split(), "--config", store.config],
        env=os.environ | {"PYTHONPATH": str(ROOT), "TZ": "UTC"},
        cwd=store.config.parent,
        capture_output=True,
        text=True,
    )
    return f"$ {command}\n{done.stdout}{done.stderr}[exit {done.returncode}]\n"


def dense(document):
    """One line for each entry of a list, or of a mapping's lists."""
    if isinstance(document, dict):
        return "".join(f"{key}:\n{dense(value)}" for key, value in sorted(document.items()))
    entries = document if isinstance(document, list) else [document]
    return "".join(f"  {json.dumps(entry, sort_keys=True)}\n" for entry in entries)


def test_asv_compare(store):
    commands = "-m plain --split main~7 main", "-m desk main~7 main~6"
    commands += ("-m desk --only-changed --sort ratio main~2 main",)
    assert_golden("asv_compare", "".join(run(store, f"asv compare {x}") for x in commands))


def test_asv_show(store):
    text = run(store, "asv show main -m plain -b limits") + run(
        store, "asv show main -m desk --details"
    )
    text = re.sub(r"started: [^,]*", "started: ...", text)
    assert_golden("asv_show", re.sub(r"(n/a|None)(,? +\1)+", r"\1 ...", text))


def test_regressions(store):
    text = run(store, "kbench regressions --json open.json")
    listed = json.loads((store.config.parent / "open.json").read_text())
    assert_golden("regressions", text + dense(listed))


def test_the_site(store):
    text, index = run(store, "asv publish"), store.published("index.json")
    text += dense({key: index[key] for key in index.keys() - {"benchmarks"}})
    text += dense({"regressions": sorted(store.published("regressions.json")["regressions"])})
    for path in sorted(store.html.glob("graphs/**/*.json")):
        rows = json.loads(path.read_text())
        if path.stem == "summary":
            shown = dense([row for row in rows if row["last_rev"] is not None])
        else:
            shown = re.sub(r"(, null){2,}", ", ...", dense(rows))
        text += f"{path.relative_to(store.html)}\n{shown}"
    feed = (store.html / "regressions.xml").read_text("utf-8")
    text += dense({"feed": sorted(re.findall(r"<id>(.*?)</id>", feed))})
    assert_golden("site", text + (store.html / "results.csv").read_text("utf-8-sig"))


@pytest.mark.slow
def test_the_commands_that_measure(tmp_path):
    toy = Toy(tmp_path / "toy", tmp_path)
    toy.step(), toy.step(a=1.5, size=16), toy.step(a=1.5, b=None, size=16)
    files, text = "--json=../out.json --markdown=../out.md", ""
    commands = ["list", "run ALL", f"compare HEAD~2 HEAD {files}", f"blame HEAD~2 HEAD {files}"]
    for command in commands:
        done = subprocess.run(
            [sys.executable, "-m", "kbench", *command.split()],
            env=toy.environ(NOISE=0),
            cwd=toy.path,
            stdout=subprocess.PIPE,
            text=True,
        )
        shown = done.stdout.rpartition("\n\n")[2] if command == "run ALL" else done.stdout
        text += f"$ kbench {command}\n{shown}[exit {done.returncode}]\n"
        if files in command:
            document = json.loads((tmp_path / "out.json").read_text()) | {"seconds": 0}
            text += (tmp_path / "out.md").read_text() + dense(document)
    for number, commit in enumerate(git(toy.path, "rev-list", "HEAD").split()):
        text = re.sub(rf"{commit[:8]}\w*", f"<HEAD~{number}>", text)
    text = re.sub(r"Traceback.*?(?=TypeError)", "", text.replace(str(toy.path), "."))
    assert_golden("measuring", re.sub(r", \d+ s\b", ", 0 s", text))
