"""The core works with the folder of any feature deleted."""

import re
import shutil

import pytest

from kbench import cli
from tests.kbench.scratch import ROOT

COMMANDS_OF = {"cluster": {"plan"}, "github": {"ci"}, "peers": {"peers", "check", "tune"}}


@pytest.mark.slow
@pytest.mark.parametrize("feature", COMMANDS_OF)
def test_a_run_and_its_site_need_no_feature(toy, feature):
    (toy.path / "kbench").unlink()
    shutil.copytree(ROOT / "kbench", toy.path / "kbench")
    shutil.rmtree(toy.path / "kbench" / feature)
    toy.step(), toy.step(size=16)
    assert "larger  2.00" in toy.run("kbench", "run", "HEAD~9..HEAD", "-b", "track_size")
    offered = re.search(r"\{(.*?)\}", toy.run("kbench", "--help"))[1].split(",")
    assert cli.COMMANDS.keys() - offered == COMMANDS_OF[feature]
    assert ("--github" in toy.run("kbench", "init", "--help")) == (feature != "github")
