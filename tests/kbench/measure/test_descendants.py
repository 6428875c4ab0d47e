"""A case that starts processes shares its result only if none could have used the build."""

import pytest

from kbench.measure.host import Host
from kbench.model.cases import Case
from kbench.worker.protocol import SuiteRequests
from tests.kbench.scratch import installed_arm, library_of
from tests.kbench.stand_in import experiment_on, project_of, workers_of

# What a fork does before it answers, and whether every build then shares the result.
DEEDS = {
    "pass": True,
    "with contextlib.suppress(BaseException): import kernellib": False,
    "subprocess.run(['true'])": False,
    "subprocess.Popen(['sleep', '60'])": False,
}
SUITE = """
import contextlib, os, subprocess, time
from kbench.harness import Benchmark

class Forks(Benchmark):
    params = ({deeds!r},)
    param_names = ("deed",)

    def device_count(self, deed):
        return 0

    def track_it(self, deed):
        answer, writer = os.pipe()
        if not os.fork():
            exec(deed)
            os.write(writer, b"1")
            time.sleep(60)
            os._exit(0)
        return int(os.read(answer, 1))
"""


@pytest.mark.parametrize("deed", DEEDS)
def test_only_a_fork_that_asks_for_nothing_leaves_the_result_shared(tmp_path, deed):
    (tmp_path / "suite").mkdir()
    (tmp_path / "suite/__init__.py").write_text(SUITE.format(deeds=[deed]))
    arms = [installed_arm(name, tmp_path / "builds") for name in "ab"]
    for arm in arms:
        (library_of(arm) / "__init__.py").write_text(f"print({arm.title!r})")
    places = {"benchmark_dir": tmp_path / "suite", "env_dir": tmp_path / "env"}
    with workers_of(project_of(launch_method="forkserver", **places)) as workers:
        with Host(workers).worker(arms[0], []) as worker:
            (benchmark,) = worker.ask(600, SuiteRequests.discover)
        (case,) = Case.all_of(benchmark)
        experiment = experiment_on(Host(workers), {case: arms})
        experiment.take_block({case: arms}, 0)
    assert list(experiment.readings(case)[0].values()) == [1] * (1 if DEEDS[deed] else 2)
