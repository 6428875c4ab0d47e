"""The environments that asv makes of asv.conf.json with the plugin. pip is a stand-in."""

import os
import subprocess
import sys

import pytest
from asv.config import Config
from asv.environment import get_environments
from asv.plugins.virtualenv import Virtualenv

from kbench import plugin
from kbench.commands import environ
from kbench.errors import KbenchError
from kbench.measure.suite import Suite
from kbench.measure.workers import SuiteWorkers
from kbench.model.arms import Arm
from kbench.project import environment
from kbench.project.adapted import Adapted
from kbench.project.layout import Layout
from kbench.project.project import PREALLOCATE, Project
from kbench.project.settings import Settings
from kbench.system.hardware import Device
from kbench.system.labels import LabelRules
from tests.kbench.cuda import H100, L4, driver
from tests.kbench.scratch import ROOT, SETTINGS

CPU, GPU = Device("cpu"), Device("gpu", "1x H100", "cuda13")


@pytest.fixture
def environments(monkeypatch, tmp_path):
    plugin.setup()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Virtualenv, "_find_python", staticmethod(lambda python: "true"))

    for name in list(os.environ):
        if name.startswith((*SETTINGS, "CUDA_")) or LabelRules().may_move_a_number(name):
            monkeypatch.delenv(name)

    def environments(python="3.11", device=CPU, matrix=None, spec=None, **variables):
        """With `device=None`, it is detected."""
        conf = Config.load(str(ROOT / "asv.conf.json"))
        conf.pythons = [python]
        conf.matrix |= matrix or {}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", os.environ | variables)
            if device:
                patch.setattr(Project, "device", lambda project, matrix: device)
            return list(get_environments(Project.read(conf, environ.read()).asv, spec and [spec]))

    return environments


def pins(found):
    return [(env.python, env.requirements["jax"]) for env in found]


def test_each_python_has_one_pinned_jax(environments):
    assert pins(environments("3.11")) == [("3.11", "0.10.2")]
    assert pins(environments("3.12")) == [("3.12", "0.12.1")]
    assert pins(environments("3.14")) == [("3.14", "0.12.1")]


def test_one_setting_picks_releases(environments):
    found = environments(KBENCH_JAX="0.7.0, 0.12.1,0.7.0")
    assert pins(found) == [("3.11", "0.7.0"), ("3.12", "0.12.1")]


@pytest.mark.parametrize(
    ("value", "message"), [("latest", "give releases"), ("0.6.2", "0.7.0 and")]
)
def test_a_wrong_release_is_refused(environments, value, message):
    with pytest.raises(KbenchError, match=message):
        environments(KBENCH_JAX=value)


def test_devices_and_settings_never_share_a_result_file(environments):
    found = [
        *environments(),
        *environments(XLA_FLAGS="--xla_dump_to=/a/b"),
        *environments(XLA_FLAGS="--xla_dump_to=/a_b"),
        *environments(device=GPU),
        *environments(device=Device("gpu", "1x A100", "cuda13")),
    ]
    assert len({env.name for env in found}) == 5
    assert len({env.dir_name for env in found}) == 2  # Only the plugin needs another install.


@pytest.mark.parametrize(
    ("device", "wanted"),
    [(CPU, "jax"), (GPU, "jax[cuda13]"), (Device("tpu", "4x TPU v4", "tpu"), "jax[tpu]")],
)
def test_the_devices_plugin_is_installed(environments, device, wanted):
    (env,) = environments(device=device)
    calls = []
    env._run_pip = lambda args, **_: calls.append(args) or ("", "", 0)
    env._install_requirements()
    assert {f"{wanted}==0.10.2", "asv_runner==0.3.2"} <= set(calls[0])


def test_a_failed_install_is_one_line(environments):
    (env,) = environments(device=GPU)
    env._run_pip = lambda args, **_: ("Looking\nERROR: No matching distribution\n", "", 1)
    with pytest.raises(KbenchError, match=r"jax\[cuda13\]==0.10.2: No matching distribution$"):
        env._install_requirements()


def test_a_run_stops_if_jax_cannot_reach_the_gpu(environments, tmp_path):
    """The interpreter is a stand-in too, so that no driver is ever looked for."""
    (env,) = environments(device=GPU)
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "Traceback\nRuntimeError: no $JAX_PLATFORMS" >&2; exit 1')
    python.chmod(0o755)
    with pytest.raises(KbenchError, match=r"on the GPU \(RuntimeError: no cuda,cpu\)"):
        start_a_worker(str(python), env, tmp_path)


def start_a_worker(python, env, folder):
    workers = SuiteWorkers(Suite(Layout("", folder, folder / "caches", Adapted(folder))))
    workers.start(Arm("", python, given_to_a_worker(env)), 0, [])


def test_a_nightly_comes_from_its_own_index_with_its_own_jaxlib(environments):
    (env,) = environments(
        "3.12", KBENCH_JAX="0.12.2.dev20261201", KBENCH_NIGHTLY_INDEX="file:///mirror"
    )
    calls = []
    env._run_pip = lambda args, **_: calls.append(args) or ("", "", 0)
    env._install_requirements()
    assert calls[0][:3] == ["install", "--extra-index-url", "file:///mirror"]
    assert calls[0][-2:] == ["jax==0.12.2.dev20261201", "jaxlib==0.12.2.dev20261201"]


def given_to_a_worker(env, **shell):
    return environment.worker_variables(env, os.environ | shell | env.env_vars)


def test_default_names_are_those_of_stored_results(environments):
    assert environments()[0].name == "virtualenv-py3.11-jax0.10.2-KBENCH_DEVICEcpu"
    assert environments(device=GPU)[0].name == (
        "virtualenv-py3.11-jax0.10.2-KBENCH_DEVICEgpu-KBENCH_DEVICE_MODEL1x H100"
        "-KBENCH_JAX_EXTRAcuda13"
    )


@pytest.mark.parametrize("kind", ["env", "env_nobuild"])
def test_the_matrix_comes_before_the_shell(environments, kind):
    matrix = {kind: {"OMP_NUM_THREADS": ["1", "4", None]}}
    found = environments(matrix=matrix, OMP_NUM_THREADS="8")
    threads = [given_to_a_worker(env, OMP_NUM_THREADS="8")["OMP_NUM_THREADS"] for env in found]
    assert threads == [env.env_vars["OMP_NUM_THREADS"] for env in found] == ["1", "4", "8"]
    assert len({env.name for env in found}) == 3
    assert [x.name for x in found[:2]] == [x.name for x in environments(matrix=matrix)[:2]]


def test_a_setting_under_comparison_comes_before_the_matrix(environments):
    conf = Config.load(str(ROOT / "asv.conf.json"))
    conf.matrix["env"] = {"OMP_NUM_THREADS": ["1", "4"], "OTHER": "x"}
    changed = Project.read(conf, Settings()).under({"OMP_NUM_THREADS": "2", "UNLISTED": "y"}).asv
    assert changed.matrix["env"] == {"OMP_NUM_THREADS": ["2"], "OTHER": "x"}
    assert conf.matrix["env"]["OMP_NUM_THREADS"] == ["1", "4"]


def test_each_entry_of_the_matrix_is_filed_under_its_own_device(environments, tmp_path):
    shell = driver(tmp_path, H100, L4) | {"JAX_PLATFORMS": "cuda"}
    platforms = {"env": {"JAX_PLATFORMS": ["cpu", "cuda"]}}
    found = environments(device=None, matrix=platforms, **shell)
    assert [env.env_vars["KBENCH_DEVICE"] for env in found] == ["cpu", "gpu"]
    cards = {"env_nobuild": {"CUDA_VISIBLE_DEVICES": ["0", "1"]}}
    found = environments(device=None, matrix=cards, **shell)
    assert [x.env_vars["KBENCH_DEVICE_MODEL"] for x in found] == ["1x NVIDIA H100", "1x NVIDIA L4"]


@pytest.mark.parametrize(
    ("device", "shell", "platforms"),
    [(CPU, "", "cpu"), (CPU, "cuda", "cpu"), (GPU, "cpu", "cuda,cpu"), (GPU, "cuda", "cuda")],
)
def test_a_worker_runs_on_the_device_of_its_label(environments, device, shell, platforms):
    (env,) = environments(device=device)
    assert given_to_a_worker(env, JAX_PLATFORMS=shell)["JAX_PLATFORMS"] == platforms


def test_an_existing_environment_must_reach_the_accelerator_too(environments, tmp_path):
    """This interpreter's JAX has no plugin for ROCm, so nothing is loaded."""
    (env,) = environments(device=Device("rocm", "1x AMD gfx90a", "rocm7-local"), spec="existing")
    with pytest.raises(KbenchError, match=r"cannot start on the ROCM .*backend 'rocm'"):
        start_a_worker(sys.executable, env, tmp_path)


def test_a_compilation_cache_stays_on_and_is_recorded(environments, tmp_path):
    here, there = ({"JAX_COMPILATION_CACHE_DIR": str(tmp_path / x)} for x in "ab")
    (env,) = environments(**here)
    assert env.env_vars["KBENCH_COMPILATION_CACHE"] == "on"
    assert environments()[0].name != env.name == environments(**there)[0].name
    assert given_to_a_worker(env, **here).items() >= here.items()
    (named,) = environments(matrix={"env": here})
    assert named.env_vars.keys() == {"KBENCH_DEVICE", *here}


def test_no_worker_preallocates_a_card_unasked(environments):
    name = PREALLOCATE
    assert given_to_a_worker(environments(device=GPU)[0])[name] == "false"
    assert name not in given_to_a_worker(environments()[0])
    (asked,) = environments(device=GPU, **{name: "true"})
    assert given_to_a_worker(asked)[name] == asked.env_vars[name] == "true"


@pytest.mark.parametrize(
    ("mode", "shell", "matrix", "alone"),
    [
        (0, "", [], False),
        (0, "false", [], False),
        (0, "true", [], True),
        (0, "", ["false", "true"], True),
        (3, "", [], True),  # CU_COMPUTEMODE_EXCLUSIVE_PROCESS
    ],
)
def test_a_card_with_room_for_one_process_gets_one(
    environments, monkeypatch, tmp_path, mode, shell, matrix, alone
):
    conf = Config.load(str(ROOT / "asv.conf.json"))
    conf.matrix["env"] = {PREALLOCATE: matrix}
    variables = driver(tmp_path, H100, mode=mode) | {PREALLOCATE: shell}
    monkeypatch.setattr(os, "environ", os.environ | variables | {"KBENCH_DEVICE": "gpu"})
    assert Project.read(conf, environ.read()).admits_one_process("gpu") is alone


@pytest.mark.parametrize("name", ["pip+jax", "JAX"])
def test_any_spelling_of_jax_gets_the_plugin_and_the_pin(environments, name):
    matrix = {"req": {name: ["0.10.2"]}}
    for chosen, version in (("", "0.10.2"), ("0.7.0", "0.7.0")):
        (env,) = environments(device=GPU, matrix=matrix, KBENCH_JAX=chosen)
        calls = []
        env._run_pip = lambda args, calls=calls, **_: calls.extend(args) or ("", "", 0)
        env._install_requirements()
        assert [x for x in calls if "jax" in x.lower()] == [f"jax[cuda13]=={version}"]
        assert given_to_a_worker(env)["KBENCH_PINNED_JAX"] == version


def test_a_range_of_versions_is_no_pin(environments):
    (env,) = environments(matrix={"req": {"jax": [">=0.7"]}})
    assert given_to_a_worker(env)["KBENCH_PINNED_JAX"] == ""


@pytest.mark.parametrize("given", ["", "--xla_cpu_enable_fast_math=false", "file"])
def test_xla_keeps_cuda_graphs_while_it_is_profiled(tmp_path, given):
    """XLA aborts on a flag that it does not know. Only its CPU back end is started."""
    (tmp_path / "file").write_text("--xla_cpu_enable_fast_math=false\n")
    program = """
import os, jax
from kbench.harness import devices
devices.configure()
jax.config.update("jax_platforms", "cpu")
jax.numpy.ones(1)
print(os.environ["XLA_FLAGS"])
"""
    variables = os.environ | {"KBENCH_DEVICE": "gpu", "XLA_FLAGS": given, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", program]
    flags = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True).split()
    assert flags[0] == "--xla_enable_command_buffers_during_profiling=true"
    assert flags[1:] == ["--xla_cpu_enable_fast_math=false"] * bool(given)
