import contextlib
import dataclasses
import os
import sys
import sysconfig
import textwrap
import types
from pathlib import Path

import pytest


class Project:
    """Adapted files in a folder, measured by real workers on this interpreter. Nothing is built."""

    def __init__(self, home):
        self.home, self.events = home, home / "events"
        self.conf = types.SimpleNamespace(
            project="none", benchmark_dir="none", env_dir="env", launch_method=None, kbench={}
        )

    def write(self, name, text, adapter=None):
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        note = f"def note(*words):\n    print(*words, file=open({str(self.events)!r}, 'a'))\n"
        (self.home / name).write_text(note * name.endswith(".py") + textwrap.dedent(text))
        if adapter:
            self.conf.kbench.setdefault(adapter, []).append(name)

    def noted(self):
        lines = self.events.read_text().splitlines()
        self.events.unlink()
        return lines

    def _arm(self, **variables):
        from kbench.model.arms import Arm

        own = {k: x for k, x in os.environ.items() if not k.startswith("PYTEST_")}
        return Arm("", sys.executable, own | variables)

    def commit(self, name, files):
        """An arm whose build has these files, in an environment with this one's packages."""
        from kbench.system.prefixes import Prefix

        packages = Path(sysconfig.get_path("platlib")).relative_to(sys.prefix)
        build = self.home / "env/builds" / name
        for file, text in files.items():
            self.write(str(build / packages / file), text)
        prefix = Prefix(self.home / "env/commits" / name, Path(sys.prefix), packages, "kernellib")
        return dataclasses.replace(self._arm(), title=name, commit=name, build=build, prefix=prefix)

    def together(self, *arms):
        """By case, what each arm read in one block of an experiment, or why it ended."""
        from kbench.measure.experiment import Experiment
        from kbench.model.cases import cause_in

        found = {}
        with self._runner() as runner:
            runner.prepare(arms, 0)
            for name, case in self.cases(arms[-1]).items():
                experiment = Experiment(runner, {case: arms}, deduplicate=False)
                experiment.take_block({case: arms}, 0)
                endings = {arm: experiment.ending(case, arm) for arm in arms}
                causes = {arm: cause_in(x.value) for arm, x in endings.items() if x}
                read = experiment.readings(case)[0] | causes
                found[name.rpartition(".")[2]] = [read[arm] for arm in arms]
        return found

    def _runner(self):
        from kbench.measure import testbed as runners

        return runners.opened(self.conf, "cpu")

    def cases(self, arm=None):
        from kbench.measure import discovery as suite

        with self._runner() as runner:
            reply = suite.listed(self.conf, runner, arm or self._arm())
        assert reply.ok, reply.value
        return {x.name: x for x in suite.Selection(self.conf, reply.value, None).cases()}

    def measure(self):
        """By the last part of its name, each case's seconds, or its status and why it ended."""
        from kbench.measure.blocks import Block
        from kbench.model.cases import cause_in

        found, arm = {}, self._arm()
        with self._runner() as runner:
            for name, case in self.cases().items():
                (block := Block(runner, [job := (case, arm)], 0)).take([], None)
                ending = block.endings.get(job)
                value = (ending.status, cause_in(ending.value)) if ending else block.values[job]
                found[name.removeprefix(case.benchmark.rpartition(".")[0] + ".")] = value
        return found


@pytest.fixture
def project(tmp_path):
    with contextlib.chdir(tmp_path):
        yield Project(tmp_path)
