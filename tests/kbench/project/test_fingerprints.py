"""Which edits of a suite change what a result records of it."""

import os

import pytest

from kbench.model.cases import Case
from kbench.model.results import Fingerprint
from kbench.project.fingerprints import SuiteSources
from kbench.system.ownership import Ownership
from tests.kbench.scratch import git

FILES = {
    "benchmarks/__init__.py": "",
    "benchmarks/suite.py": """
import toy
from . import helpers
from .sizes import ROWS as HEIGHT
SIZE, KINDS = 2, 0
WIDTHS = [1, 2]
OTHER = 5
def load():
    return open(HERE / "input.txt")
def setup(*params):
    toy.configure(1)
class Work:
    params = [WIDTHS]
    timeout = 60
    scale = 7
    def time_it(self, width):
        toy.work(SIZE, HEIGHT, helpers.make(), load())
    def time_sibling(self, width):
        toy.work(OTHER)
def time_other():
    toy.work(11)
time_other.number = 3
""",
    "benchmarks/helpers.py": "def make(): return 13\ndef unused(): return 17\n",
    "benchmarks/sizes.py": "ROWS = 19\nif True:\n    ROWS *= 23\n",
    "benchmarks/elsewhere.py": "def time_far(): return 29\n",
    "benchmarks/input.txt": "31",
    "benchmarks/notes.txt": "37",
    "toy/__init__.py": "SPEED = 41",
    "tests/conftest.py": """
import pytest
pytest_plugins = ["tests.plugin"]
@pytest.fixture(scope="module")
def size(): return 43
@pytest.fixture
def unused(): return 47
@pytest.fixture(autouse=True)
def everywhere(): return 53
""",
    "tests/plugin.py": "def pytest_configure(): return 59",
    "tests/test_a.py": """
import pytest, toy
from shared_data import DATA
def solver(): return 61
@pytest.mark.parametrize("n", [67, 71])
@pytest.mark.parametrize("method", [solver])
def test_work(benchmark, size, n, method): benchmark(toy.work, DATA)
def test_other(benchmark): benchmark(toy.work, 73)
""",
    "shared_data.py": "DATA = 79",
}
ORDINARY = Case("suite.Work.time_it")
PYTEST = Case("tests.test_a.test_work", about={"adapter": ["", "tests/test_a.py", "test_work"]})


@pytest.fixture
def home(tmp_path):
    for name, text in {**FILES, "env/build/toy/__init__.py": ""}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def sources(home):
    places, builds = (home / "benchmarks", home / "tests"), frozenset({home / "env/build"})
    return SuiteSources(places[0], home, Ownership("toy", places, (home / "env",), builds))


def edit(home, old, new):
    (name,) = (name for name, text in FILES.items() if old in text)
    (home / name).write_text(FILES[name].replace(old, new))


def is_changed_by(home, case, old, new):
    before = sources(home).fingerprint(case)
    edit(home, old, new)
    return not sources(home).fingerprint(case).continues(before)


@pytest.mark.parametrize(
    ("case", "old"),
    [
        *((ORDINARY, x) for x in ("= 2, 0", "configure(1)", "scale = 7", "13", "19", "23", "31")),
        *((PYTEST, x) for x in ("43", "53", "59", "61", "79")),
        (Case("suite.Generated.time_it"), "29"),
        (Case("renamed.time_it"), "29"),
    ],
)
def test_an_edit_of_what_a_case_uses_is_seen(home, case, old):
    assert is_changed_by(home, case, old, f"{old} + 1")


@pytest.mark.parametrize(
    ("case", "old", "new"),
    [
        *(
            (ORDINARY, x, f"{x} + 1")
            for x in ("OTHER = 5", "timeout = 60", "work(11)", "work(OTHER)")
        ),
        *((ORDINARY, x, f"{x} + 1") for x in ("number = 3", "17", "29", "37", "41")),
        (ORDINARY, "[1, 2]", "[1, 2, 3]"),
        (ORDINARY, "class Work:", 'import json  # Why.\nclass Work:\n    """What."""'),
        *((PYTEST, x, f"{x} + 1") for x in ("41", "47", "73")),
        (PYTEST, "[67, 71]", "[66, 67, 71]"),
    ],
)
def test_any_other_edit_keeps_the_series_whole(home, case, old, new):
    assert not is_changed_by(home, case, old, new)


def test_code_that_looks_names_up_may_use_any_definition(home):
    helpers = home / "benchmarks/helpers.py"
    helpers.write_text("def make(): return globals()['un' + 'used']()\ndef unused(): return 17\n")
    before = sources(home).fingerprint(ORDINARY)
    helpers.write_text(helpers.read_text().replace("17", "18"))
    assert not sources(home).fingerprint(ORDINARY).continues(before)


def test_a_file_elsewhere_in_the_repository_counts_if_the_code_has_its_name(home):
    git(home, "init", "--quiet")
    for name, is_seen in (("toy/input.txt", False), ("other.txt", False), ("input.txt", True)):
        before = sources(home).fingerprint(ORDINARY)
        (home / name).write_text("1")
        assert sources(home).fingerprint(ORDINARY).continues(before) != is_seen


def test_a_positional_id_is_identified_by_its_values(home):
    def fingerprint(index, *values):
        about = {**PYTEST.about, "values": values}
        return sources(home).fingerprint(Case(PYTEST.benchmark, index, about=about))

    assert fingerprint(0, "a", "b").continues(fingerprint(0, "a"))
    assert not fingerprint(0, "b", "a").continues(fingerprint(0, "a"))


@pytest.mark.parametrize(
    ("now", "continues"),
    [
        (Fingerprint("edited", confirmed="kept"), True),
        (Fingerprint("edited"), False),  # Nobody has said that it measures the same.
        (Fingerprint("edited", confirmed="first"), False),  # versions.toml does not see this edit.
        (Fingerprint("edited", data="edited", confirmed="kept"), False),
    ],
)
def test_an_edit_continues_a_versioned_series_only_once_it_is_kept(now, continues):
    assert now.continues(Fingerprint("code", confirmed="first")) == continues


def test_a_result_without_a_fingerprint_is_checked_against_its_commit(home):
    git(home, "init", "--quiet")
    git(home, "add", "--all")
    git(home, "commit", "--quiet", "-m", "First")
    assert sources(home).is_unedited_since(ORDINARY, "HEAD", run=0)
    edit(home, "29", "30")
    assert sources(home).is_unedited_since(ORDINARY, "HEAD", run=0)
    edit(home, "19", "20")
    assert not sources(home).is_unedited_since(ORDINARY, "HEAD", run=0)
    os.utime(home / "benchmarks/sizes.py", (1, 1))  # The run had the edit, though git does not.
    assert sources(home).is_unedited_since(ORDINARY, "HEAD", run=2000)
