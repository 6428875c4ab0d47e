import os
import subprocess
import sys

import pytest

from kbench.commands import environ
from kbench.system import sweeper


@pytest.mark.skipif(sys.platform != "linux", reason="it finds processes in /proc")
def test_a_run_that_ends_well_ends_its_children_but_not_a_browser(tmp_path, monkeypatch):
    def start(**options):
        return subprocess.Popen(["/bin/sleep", "60"], start_new_session=True, **options)

    monkeypatch.setenv("KBENCH_LOCK", str(tmp_path / "lock"))
    with environ.machine_to_ourselves(environ.read(), pytest.fail):
        with open(f"{os.environ[sweeper.MARK]}/worker.log", "w") as log:
            children = [start(), start(env={}, stdout=log)]
        children.append(start(env=os.environ | {sweeper.MARK: ""}))
    are_alive = [child.poll() is None for child in children]
    for child in children:
        child.kill()
        child.wait()
    assert are_alive == [False, False, True]
