"""A folder of benchmarks, with no package and no git: `init`, `--cases` and `--profile`."""

import gzip
import json
import pstats
import re
import statistics
import subprocess
import sys

import pytest

import kbench
from kbench.measure import substitution
from kbench.model.cases import Case
from tests.kbench.scratch import Scratch, git

SUITE = """\
import functools
import google_benchmark
import jax

X = lambda: jax.numpy.ones((8192, 512))  # Its copy outlasts any wait for a core.

@functools.partial(jax.jit, inline=True)
def copying(x):
    x = jax.lax.optimization_barrier(x[::-1] + 0)[::-1]  # The copy.
    return x[:2].sum()

def fresh(x):
    return jax.jit(lambda x: x[:2].sum())(x)  # The retrace.

CALLS = {
    "plain": jax.jit(lambda x: x[:2].sum()),
    "copy": jax.jit(lambda x: copying(x)),
    "retrace": fresh,
}

def register(name):
    @google_benchmark.register(name=f"total_{name}")
    def total(state):
        x = X()
        CALLS[name](x)
        while state:
            CALLS[name](x).block_until_ready()

for name in CALLS:
    register(name)
"""


def place_of(remark):
    (number,) = (n for n, line in enumerate(SUITE.splitlines(), 1) if line.endswith(remark))
    return f"speed.py:{number}"


@pytest.fixture
def folder(tmp_path):
    folder = Scratch.__new__(Scratch)
    folder.path, folder.shared = tmp_path / "benchmarks alone", tmp_path
    folder.append("speed.py", SUITE)
    assert "Nothing here is built" in folder.run("kbench", "init")
    return folder


def compared(folder, a, b, expect):
    flags = "-E", "existing", "--threshold=30%", "--profile", "../profiles", "--json", "../out.json"
    text = folder.run("kbench", "compare", "--cases", a, b, *flags, expect=expect)
    (saved,) = (folder.shared / "profiles").iterdir()
    return text, saved


@pytest.mark.slow
@pytest.mark.both_jax
def test_a_planted_copy_is_found_at_its_line_inside_an_inlined_jit(folder):
    text, saved = compared(folder, "plain", "copy", expect=1)
    line = place_of("The copy.")
    assert re.search(rf"slower .* speed.total_plain\n(.*\n)*.*added: .*reverse \S+ at {line}", text)
    assert re.search(rf"^\+.* reverse\(.*// {line}$", (saved / "hlo.diff").read_text(), re.M)
    assert "reverse(" in (saved / "b.hlo.txt").read_text()
    assert "reverse(" not in (saved / "a.hlo.txt").read_text()
    records = kbench.results(folder.shared / "out.json")
    assert {each["case_b_benchmark"] for each in records} == {"speed.total_copy"}
    assert [each["block"] for each in records] == list(range(len(records)))
    assert statistics.median(each["block_ratio"] for each in records) > 1


@pytest.mark.slow
@pytest.mark.both_jax
def test_a_speed_up_is_explained_and_the_retrace_is_in_the_profile_and_the_trace(folder):
    text, saved = compared(folder, "retrace", "plain", expect=0)
    line = place_of("The retrace.")
    assert f"<lambda> ({line}) is no longer traced and compiled on every call" in text
    assert f"<lambda> ({line})" in (saved / "a.functions.txt").read_text()
    profiled = pstats.Stats(str(saved / "a.prof")).stats
    assert any(f"{file}:{number}".endswith(line) for file, number, _ in profiled)
    for arm in "ab":
        events = json.loads(gzip.decompress((saved / f"{arm}.trace.json.gz").read_bytes()))
        names = {event.get("name", "") for event in events["traceEvents"]}
        assert any(line in name for name in names) == (arm == "a")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["kbench compare HEAD", "kbench blame a b", "kbench run"])
def test_commits_are_refused_where_nothing_is_built(folder, command):
    assert "no two commits would differ" in folder.run(*command.split(), expect=2)


def test_jaxs_own_repository_is_not_built(tmp_path):
    (tmp_path / "setup.py").write_text("project_name = 'jax'\nsetup(name=project_name)")
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/speed.py").write_text(SUITE)
    git(tmp_path, "init", "--quiet")
    subprocess.run([sys.executable, "-m", "kbench", "init"], cwd=tmp_path, check=True)
    config = json.loads((tmp_path / "asv.conf.json").read_text())
    assert (config["install_command"], config["project"]) == ([], "benchmarks")
    assert config["kbench"] == {"google_benchmark": ["benchmarks/speed.py"]}


def benchmark(name, *axes, kind="time"):
    params = [list(map(repr, axis)) for axis in axes]
    about = {"name": name, "type": kind, "unit": "seconds", "params": params}
    return Case.all_of(about | {"param_names": list(map(str, range(len(axes))))})


@pytest.mark.parametrize(
    ("a", "b", "chosen", "wanted"),
    [
        ("xla", "native", "f32", {"t('f32@aaaaaa', 'xla')": "t('f32@aaaaaa', 'native')"}),
        ("xla", "native", "f32.*native", {"t('f32@aaaaaa', 'xla')": "t('f32@aaaaaa', 'native')"}),
        ("f32", "f16", "xla", {"t('f32@aaaaaa', 'xla')": "t('f16@bbbbbb', 'xla')"}),
        ("sort", "sort_fast", "sort", {"sort": "sort_fast"}),
        ("xla", "triton", "f16.*xla", {"t('f16@bbbbbb', 'xla')": None}),
    ],
)
def test_a_case_is_paired_with_the_one_that_has_the_other_part(a, b, chosen, wanted):
    suite = benchmark("t", ["f32@aaaaaa", "f16@bbbbbb"], ["xla", "native"])
    suite += [*benchmark("sort"), *benchmark("sort_fast")]
    pairs = substitution.pairs(suite, [x for x in suite if re.search(chosen, x.name)], a, b)
    assert {case.name: partner and partner.name for case, partner in pairs.items()} == wanted


def test_a_time_is_not_compared_with_a_count():
    (time,), (count,) = benchmark("time_it"), benchmark("track_it", kind="track")
    assert substitution.why_incomparable(time, count) == "track_it measures another thing"
