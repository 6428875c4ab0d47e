"""Stand-ins for workers and projects, so that the real pipeline runs in the test's process."""

import contextlib
import os

from asv.config import Config

from kbench.measure.children import Child
from kbench.measure.experiment import Experiment
from kbench.measure.grouping import Foreknowledge, Grouping
from kbench.measure.host import Conditions, Host, Workers
from kbench.measure.options import Options
from kbench.measure.plans import Terms
from kbench.measure.run import measure_batch
from kbench.measure.suite import Suite
from kbench.measure.workers import SuiteWorkers
from kbench.project.project import Project
from kbench.project.settings import Settings


class StandInWorker(Child):
    """A subclass has a method for each request that it answers, as a real worker has."""

    def deliver(self, method, args):
        self._answer = getattr(self, method)(*args)

    def receive(self, timeout):
        return self._answer

    def load(self, case):
        pass

    def release(self):
        pass

    def cpu_used(self):
        return 0.0

    def startup_seconds(self):
        return 0.0

    def tear_down(self):
        return 1


class _StartedBy(Workers):
    def __init__(self, start):
        self._start = start

    def start(self, arm, number, cases):
        return self._start(arm, number, cases)


def host_of(start, platform="cpu", **conditions):
    """`start(arm, number, cases)` returns each worker."""
    of_the_device = {"whole_processes": platform == "tpu", "is_slow_to_start": platform != "cpu"}
    return Host(_StartedBy(start), Conditions(**of_the_device | conditions))


def experiment_on(host, arms, deduplicate=True):
    return Experiment(host, Grouping(host, arms, deduplicate))


def measured(plans, host, deduplicate=True):
    """The results of one batch, by case and arm."""
    families = measure_batch(plans, Terms(0, deduplicate), Foreknowledge(), host)
    return {case: results for family in families for case, results in family.results.items()}


def project_of(variables=None, **keys):
    """In this folder, with those keys in its asv.conf.json, and this process's variables."""
    config = Config()
    vars(config).update(keys)
    return Project.read(config, Settings({**os.environ, **(variables or {})}))


def workers_of(project):
    """Real ones, as a context that ends them."""
    return contextlib.closing(SuiteWorkers(Suite.of(project, Options())))
