"""What git ignores travels to a scheduler's workers only if the configuration names it."""

import io
import tarfile
from pathlib import Path

import pytest

from kbench.cluster.parcels import Files
from kbench.errors import KbenchError
from kbench.measure.options import Options
from kbench.measure.suite import Suite
from kbench.system import ignored
from tests.kbench.scratch import git
from tests.kbench.stand_in import project_of

FILES = (
    *("benchmarks/__init__.py", "benchmarks/.env", "benchmarks/data/a", "benchmarks/data/b"),
    *("benchmarks/data/tracked", "tests/test_a.py", "tests/.env", ".env"),
)


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in FILES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "tests/link").symlink_to("../.env")
    (tmp_path / ".gitignore").write_text(".env\ndata/\n")
    git(tmp_path, "init", "--quiet")
    git(tmp_path, "add", "--force", "benchmarks/data/tracked")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def sent(home, *allowed, benchmark_dir="benchmarks"):
    ours = {"pytest_benchmark": ["tests/test_a.py"], "send_ignored": list(allowed)}
    project = project_of(
        project="toy", benchmark_dir=benchmark_dir, env_dir="env", launch_method=None, kbench=ours
    )
    suite = Suite.of(project, Options()).without_ignored_files()
    packed = Files(tuple(suite.layout.files()), left_out=frozenset(suite.left_behind)).pack()
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        return {str(Path("/", x.name).relative_to(home)) for x in archive if not x.isdir()}


def test_only_what_is_named_is_sent(home):
    usual = {"benchmarks/__init__.py", "benchmarks/data/tracked", "tests/test_a.py"}
    assert sent(home) == usual
    assert sent(home, "benchmarks/data/a", ".env") == usual | {"benchmarks/data/a", ".env"}


def test_a_suite_that_is_itself_ignored_is_named(home):
    (home / "data").mkdir()
    with pytest.raises(KbenchError, match=r"git ignores .*data; .*send_ignored"):
        sent(home, benchmark_dir="data")


@pytest.mark.parametrize(
    ("failure", "is_explained"),
    [
        ("FileNotFoundError: No such file or directory: '/w/tests/data/a'", True),
        ("ModuleNotFoundError: No module named 'tests.local'", True),
        ("ValueError: bad metadata for a local", False),
    ],
)
def test_a_failure_that_names_such_a_file_gets_its_cause(failure, is_explained):
    text = ignored.explained([Path("/w/tests/data"), Path("/w/tests/local.py")], failure)
    assert ("since git ignores it" in text) == is_explained
