"""From `kbench init` to the site, for projects that have such benchmarks and no asv suite."""

import json
import re
import sys
from pathlib import Path

import pytest

from kbench import cli
from kbench.errors import KbenchError
from kbench.project.adapted import Adapted
from tests.kbench.scratch import Scratch, git, shared_folder

LIBRARY = """
import jax, jax.numpy as jnp

{jit}
def chain(x):
    return jnp.tanh(jnp.sin(x) * 2 + 1).sum()

def _scale(x):
    return 2 * x

_scaled = jax.jit(_scale)

def scale(x):
    return {scale}(x)
"""
GOOGLE = """
import google_benchmark, jax.numpy as jnp, mini

@google_benchmark.register
def chain(state):
    x = jnp.ones(8)
    while state:
        mini.chain(x).block_until_ready()
"""
PYTEST = """
import jax.numpy as jnp
from .. import scale

def test_scale(benchmark):
    x = jnp.ones(8)
    assert benchmark(lambda: scale(x).block_until_ready())[0] == 2
"""


class Mini(Scratch):
    """Its package is at the top of the working tree, and has its tests inside it."""

    def __init__(self, path, shared):
        self.path, self.shared = path, shared
        self.append(
            "setup.py", "import setuptools\nsetuptools.setup(name='mini', packages=['mini'])"
        )
        self.append("benchmarks/speed.py", GOOGLE)
        self.append("mini/tests/__init__.py", "")
        self.append("mini/tests/test_speed.py", PYTEST)
        self.append(".gitignore", "__pycache__\n")
        git(path, "init", "--quiet", "--initial-branch=trunk")

    def version(self, subject, jit="@jax.jit", scale="_scaled"):
        (self.path / "mini/__init__.py").write_text(LIBRARY.format(jit=jit, scale=scale))
        return self.commit(subject)

    def environ(self, **variables):
        path = f"{Path(sys.executable).parent}:{super().environ()['PATH']}"
        return super().environ(PATH=path, **variables)


@pytest.mark.slow
def test_a_lost_jit_and_a_retrace_get_their_commits_and_causes(tmp_path, tmp_path_factory):
    mini = Mini(tmp_path / "a project", shared_folder(tmp_path_factory))
    mini.version("Start")
    lost = mini.version("Lose a jit", jit="")
    retrace = mini.version("Retrace", jit="", scale="jax.jit(lambda x: _scale(x))")
    assert "1 file for google_benchmark and 1 file for pytest" in mini.run("kbench", "init")
    assert git(mini.path, "status", "--short") == "?? asv.conf.json"
    mini.append("mini/__init__.py", "raise SystemError('the working tree was imported')")

    summary = mini.run("kbench", "run", "ALL", "--workers=1")
    assert re.search(
        rf"{lost[:8]} Lose a jit: 1 worse, 0 better\n.*benchmarks.speed.chain", summary
    )
    assert re.search(rf"{retrace[:8]} Retrace: 1 worse, 0 better\n.*test_scale", summary)
    assert "mini/__init__.py:5: lost the jit of chain" in summary
    assert "mini/__init__.py:14: retraces <lambda>" in summary
    assert "mini.tests.test_speed.test_scale" in (mini.path / ".asv/html/report.html").read_text()

    mini.run("kbench", "blame", "HEAD~2", "HEAD", "-b", "scale", "--json=../found", expect=1)
    (culprit,) = json.loads((tmp_path / "found").read_text())["culprits"]
    assert (culprit["at"], culprit["causes"][0]["kind"]) == (retrace, "retrace")
    assert "is traced and compiled again on every call" in culprit["causes"][0]["text"]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (["a.py"], "must be a table"),
        ({"google-benchmark": []}, "has 'google-benchmark'; it takes google_benchmark, "),
        ({"pytest_benchmark": "a.py"}, "must be a list of strings"),
        ({"pytest_benchmark": ["tests/*.py"]}, r"has 'tests/\*.py', which is no Python file"),
    ],
)
def test_a_mistake_in_the_configuration_is_named(project, entry, cause):
    project.keys["kbench"] = entry
    with pytest.raises(KbenchError, match=cause):
        Adapted.of(project.keys["kbench"])


def test_a_worker_gets_the_files_folders_and_settings_and_no_other(project):
    for name in ("tests/perf/test_a.py", "tests/perf/test_[b].py", "tox.ini", ".env", "docs/a.py"):
        project.write(name, "")
    project.keys["kbench"] = {"pytest_benchmark": ["tests/**/test_a*", "tests/perf/test_[b].py"]}
    adapted = Adapted.of(project.keys["kbench"])
    assert [x.name for x in adapted.every_file] == ["test_a.py", "test_[b].py"]
    assert [x.name for x in adapted.with_what_they_import()] == ["tests", "tox.ini"]


def test_init_tells_an_asv_suite_in_a_folder_what_to_add(project, capsys):
    git(project.home, "init", "--quiet")
    project.write("setup.py", "")
    project.write("perf/asv.conf.json", "")
    project.write("tests/test_a.py", "def test_a(\n    size,\n    benchmark,\n): pass")
    project.write("tests/test_b.py", "def test_benchmark(benchmark_data): pass")
    assert cli.main(["init"]) == 2
    advice = '"kbench": {"pytest_benchmark": ["../tests/test_a.py"]}; work in perf'
    assert capsys.readouterr().err.strip().endswith(advice)


@pytest.mark.parametrize(
    ("text", "cause"), [('{"version": 1\n"kbench": {}}', "line 2 Unexpected"), ("", "Empty")]
)
def test_a_slip_in_editing_the_configuration_is_one_line(toy, text, cause):
    (toy.path / "asv.conf.json").write_text(text)
    (line,) = toy.run("kbench", "run", expect=2).splitlines()
    assert re.fullmatch(rf"kbench: cannot read .*asv.conf.json: {cause}.*", line)
