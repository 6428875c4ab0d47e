"""Plain asv commands, in real environments, over a history with planted faults."""

import json
import math
import pstats
import re

import pytest

from tests.kbench.scratch import Scratch, cases, git, shared_folder

pytestmark = pytest.mark.slow

ARGMAX = "kernels.argreduce.Argmax"
WRITE = "kernels.paged_kv.PagedWrite"
TIMED = rf"{ARGMAX}.time_to_completion\('vocabulary_f32@.*'(xla|baseline)'"
MEMORY = rf"{WRITE}.(peakmem_process|track_call_bytes)\('token_f32@.*'xla'"
XLA, BASELINE = ("vocabulary_f32", "xla"), ("vocabulary_f32", "baseline")
POOLS = 16 << 20

PLANTS = {
    "before": "del argmax, paged_write",
    "good": "",
    "slow": """
import jax
_argmax, _write = argmax, paged_write

def argmax(x, axis, **options):
    return _argmax(jax.lax.sort([x, x], axis % x.ndim)[0] * 0 + x, axis, **options)

def paged_write(key_pages, value_pages, *args, **options):
    copies = jax.lax.optimization_barrier((key_pages[:, ::-1], value_pages[:, ::-1]))
    return _write(*(copy[:, ::-1] for copy in copies), *args, **options)
""",
    "wrong": "argmax = argmin",
}


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    repo = Scratch(tmp_path_factory.mktemp("planted") / "a repo", shared_folder(tmp_path_factory))
    repo.commits = {name: repo.commit(name, plant) for name, plant in PLANTS.items()}
    git(repo.path, "checkout", "--quiet", "--detach")
    # Were the working tree's library measured, nothing would pass.
    repo.append("kernellib/__init__.py", "raise SystemError('the working tree was imported')\n")
    repo.output = repo.run("asv", "run", "HEAD~20..HEAD", "-eb", TIMED, "-b", MEMORY, expect=2)
    return repo


def measured(history, commit, name):
    return cases(history.results(history.commits[commit])[0], name)


def test_a_slow_commit_is_slower(history):
    table = history.run("asv", "compare", "HEAD~2", "HEAD~1", "--factor=3", "--only-changed")
    assert re.search(r"\| \+ .*Argmax.time_to_completion\('vocabulary_f32@\w+', 'xla'\)", table)


def test_a_wrong_kernel_fails_alone(history):
    times = measured(history, "wrong", f"{ARGMAX}.time_to_completion")
    assert times[XLA] is None
    assert times[BASELINE] > 0
    assert "WrongResultError: argmax.vocabulary_f32 (xla)" in history.output


def test_a_commit_before_the_op_skips(history):
    times = measured(history, "before", f"{ARGMAX}.time_to_completion")
    assert math.isnan(times[XLA])
    assert times[BASELINE] > 0
    assert "this commit has no kernellib.argmax" in history.output


@pytest.mark.parametrize(("name", "least"), [("track_call_bytes", 0.99), ("peakmem_process", 0.6)])
def test_a_copy_of_the_pools_shows(history, name, least):
    good, copied = (
        measured(history, c, f"{WRITE}.{name}")["token_f32", "xla"] for c in ("good", "slow")
    )
    assert copied - good >= least * POOLS


def test_a_profile_holds_the_timed_call_and_not_its_set_up(history):
    name = history.run("kbench", "list", "-b", TIMED).splitlines()[-2]
    history.run("asv", "profile", name, history.commits["good"], "--output=profile")
    functions = pstats.Stats(str(history.path / "profile")).get_stats_profile().func_profiles
    assert "sample" in functions
    assert not {"compile", "lower", "check", "setup"} & functions.keys()


def test_results_say_what_ran(history):
    results = history.results(history.commits["good"])[0]
    assert results.env_vars == {"KBENCH_DEVICE": "cpu"}
    installed = {path.name for path in history.shared.glob("env/*/lib/*/site-packages/jax-*")}
    assert f"jax-{results.params['jax']}.dist-info" in installed
    assert "is longer than the history; taking all 4 commits" in history.output


def test_other_settings_and_releases_are_lines_of_their_own(history):
    """Also: on a JAX too old for kernellib, JAX's own benchmarks run and kernellib's skip."""
    before = measured(history, "good", f"{ARGMAX}.time_to_completion")[XLA]
    flags = "--xla_cpu_enable_fast_math=false"
    selection = ("HEAD~2^!", "--quick", "-eb", TIMED, "-b", r"^dispatch\.Eager")
    output = history.run("asv", "run", *selection, XLA_FLAGS=flags, KBENCH_JAX="0.7.0")
    assert "kernellib needs JAX 0.10.2 or newer, and this is 0.7.0" in output

    old, pinned = sorted(
        history.results(history.commits["good"]), key=lambda r: r.params["jax"] != "0.7.0"
    )
    assert cases(pinned, f"{ARGMAX}.time_to_completion")[XLA] == before
    assert old.env_vars["XLA_FLAGS"] == flags
    eager = [name for name in old.get_all_result_keys() if name.startswith("dispatch.")]
    assert eager
    assert all(value > 0 for name in eager for value in cases(old, name).values())

    history.run("asv", "publish")
    params = json.loads((history.path / ".asv/html/index.json").read_text())["params"]
    assert set(params["jax"]) == {"0.7.0", pinned.params["jax"]}
    assert flags in params["env-XLA_FLAGS"]


def test_kbench_run_passes_a_broken_commit(scratch):
    first = scratch.commit("good")
    scratch.append("setup.py", "raise SystemExit('planted')\n")
    broken = scratch.commit("broken")
    git(scratch.path, "checkout", first, "setup.py")
    scratch.commit("mended")
    output = scratch.run("kbench", "run", "HEAD~9..HEAD", "-b", TIMED, expect=1)
    assert f"kbench: commit {broken[:8]}: does not build" in output
    assert "No change was found" in output
    assert cases(scratch.results(first)[0], f"{ARGMAX}.time_to_completion")[XLA] > 0
    assert (scratch.path / ".asv/html/index.html").exists()

    # `asv find` takes the broken commit for a failed one, where it would end in a traceback.
    output = scratch.run("asv", "find", "HEAD", TIMED, "--skip-save", expect=1)
    assert output.strip().endswith("Too many commits failed")


def test_a_mistake_in_the_manifest_is_one_line(scratch):
    scratch.commit("good")
    scratch.append("benchmarks/workloads.toml", '[rope.mine]\nshape = [4, 7]\ndtype = "float32"\n')
    output = scratch.run("asv", "check", expect=1)
    assert "Traceback" not in output
    assert output.strip().endswith("workloads.toml: [rope.mine]: the 7 features do not make pairs")
