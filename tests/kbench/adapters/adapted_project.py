"""Adapted files in a folder, with real workers to measure them."""

import dataclasses
import os
import sys
import sysconfig
import textwrap
from pathlib import Path

from kbench.errors import cause_in
from kbench.measure import discovery
from kbench.measure.blocks import Block
from kbench.measure.testbed import Testbed
from kbench.model.arms import Arm
from kbench.model.endings import Ending
from kbench.project.selection import Selection
from kbench.system.prefixes import Prefix
from tests.kbench.stand_in import experiment_on, project_of


class AdaptedProject:
    """Adapted files in a folder, measured by real workers on this interpreter. Nothing is built."""

    def __init__(self, home):
        self.home, self.events = home, home / "events"
        self.keys = {"project": "none", "benchmark_dir": "none", "kbench": {}}

    def write(self, name, text, adapter=None):
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        note = f"def note(*words):\n    print(*words, file=open({str(self.events)!r}, 'a'))\n"
        (self.home / name).write_text(note * name.endswith(".py") + textwrap.dedent(text))
        if adapter:
            self.keys["kbench"].setdefault(adapter, []).append(name)

    def noted(self):
        lines = self.events.read_text().splitlines()
        self.events.unlink()
        return lines

    def _arm(self, **variables):

        own = {k: x for k, x in os.environ.items() if not k.startswith("PYTEST_")}
        return Arm("", sys.executable, own | variables)

    def commit(self, name, files):
        """An arm whose build has these files, in an environment with this one's packages."""

        packages = Path(sysconfig.get_path("platlib")).relative_to(sys.prefix)
        build = self.home / "env/builds" / name
        for file, text in files.items():
            self.write(str(build / packages / file), text)
        prefix = Prefix(self.home / "env/commits" / name, Path(sys.prefix), packages, "kernellib")
        return dataclasses.replace(self._arm(), title=name, commit=name, build=build, prefix=prefix)

    def together(self, *arms):
        """By case, what each arm read in one block of an experiment, or why it ended."""

        found = {}
        with self._runner() as runner:
            runner.host.workers.prepare(arms, 0)
            for name, case in self.cases(arms[-1]).items():
                experiment = experiment_on(runner.host, {case: arms}, deduplicate=False)
                experiment.take_block({case: arms}, 0)
                endings = {arm: experiment.ending(case, arm) for arm in arms}
                causes = {arm: cause_in(x.cause) for arm, x in endings.items() if x}
                read = experiment.readings(case)[0] | causes
                found[name.rpartition(".")[2]] = [read[arm] for arm in arms]
        return found

    def _runner(self):

        return Testbed(project_of(**self.keys)).runner("cpu")

    def cases(self, arm=None):

        project = project_of(**self.keys)
        with self._runner() as runner:
            listed = discovery.listed(project, runner, arm or self._arm())
        assert not isinstance(listed, Ending), listed.cause
        return {x.name: x for x in Selection(project, listed, None).cases()}

    def measure(self):
        """By the last part of its name, each case's seconds, or its status and why it ended."""

        found, arm = {}, self._arm()
        with self._runner() as runner:
            for name, case in self.cases().items():
                (block := Block(runner.host, [job := (case, arm)], 0)).take([], None)
                ending = block.endings.get(job)
                value = (ending.status, cause_in(ending.cause)) if ending else block.values[job]
                found[name.removeprefix(case.benchmark.rpartition(".")[0] + ".")] = value
        return found
