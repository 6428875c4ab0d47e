"""Deduplication never hides a change. The builds are edited copies of the installed kernellib."""

import shutil

import jax
import pytest

import kernellib
from benchmarks.kernels import argreduce
from kbench.measure.host import Host
from kbench.measure.plans import Plan, Terms
from kbench.measure.run import measure_batch
from kbench.measure.runner import LocalRunner
from kbench.measure.survey import survey
from kbench.model.arms import Arm
from kbench.model.cases import Case
from kbench.system.digests import content_digest
from tests.kbench.report.store import ARGMAX, ROOT, TIME, discover
from tests.kbench.scratch import installed_arm, library_of
from tests.kbench.stand_in import experiment_on, host_of, project_of, workers_of

NATIVE, API = "ops/argreduce/native.py", "ops/argreduce/api.py"
# The file, its text before and after (None: at its end), and whether native argmax is untouched.
EDITS = {
    "a comment": (API, "    request = Request(", "    # Why.\n    request = Request(", True),
    "a docstring": (API, "What `jnp.argmax` gives", "Like `jnp.argmax`", True),
    "another op": ("ops/rope/native.py", None, "raise SystemError\n", True),
    "a function that is not called": (API, None, "def _new():\n    return 1\n", True),
    "the program": (NATIVE, "flip = 0 if largest", "flip = 1 if largest", False),
    "Python on the way": (NATIVE, "    sign_bit =", "    sum(range(10**6))\n    sign_bit =", False),
    "the kernel that Python picks": (
        "backends/native/ffi.py",
        'os.environ.get("KERNELLIB_ISA")',
        'os.environ.get("KERNELLIB_ISA", "portable")',
        False,
    ),
    "the native library": ("ops/argreduce/_native.abi3.so", None, "\0", False),
    "another op's library": ("ops/rope/_native.abi3.so", None, "\0", True),
    "the runtime": ("backends/native/_kernellib_runtime.abi3.so", None, "\0", False),
    "another op's constant": ("ops/rope/api.py", None, "_SPARE = 64 << 10, 'all'\n", True),
    "a constant on the way": (
        "backends/selection.py",
        '_IMPLEMENTATION"',
        '_KERNEL"',
        False,
    ),
    "a shared helper": ("backends/op.py", None, "sum(range(10**6))\n", False),
    "what importing another op does": (
        "ops/rope/api.py",
        None,
        "from kernellib.backends.native import ffi\nffi._runtime().kernellib_exchange_isa(0)\n",
        False,
    ),
    "a binding of another op that calls the build": (
        "ops/rope/api.py",
        None,
        "from kernellib.backends.native import ffi\n_ = ffi._runtime().kernellib_exchange_isa(0)\n",
        False,
    ),
    "a data file": ("tuning.json", None, "{}", False),
    "what importing does": ("__init__.py", None, "import os\nos.nice(1)\n", False),
}


def case_of(name, *params):
    found = Case.all_of(discover()[name])
    return next(x for x in found if all(f"'{param}" in x.name for param in params))


@pytest.fixture(scope="module")
def arms(tmp_path_factory):
    arms = {}
    folder = tmp_path_factory.mktemp("sides")
    for name in ("base", *EDITS):
        arms[name] = installed_arm(name, folder)
        if name in EDITS:
            file, old, new, _ = EDITS[name]
            path = library_of(arms[name]) / file
            text = path.read_bytes() if path.exists() else b""
            assert old is None or old.encode() in text
            path.write_bytes(
                text.replace(old.encode(), new.encode()) if old else text + new.encode()
            )
    return arms


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    places = {"benchmark_dir": ROOT / "benchmarks", "env_dir": tmp_path_factory.mktemp("env")}
    with workers_of(project_of(launch_method="forkserver", **places)) as workers:
        yield Host(workers)


def test_a_compiled_call_is_shared_only_where_nothing_that_it_ran_has_changed(host, arms):
    native, default, xla = (
        case_of(TIME, "vocabulary_f32", x) for x in ("native", "default", "xla")
    )
    experiment = experiment_on(host, dict.fromkeys((native, default, xla), tuple(arms.values())))
    shared = {name: experiment.groups[native][arms[name]] is arms["base"] for name in EDITS}
    assert shared == {name: edit[-1] for name, edit in EDITS.items()}
    assert (experiment.twin(default), experiment.twin(xla)) == (native, xla)
    assert experiment.groups[xla][arms["the native library"]] is arms["base"]
    assert experiment.groups[xla][arms["a data file"]] is not arms["base"]


def test_xla_is_shared_across_native_code_whatever_else_its_family_holds(host, arms):
    scratch = case_of(f"{ARGMAX}.track_scratch_bytes", "vocabulary_f32", "native")
    xla = case_of(TIME, "vocabulary_f32", "xla")
    assert scratch.index < xla.index
    experiment = experiment_on(
        host, dict.fromkeys((scratch, xla), (arms["base"], arms["the native library"]))
    )
    assert [len(set(experiment.groups[case].values())) for case in (scratch, xla)] == [2, 1]


@pytest.mark.parametrize(
    ("series", "measured_again"),
    [
        ("time_compile", {"the runtime", "Python on the way", "the program"}),
        ("track_call_bytes", {"the program"}),
        (
            "peakmem_process",
            {"the native library", "the runtime", "Python on the way", "the program"},
        ),
    ],
)
def test_a_series_has_the_key_of_what_it_can_depend_on(host, arms, series, measured_again):
    edits = "the native library", "the runtime", "Python on the way", "the program", "a comment"
    case = case_of(f"{ARGMAX}.{series}", "vocabulary_f32", "native")
    groups = experiment_on(host, {case: [arms[name] for name in ("base", *edits)]}).groups[case]
    assert {name for name in edits if groups[arms[name]] is not arms["base"]} == measured_again


def test_an_eager_call_is_measured_again_for_any_python_and_for_its_own_libraries(host, arms):
    case = case_of("overhead.TinyCall.time_eager_to_completion", "argmax")
    shared = "base", "a comment", "another op's library", "another op's constant"
    apart = "another op", "a function that is not called", "the native library", "the runtime"
    wanted = {case: [arms[name] for name in (*shared, *apart)]}
    experiment = experiment_on(host, wanted)
    experiment.take_block(wanted, 0)
    assert {arm.title for arm in experiment.readings(case)[0]} == {"base", *apart}


def test_a_program_that_calls_back_is_measured_again_for_any_python(host, arms):
    shared = "base", "a comment", "another op's library", "another op's constant"
    names = *shared, "a function that is not called"
    time, size = (
        case_of(f"sparse.Fromdense.{series}", "2000_f32", "xla")
        for series in ("time_to_completion", "track_call_bytes")
    )
    groups = experiment_on(host, dict.fromkeys((time, size), tuple(map(arms.get, names)))).groups
    assert {arm.title for arm in groups[time].values()} == {"base", names[-1]}
    assert {arm.title for arm in groups[size].values()} == {"base"}


def test_two_jax_processes_that_need_no_library_are_one_group(host, arms):
    _, case = Case.all_of(discover()["sharding.HostLocalToGlobal.time_to_completion"])
    wanted = {case: [arms["base"], arms["the runtime"]]}
    experiment = experiment_on(host, wanted)
    experiment.take_block(wanted, 0)
    assert len(experiment.readings(case)[0]) == 1


def test_a_baseline_is_one_group_though_it_shares_a_process_with_the_kernel(host, arms):
    ours, theirs = (
        case_of(f"sparse.Eager.time_{x}to_completion", "matvec") for x in ("", "baseline_")
    )
    wanted = dict.fromkeys((ours, theirs), (arms["base"], arms["the runtime"]))
    experiment = experiment_on(host, wanted)
    experiment.take_block(wanted, 0)
    assert [len(experiment.readings(case)[0]) for case in (ours, theirs)] == [2, 1]


def test_peaks_that_are_taken_at_once_each_have_a_process(host, arms):
    peaks = [case_of(f"{ARGMAX}.peakmem_process", "rows_f32", x) for x in ("xla", "native")]
    wanted, started = dict.fromkeys(peaks, (arms["base"],)), []

    def start(*args):
        started.append(host.workers.start(*args))
        assert not started[0].connection.closed
        return started[-1]

    experiment = experiment_on(host_of(start), wanted, deduplicate=False)
    experiment.take_block(wanted, 0)
    assert len(started) == 2
    assert all(experiment.readings(case)[0][arms["base"]] > 50 << 20 for case in peaks)


def test_a_default_that_falls_back_is_measured_on_its_own(host, arms):
    fallen = installed_arm("fallen", arms["base"].build.parent)
    (library_of(fallen) / NATIVE).unlink()
    native, default = (case_of(TIME, "vocabulary_f32", x) for x in ("native", "default"))
    wanted = dict.fromkeys((native, default), (arms["base"], fallen))
    experiment = experiment_on(host, wanted)
    experiment.take_block(wanted, 0)
    assert experiment.ending(native, fallen).status == "skipped"
    assert set(experiment.readings(default)[0]) == {arms["base"], fallen}


@pytest.mark.parametrize(
    ("name", "params", "groups"),
    [
        ("dispatch.DevicePut.time_to_completion", (), 1),
        (TIME, ("vocabulary_f32", "baseline"), 1),
        ("overhead.Import.time_import", (), 2),
    ],
)
def test_only_what_runs_without_the_library_is_one_group(host, arms, name, params, groups):
    wanted = {(case := case_of(name, *params)): [arms["base"], arms["a comment"]]}
    experiment = experiment_on(host, wanted)
    experiment.take_block(wanted, 0)
    assert experiment.endings == {}
    assert len(experiment.readings(case)[0]) == groups


class WithMore(argreduce.Argmax):
    def time_eager(self, workload, implementation):
        return kernellib.argmax([1, 2])


def test_a_subclasss_own_series_is_not_taken_for_the_compiled_call():
    jax.devices()  # Or the benchmark would start JAX with one device, for all later tests.
    params = next(iter(WithMore.workloads)), "native"
    assert "kernellib_argreduce" in WithMore().lowered_program("time_to_completion", *params)
    with pytest.raises(NotImplementedError):
        WithMore().lowered_program("time_eager", *params)


def test_a_constant_that_is_reached_by_a_computed_name_shows_in_the_processs_state(host, arms):
    pair = [installed_arm(f"nice {number}", arms["base"].build.parent) for number in (0, 1)]
    for number, arm in enumerate(pair):
        (library_of(arm) / "table.py").write_text(f"LEVEL = {number}")
        with (library_of(arm) / "__init__.py").open("a") as file:
            file.write("import os\nfrom . import table\nos.nice(getattr(table, 'level'.upper()))")
    case = case_of(TIME, "vocabulary_f32", "native")
    assert len(set(experiment_on(host, {case: pair}).groups[case].values())) == 2


def test_a_build_is_its_files_but_not_its_readme_or_where_its_wheel_lay(tmp_path):
    def digest(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return content_digest(tmp_path)

    first = digest("a-1.dist-info/METADATA", "Version: 1\n\nAbout it.")
    assert digest("a-1.dist-info/METADATA", "Version: 1\n\nMore.") == first
    for added in ("direct_url.json", "INSTALLER", "uv_cache.json"):
        assert digest(f"a-1.dist-info/{added}", "{}") == first
    assert len({first, digest("a-1.dist-info/METADATA", "Version: 2"), digest("a/table", "1")}) == 3


def test_a_build_that_replaces_a_dependency_is_measured_on_its_own(tmp_path):
    base, locked = (Arm(name, "python", {}, name, tmp_path / name) for name in ("base", "locked"))
    (base.build / "toy-1.dist-info").mkdir(parents=True)
    shutil.copytree(base.build, locked.build)
    (locked.build / "numpy-2.0.dist-info").mkdir()
    case = case_of("dispatch.DevicePut.time_to_completion")
    assert experiment_on(host_of(None), {case: [base, locked]}).groups[case][locked] is locked


def test_one_process_finds_every_skip_that_needs_no_build(host, arms):
    large, small = (case_of(TIME, name, "native") for name in ("llama_2048", "rows_f32"))
    plans, started = [Plan(case, [arms["base"]]) for case in (large, small)], []
    counting = host_of(lambda *args: started.append(args) or host.workers.start(*args))
    with pytest.raises(StopIteration) as stopped:
        next(survey(LocalRunner(counting), [plans], deduplicate=False))
    known = stopped.value.value.of(plans[:1])
    assert list(stopped.value.value.skips) == [large]
    (family,) = measure_batch(plans[:1], Terms(0), known, counting)
    assert "a large case" in family.results[large][arms["base"]].cause
    assert len(started) == 1
