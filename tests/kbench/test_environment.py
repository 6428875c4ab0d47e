"""The environments that asv makes of asv.conf.json with the plugin. pip is a stand-in."""

import os

import pytest
from asv.config import Config
from asv.environment import get_environments
from asv.plugins.virtualenv import Virtualenv

from kbench import plugin
from kbench.asv_bridge import environment
from kbench.errors import KbenchError
from kbench.hardware import Device
from tests.kbench.scratch import ROOT, SETTINGS

CPU, GPU = Device("cpu"), Device("gpu", "1x H100", "cuda13")


@pytest.fixture
def environments(monkeypatch, tmp_path):
    plugin.setup()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Virtualenv, "_find_python", staticmethod(lambda python: "true"))

    def environments(python="3.11", device=CPU, **variables):
        clean = {name: value for name, value in os.environ.items() if not name.startswith(SETTINGS)}
        conf = Config.load(str(ROOT / "asv.conf.json"))
        conf.pythons = [python]
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", clean | variables)
            patch.setattr(environment, "device", lambda: device)
            return list(get_environments(conf, None))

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


def test_a_run_stops_if_jax_cannot_reach_the_gpu(environments):
    """The interpreter is a stand-in too, so that no driver is ever looked for."""
    (env,) = environments(device=GPU)
    calls = []

    def python(executable, args, env, **_):
        calls.append((args[0], env["JAX_PLATFORMS"]))
        return "", "Traceback\nRuntimeError: no CUDA-capable device\n", 1

    env.run_executable = python
    with pytest.raises(KbenchError, match=r"on the GPU \(RuntimeError: no CUDA-capable device\)"):
        env.run(["benchmark.py", "discover"], env={})
    assert calls == [("-c", "cuda")]


def test_a_nightly_comes_from_its_own_index_with_its_own_jaxlib(environments, monkeypatch):
    (env,) = environments("3.12", KBENCH_JAX="0.12.2.dev20261201")
    monkeypatch.setenv("KBENCH_NIGHTLY_INDEX", "file:///mirror")
    calls = []
    env._run_pip = lambda args, **_: calls.append(args) or ("", "", 0)
    env._install_requirements()
    assert calls[0][:3] == ["install", "--extra-index-url", "file:///mirror"]
    assert calls[0][-2:] == ["jax==0.12.2.dev20261201", "jaxlib==0.12.2.dev20261201"]
