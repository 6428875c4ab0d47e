"""How asv finds the plugin, with and without the module that is installed into asv/plugins."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import asv
import pytest

from tests.kbench.scratch import ROOT, git

LOADER = ROOT / "kbench/asv_hooks/autoload/kbench_loader.py"
PROGRAM = """
import runpy, sys
sys.path[:0] = [{site!r}, {root!r}]
import asv
asv.__version__ = {version!r}
try:
    runpy.run_module({module!r}, run_name="__main__")
finally:
    print("loaded:", "kbench.asv_hooks.patches" in sys.modules)
"""


@pytest.fixture
def run(tmp_path):
    site = tmp_path / "site"
    left_out = shutil.ignore_patterns("kbench_loader*", "www")
    shutil.copytree(Path(asv.__file__).parent, site / "asv", ignore=left_out)
    git(tmp_path, "init", "--quiet")

    def run(command, plugin, loader=True, version=asv.__version__):
        if loader:
            shutil.copy(LOADER, site / "asv/plugins")
        config = {"version": 1, "project": "toy", "repo": ".", "plugins": [plugin]}
        (tmp_path / "asv.conf.json").write_text(json.dumps(config))
        module, *args = command.split()
        program = PROGRAM.format(site=str(site), root=str(ROOT), version=version, module=module)
        done = subprocess.run(
            [sys.executable, "-c", program, *args], cwd=tmp_path, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    return run


@pytest.mark.parametrize(("plugin", "loader"), [("kbench.plugin", True), (".kbench.plugin", False)])
def test_asv_finds_the_plugin(run, plugin, loader):
    assert "loaded: True" in run("asv show", plugin, loader)


def test_another_project_gets_nothing_of_kbench(run):
    assert "loaded: False" in run("asv show", "snakeviz", version="0.7.0")


@pytest.mark.parametrize("plugin", ["kbench.plugin", ".kbench.plugin"])
def test_another_asv_is_refused_before_its_internals_are_touched(run, plugin):
    output = run("asv show", plugin, version="0.7.0")
    assert "kbench needs asv 0.6.6, and this is 0.7.0" in output
    assert ("loaded: False" in output, "Traceback" in output) == (True, False)


def test_kbench_refuses_a_spelling_that_this_asv_would_pass_over(run):
    assert 'write ".kbench.plugin"' in run("kbench regressions", "kbench.plugin", loader=False)
