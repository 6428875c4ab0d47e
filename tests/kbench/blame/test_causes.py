"""Six kinds of slowdown, planted in the real library, and the cause that each is given."""

import json
import os
import re
import shutil
import sys

import pytest

from kbench.measure import testbed
from kbench.measure.causes import differences
from kbench.measure.causes.inquiry import Inquiry
from kbench.model.arms import Arm
from kbench.model.cases import Case
from kbench.model.changes import Change
from kbench.model.evidence import Evidence, Function
from kbench.model.worded_causes import VERBS
from kbench.worker import evidence, hlo
from tests.kbench.scratch import ROOT, Scratch, shared_folder
from tests.kbench.stand_in import project_of

TIME = r"\.time_to_completion\('"
END_OF_THE_PACKAGE = "kernellib/__init__.py", r"\Z"
EXTRA_COPY = """
import jax
_argmin = argmin
def argmin(x, axis, **options):
    return _argmin(jax.lax.optimization_barrier(x[::-1] + 0)[::-1], axis, **options)
"""
ALL_GATHER = """
_rope = rope
def rope(x, *args, **options):
    everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P())
    return _rope(jax.lax.with_sharding_constraint(x, everywhere), *args, **options)
"""
SLOWER_PYTHON = """
_grouped_matmul = grouped_matmul
def check_everything():
    return sum(range(20000))
def grouped_matmul(*args, **options):
    check_everything()
    return _grouped_matmul(*args, **options)
"""
# The case, the edit, and the kind and words of the cause.
PLANTS = {
    "an extra copy": (
        rf"Argmin{TIME}vocabulary_f32@.*'default'",
        (*END_OF_THE_PACKAGE, EXTRA_COPY),
        ("program", r"added: .*reverse f32\[4,102400\] at kernellib/__init__.py:\d+"),
    ),
    "a lost donation": (
        r"PreparedWrite\.time_prepared\w*completion\('token_f32",
        ("kernellib/ops/paged_kv/api.py", r"donate_argnums=\(0, 1\)", "donate_argnums=()"),
        ("memory", "a donation is lost: 16.8 MB"),
    ),
    "a fall back to XLA": (
        rf"Argmax{TIME}vocabulary_bf16@.*'default'",
        ("kernellib/ops/argreduce/native.py", r"\(\*checks.FLOATS,", "(np.dtype('float32'),"),
        ("implementation", "argmax takes xla, and took native: .* not bfloat16"),
    ),
    "an all-gather": (
        r"ShardedKernel\.track_collectives\('rope.*, 2\)",
        (*END_OF_THE_PACKAGE, ALL_GATHER),
        ("collectives", r"added: all-gather \w+\[[\d,]+\]"),
    ),
    "slower C++": (
        rf"Matvec{TIME}2000_f32@.*'native'",
        (
            "kernellib/sparse/native.cc",
            r"return WithThreads\(",
            r"for (volatile int i = 0; i < 1000000; i = i + 1) {} \g<0>",
        ),
        ("native", r"kernellib/sparse/native.cc \(\+\d+ -\d+\)"),
    ),
    "slower Python": (
        r"TinyCall\.time_eager.*'grouped_matmul",
        (*END_OF_THE_PACKAGE, SLOWER_PYTHON),
        ("python", r"check_everything \(kernellib/__init__.py:\d+\) gained .* 0 -> 1 call"),
    ),
}


@pytest.fixture(scope="module")
def blamed(tmp_path_factory):
    repo = Scratch(tmp_path_factory.mktemp("causes") / "a repo", shared_folder(tmp_path_factory))
    built = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(ROOT / "kernellib", repo.path / "kernellib", ignore=built, dirs_exist_ok=True)
    first, repo.commits = repo.commit("Start"), {}
    for name, (_, (file, old, new), _) in PLANTS.items():
        text, count = re.subn(old, new, (repo.path / file).read_text())
        assert count, name
        (repo.path / file).write_text(text)
        repo.commits[name] = repo.commit(name)
    cases = [f"--bench={case}" for case, *_ in PLANTS.values()]
    flags = "--threshold=40%", "--json=blame.json", "--profile=profiles"
    repo.text = repo.run("kbench", "blame", first, "HEAD", *cases, *flags, expect=1)
    repo.culprits = json.loads((repo.path / "blame.json").read_text())["culprits"]
    return repo


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANTS)
def test_each_slowdown_gets_its_commit_and_its_cause(blamed, name):
    (culprit,) = (each for each in blamed.culprits if each["at"] == blamed.commits[name])
    kind, words = PLANTS[name][2]
    texts = [cause["text"] for cause in culprit["causes"] if cause["kind"] == kind]
    assert any(re.search(words, text) for text in texts), blamed.text
    others = {cause["kind"] for cause in culprit["causes"]} - {kind}
    assert others <= (set() if kind in ("native", "python") else {"program", "memory"}), blamed.text


@pytest.mark.slow
def test_slower_native_code_names_its_handler(blamed):
    assert re.search(r"native: the handler kernellib_coo_matmul went from", blamed.text)


@pytest.mark.slow
def test_the_saved_diff_has_the_planted_copy_and_its_line(blamed):
    (path,) = blamed.path.glob(f"profiles/{blamed.commits['an extra copy'][:8]}*/*/hlo.diff")
    (line,) = set(re.findall(r"^\+.* reverse\(.*__init__.py:(\d+)$", path.read_text(), re.M))
    assert (
        "x[::-1]" in (blamed.path / END_OF_THE_PACKAGE[0]).read_text().splitlines()[int(line) - 1]
    )


@pytest.mark.both_jax
def test_the_handlers_of_two_programs_are_timed_apart():
    import jax

    import kernellib as kl
    from kbench.harness import to_completion

    def largest(x):
        return kl.argmax(x, -1, implementation="native")

    def turned(x):
        return kl.rope(x, implementation="native")

    x = jax.numpy.ones((1, 2, 8, 16))
    with evidence.executables() as compiled:
        sampler = to_completion(jax.jit(largest), x)
        sampler.sample()
        jax.jit(turned)(x)
    ((target, seconds),) = evidence.handlers(sampler, compiled).items()
    assert (target, 0 < seconds < 1) == ("kernellib_argreduce", True)


def test_a_program_is_read_with_shapes_and_source_lines():
    import jax
    import jax.numpy as jnp

    compiled = jax.jit(lambda x: jnp.sort(x)).lower(jnp.ones((3, 5), jnp.bfloat16)).compile()
    (sort,) = (x for x in hlo.operations(compiled.as_text()) if x.name == "sort")
    assert re.fullmatch(r"\w+\[3,5\]", sort.shape)
    assert sort.size in (30, 60)
    assert re.fullmatch(rf"{re.escape(__file__)}:\d+", sort.source)


def test_a_function_that_only_waits_is_named_when_nothing_else_differs():
    def side(seconds, library):
        functions = {("api.py", "call"): Function(3, "the same code", 1, seconds)}
        return Evidence(functions=functions, seconds=seconds, libraries={"a.so": library})

    def kinds(b):
        return [cause.kind for cause in differences.between(side(1, "x"), b, [], [{}, {}])]

    assert kinds(side(2, "x")) == ["python"]
    assert kinds(side(2, "y")) == ["native"]
    assert kinds(side(1, "x")) == []


def test_another_jax_leaves_the_function_that_gained_to_be_named():
    def arm(seconds, jax):
        functions = {("jax/_src/api.py", "device_put"): Function(3, "the same code", 1, seconds)}
        return Evidence(functions=functions, seconds=seconds, packages={"jax": jax})

    function, version = differences.between(arm(1, "0.9.0"), arm(2, "0.10.2"), [], [{}, {}])
    assert re.match(
        r"device_put \(jax/_src/api.py:3\) gained 1.00 s.* compiled code", function.text
    )
    assert version.text == "jax 0.9.0 -> 0.10.2"


def test_a_library_that_is_renamed_is_other_native_code():
    a, b = Evidence(libraries={"all.so": "1"}), Evidence(libraries={"part.so": "2"})
    assert [cause.libraries for cause in differences.between(a, b, [], [{}, {}])] == [("part.so",)]


def test_a_gain_within_the_profiles_noise_is_no_cause():
    def arm(seconds):
        functions = {("api.py", "helper"): Function(3, "the same code", 1, seconds - 0.99)}
        return Evidence(functions=functions, seconds=2 * seconds - 1)

    assert differences.between(arm(1), arm(1.03), [], [{}, {}]) == []
    assert differences.between(arm(1), arm(1.2), [], [{}, {}]) != []


def test_a_busy_machine_is_not_laid_on_a_function_that_did_not_change():
    def arm(own, others, lost=0):
        functions = {("api.py", "helper"): Function(3, "the same code", 1, own)}
        return Evidence(functions=functions, seconds=own + others, lost=lost)

    def is_named(b):
        return bool(differences.between(arm(1, 1), b, [], [{}, {}]))

    assert is_named(arm(3, 1))
    assert not is_named(arm(3, 1.2, lost=2)), "it waited for a core"
    assert not is_named(arm(2, 2)), "everything ran slower"


def test_packages_and_settings_that_differ():
    a = Evidence(packages={"absl-py": "1", "jax": "0.10.2", "numpy": "2"})
    b = Evidence(packages={"jax": "0.12.1", "numpy": "2"})
    assert [x.text for x in differences.between(a, b, [], [{}, {"XLA_FLAGS": "--a"}])] == [
        "jax 0.10.2 -> 0.12.1; absl-py 1 -> (none)",
        "XLA_FLAGS (none) -> --a",
    ]


RETRACING = """
import os, time
import jax

def inner(x):
    return jax.lax.scan(lambda total, y: (total + y, None), 0.0, x)[0]

def work(x):
    return x * 2 + inner(x)

class Suite:
    def setup(self):
        self.x = jax.jit(lambda: jax.numpy.ones(4))()  # It compiles for every sample, untimed.
        self.work = WORKS[os.environ["WORK"]]
        self.work(self.x)

    def time_work(self):
        self.work(self.x)

jitted = jax.jit(work)
WORKS = {
    "good": jitted,
    "sleepy": lambda x: time.sleep(0.02) or jitted(x),
    "eager": work,
    "fresh": lambda x: jax.jit(lambda x: work(x))(x),
}
"""


@pytest.mark.slow
@pytest.mark.both_jax
def test_a_retrace_and_a_lost_jit_are_told_apart_and_set_up_is_neither(tmp_path):
    (root := tmp_path / "suite").mkdir()
    (root / "__init__.py").touch()
    (root / "calls.py").write_text(RETRACING)
    project = project_of(benchmark_dir=root, env_dir=tmp_path, launch_method=None)
    case = Case("calls.Suite.time_work", about={"type": "time", "unit": "seconds"})
    slower = Change(case=case, verdict="slower")

    def of_jit(work):
        a, b = (Arm(x, sys.executable, os.environ | {"WORK": x}) for x in ("good", work))
        found = Inquiry(runner, tmp_path, project.rules).causes([slower], a, b)[case]
        return [f"{x.kind}: {x.text.partition(' again')[0]}" for x in found if x.kind in VERBS]

    with testbed.Testbed(project).runner("cpu") as runner:
        assert of_jit("sleepy") == []
        assert of_jit("fresh") == ["retrace: <lambda> (suite/calls.py:25) is traced and compiled"]
        assert of_jit("eager") == [
            "jit: work (suite/calls.py:8) has lost its jit, and runs operation by operation",
            "retrace: scan (suite/calls.py:6) is traced and compiled",
        ]
