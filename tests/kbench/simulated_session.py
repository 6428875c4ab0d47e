"""A stand-in for the workers of `kbench peers`, `check` and `tune`, with made-up times."""

import dataclasses
import itertools
import json

from kbench.harness.peers import Target
from kbench.measure.host import Workers
from kbench.model.arms import Arm
from kbench.model.endings import Ending
from kbench.model.roofline import Roofs
from kbench.peers.protocol import WorkloadBlock, WorkloadFacts, WorkloadRequests
from tests.kbench.blame.simulation import Worker

WORKLOAD = WorkloadFacts("double", 10, 10, "float32", "toy", "cpu", ["fast"])
SETTING = {"device": "a CPU", "runtime": "cpu", "python": "3", "versions": {}, "variables": {}}


@dataclasses.dataclass
class SimulatedSession(Workers):
    """Its one workload has one implementation, which takes 1 s. JAX takes 2 s."""

    targets: tuple[Target, ...] = ()
    admission: str = "ok"  # The status of every kernel's check against the reference.
    tuned_seconds: tuple[float, ...] = (0.5,)  # Of the tuned choice, by block and in rotation.
    variables: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        self._tuned = itertools.cycle(self.tuned_seconds)

    def ask(self, seconds, request, *args):
        if request is WorkloadRequests.admit and self.admission != "ok":
            return Ending(self.admission, "it cannot")
        return self.need(request, *args)

    def need(self, request, *args):
        samples = {"toy": [1.0], "JAX": [2.0]}
        return {
            "facts": {"double.small": WORKLOAD},
            "setting": SETTING,
            "suite_size": 40,
            "roofs": (Roofs(gbps=20, float32_tflops=0.1, narrow_tflops=0.2), 1 << 20),
            "block": WorkloadBlock(samples, list(samples), "fast", self.targets),
            "times": {"fast": 0.5, "untuned": 1.0},
            "admit_peers": [],
            "tunings": [{"implementation": "fast"}],
        }.get(request.__name__)

    def renew(self, block=0):
        pass

    def arm(self, title):
        return Arm(title, "python", {})

    def start(self, arm, number, cases):
        return Worker(next(self._tuned) if json.loads(arm.title)["implementation"] else 1.0)
