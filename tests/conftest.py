import importlib.util
import os
import signal
import subprocess
import types

import jax
import pytest

# Set before any back end starts. The sharding tests need the devices; a GPU or TPU is unaffected.
jax.config.update("jax_num_cpu_devices", 8)
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ["KERNELLIB_TUNING"] = "off"  # The developer's own tables would change the choices.

# nohup and a shell's & ignore these, and so would the commands that the tests interrupt.
# A handler, unlike SIG_IGN, is not inherited.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

OPT_IN_MARKERS = ("tpu_compiler", "gpu_compiler")


@pytest.fixture(scope="session", autouse=True)
def asv_starts_commands_without_a_fork():
    """asv's `preexec_fn` forks this process, whose JAX threads may hold a lock.

    All that it does is make a process group, which `subprocess` can do with no Python in the child.
    """

    def popen(args, *, preexec_fn=None, **options):
        return subprocess.Popen(args, process_group=0 if preexec_fn else None, **options)

    with pytest.MonkeyPatch.context() as patch:
        if importlib.util.find_spec("asv"):
            module = types.SimpleNamespace(**vars(subprocess) | {"Popen": popen})
            patch.setattr("asv.util.subprocess", module)
        yield


def uses_the_shared_asv(item):
    return "scratch" in item.fixturenames or hasattr(item.module, "shared_folder")


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(config, items):
    # These take one lock, so a second worker that ran them would only wait for the first.
    if config.pluginmanager.hasplugin("xdist"):
        for item in filter(uses_the_shared_asv, items):
            item.add_marker(pytest.mark.xdist_group("shared asv"))

    # Compiler tests need an environment of their own, so they run only when -m names them.
    unasked = [marker for marker in OPT_IN_MARKERS if marker not in config.option.markexpr]
    dropped = [item for item in items if any(map(item.get_closest_marker, unasked))]
    if dropped:
        config.hook.pytest_deselected(items=dropped)
        items[:] = [item for item in items if item not in dropped]


def pytest_ignore_collect(collection_path, config):
    """These markers run in bare environments, which could not import the other test modules."""
    marker = config.option.markexpr
    if marker not in ("accelerator", *OPT_IN_MARKERS):
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    return not any(f"mark.{marker}".encode() in file.read_bytes() for file in files) or None
