import importlib
import itertools
import sys

import pytest

import benchmarks
from kbench.harness import versioning

SOURCE = '''
from .harness import Benchmark, to_completion
from .HELPERS import scale

SIZE = 4


class Case(Benchmark):
    """About it."""

    params = ([1, 2],)

    def setup(self, n: int):
        self.x = scale(SIZE)

    def time_one(self, n):
        return to_completion(abs, self.x)

    def time_other(self, n):
        return to_completion(str, self.x)
'''
HELPERS = "def scale(x):\n    return 2 * x\n\n\ndef unused():\n    return 7\n"
NUMBERS = itertools.count()


@pytest.fixture
def version(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmarks, "__path__", [str(tmp_path), *benchmarks.__path__])

    def version(old="", new=""):
        assert old in SOURCE + HELPERS
        case, helpers = (f"scratch_{next(NUMBERS)}" for _ in range(2))
        text = SOURCE.replace(old, new).replace("HELPERS", helpers)
        (tmp_path / f"{case}.py").write_text(text)
        (tmp_path / f"{helpers}.py").write_text(HELPERS.replace(old, new))
        importlib.invalidate_caches()
        module = importlib.import_module(f"benchmarks.{case}")
        del sys.modules[module.__name__], sys.modules[f"benchmarks.{helpers}"]
        return module.Case.time_one.version

    return version


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("scale(SIZE)", "scale(\n            SIZE,  # A comment.\n        )"),
        ("About it.", "Other words."),
        ("n: int", "n: float"),
        ("[1, 2]", "[1, 2, 3]"),
        ("to_completion(str", "to_completion(repr"),
        ("return 7", "return 8"),
    ],
)
def test_history_survives(version, old, new):
    assert version(old, new) == version()


@pytest.mark.parametrize(
    ("old", "new"),
    [("(abs", "(hash"), ("SIZE = 4", "SIZE = 5"), ("2 * x", "3 * x"), ("(SIZE)", "(-SIZE)")],
)
def test_history_starts_anew(version, old, new):
    assert version(old, new) != version()


def test_a_refactoring_can_keep_the_history(version, tmp_path):
    before, after = (
        version(*change).partition(".")[2] for change in (("", ""), ("2 * x", "x + x"))
    )
    (tmp_path / "versions.toml").write_text(f'"{after}" = "{before}"')
    versioning._refactorings.cache_clear()
    assert version("2 * x", "x + x") == version()
    versioning._refactorings.cache_clear()


def test_every_python_and_release_gives_the_same_version(version):
    assert version().partition(".")[2] == "c5d65ed03682"
