"""The shapes of today's workloads, and their FLOP and byte counts with the version of each.

A process of its own reads them, as the suite imports JAX and may belong to another checkout.
"""

import contextlib
import sys

from ..errors import KbenchError, cause_in
from ..measure.children import Server
from ..model.endings import Ending
from ..model.roofline import Facts
from ..project.project import Project
from ..worker import workload_facts

TIMEOUT_SECONDS = 300


def read(project: Project) -> Facts:
    variables = {**project.settings.variables, "JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}
    with contextlib.closing(Server(sys.executable, variables)) as server:
        facts = server.call(TIMEOUT_SECONDS, workload_facts.of_suite, project.suite_dir.resolve())
    if isinstance(facts, Ending):
        raise KbenchError(f"the suite does not import: {cause_in(facts.cause)}")
    return facts
