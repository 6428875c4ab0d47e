"""kbench's, with the table of implementations that released suites import from here."""

from kbench.harness.kernel_benchmark import *  # noqa: F403

from .workload import Workload

IMPLEMENTATIONS = Workload.platforms()
