"""What was not measured is never fine, and kbench's own trouble is never a commit's."""

import contextlib
import json
import shutil
import time
from types import SimpleNamespace

import pytest

from kbench import cli
from kbench.commands import compare, entry
from kbench.measure import comparison
from kbench.measure.host import Host
from kbench.measure.runner import LocalRunner
from kbench.model.cases import Case
from kbench.model.changes import Change
from kbench.stats.design import gate
from tests.kbench.scratch import ROOT
from tests.kbench.toy import SIZE, WORK

SKIPPING = """
class Op:
    def setup(self):
        if os.environ.get("NO_OP") or not hasattr(toy, "op"):
            raise NotImplementedError("this commit has no op")
    def track_it(self):
        return 1
"""
OP = "suite.Op.track_it"


@pytest.fixture
def losing(toy):
    """The first commit has the op, and the second does not."""
    toy.append("benchmarks/suite.py", SKIPPING)
    toy.step()
    toy.append("toy/__init__.py", "op = 1\n")
    return toy.commit("has it"), toy.step()


def test_compare_fails_on_a_lost_case(toy, losing):
    compare = "kbench", "compare", *losing, "-b", OP
    assert "at B: this commit has no op" in toy.run(*compare, "--json=out.json", expect=1)
    (result,) = json.loads((toy.path / "out.json").read_text())["results"]
    assert (result["verdict"], result["at"]) == ("lost", "B")
    toy.run(*compare, "-b", SIZE, "--allow-lost")
    assert "Nothing was judged" in toy.run(*compare, NO_OP=1, expect=3)


@pytest.mark.slow
def test_a_run_the_tables_and_the_site_say_what_is_lost(toy, losing):
    toy.run("asv", "run", f"{losing[0]}^!", "-b", OP)
    output = toy.run("kbench", "run", "HEAD^!", "-b", OP, expect=1)
    assert f"commit {losing[1][:8]}: {OP}: lost: this commit has no op" in output
    assert toy.marks(*losing) == {OP: "!"}
    assert "this commit has no op" in toy.run("asv", "show", "HEAD")
    assert "1 case lost." in (toy.path / ".asv/html/report.html").read_text("utf-8")
    assert '"lost"' in (toy.path / ".asv/html/results.csv").read_text("utf-8")
    # What the control cannot run either is the machine's doing.
    assert "Nothing was measured" in toy.run("kbench", "run", "HEAD^!", "-b", OP, NO_OP=1, expect=3)


def test_compare_never_passes_what_it_has_not_judged(toy):
    toy.step(), toy.step(a=1.01)
    compare = "kbench", "compare", "HEAD^", "HEAD"
    assert "could not be judged" in toy.run(*compare, "--budget=0.001", expect=3)
    toy.run(*compare, "--budget=0.001", "--bisect", expect=125)
    assert "no benchmark matches" in toy.run(*compare, "-b", "nonesuch", expect=3)
    toy.run(*compare, "-b", "nonesuch", "--bisect", expect=128)


@pytest.mark.parametrize(("flags", "status"), [([], 2), (["--bisect"], 128)])
def test_kbenchs_own_trouble_is_no_regression(flags, status, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(ROOT)
    project = SimpleNamespace(env_dir=tmp_path)
    monkeypatch.setattr(entry, "opened", lambda *_: contextlib.nullcontext(project))
    monkeypatch.setenv("KBENCH_LOCK", str(tmp_path / "lock"))
    with pytest.raises(SystemExit, match=str(status)):
        cli.main(["compare", "HEAD", "--budget=never", *flags])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert cli.main(["compare", "HEAD", *flags]) == status
    assert "is full" in capsys.readouterr().err
    monkeypatch.setattr(compare, "main", lambda *_: 1 / 0)
    assert cli.main(["compare", "HEAD", *flags]) == status


def test_start_up_is_not_charged_to_the_budget(monkeypatch):
    taken = []
    experiment = SimpleNamespace(take_block=lambda wanted, number: taken.append(number) or 0)
    monkeypatch.setattr(comparison, "Experiment", lambda *_: experiment)
    monkeypatch.setattr(comparison, "change_in", lambda _, case, *__: Change(case=case))
    slow_to_start = Host(SimpleNamespace(prepare=lambda *_: time.sleep(0.6)))
    two_blocks = comparison.Comparison([], gate(0.05, 1, most_blocks=2), deduplicate=False)
    two_blocks.changes(LocalRunner(slow_to_start), [Case("a")], 0.5)
    assert taken == [0, 1]


def test_the_interval_of_a_same_is_not_cut():
    pairs = [(1, x) for x in (1.03, 1.02, 1.04, 1.03, 1.025, 1.035)]
    change = comparison.judge(Case("a", about={"unit": "seconds"}), pairs, gate(0.05, 1000))
    assert change.verdict == "same"
    assert change.high > 1.05
    assert change.low * change.high == pytest.approx(change.ratio**2)


@pytest.mark.slow
def test_a_build_that_fails_takes_one_line_and_leaves_a_gap(toy):
    toy.step()
    script = (toy.path / "install.py").read_text()
    toy.append("install.py", "print('noise\\n' * 300, \"a.cc:3:9: error: expected ';'\"); 1 / 0\n")
    broken = toy.commit("no semicolon")
    (toy.path / "install.py").write_text(script)
    toy.step()
    output = toy.run("kbench", "run", "ALL", expect=1)
    assert f"commit {broken[:8]}: does not build: a.cc:3:9: error: expected ';'" in output
    assert "noise" not in output
    page = (toy.path / ".asv/html/report.html").read_text("utf-8")
    assert "Nothing is slower, failing or lost." in page
    assert "</span> <bdi>a.cc:3:9: error" in page


@pytest.mark.slow
@pytest.mark.parametrize(
    "trouble", ["import os; os.kill(os.getpid(), 9)", "exit('cc1plus: out of memory allocating')"]
)
def test_a_build_that_the_machine_stops_is_not_stored(toy, trouble):
    toy.append("install.py", f"{trouble}\n")
    commit = toy.step()
    assert "this machine could not build" in toy.run("kbench", "run", "HEAD^!", expect=2)
    assert not toy.results(commit)


@pytest.mark.slow
def test_a_damaged_build_is_made_again(toy):
    commit = toy.step(size=4242)
    toy.run("asv", "run", "HEAD^!", "-b", SIZE)
    (link,) = toy.shared.glob(f"env/*/builds/commits/*/{commit}")
    next(link.glob("lib/*/*/toy/__init__.py")).write_bytes(bytes(16))
    toy.run("asv", "run", "HEAD^!", "-b", WORK)
    assert toy.stored(commit)[0] > 0


@pytest.mark.slow
def test_a_crash_on_import_is_named(toy):
    toy.step()
    toy.append("toy/__init__.py", "import ctypes; ctypes.string_at(1)\n")
    toy.commit("crashes")
    assert "died of SIGSEGV" in toy.run("kbench", "run", "HEAD^!", expect=2)
    assert "at B: the process died of SIGSEGV" in toy.run(
        "kbench", "compare", "HEAD^", "HEAD", "-b", SIZE, expect=1
    )
