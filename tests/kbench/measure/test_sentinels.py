"""Whether cases are timed again where only the import has changed. The clock is made up."""

import random

import pytest

from kbench.measure import sentinels
from kbench.measure.footprints import Key
from kbench.measure.runner import LocalRunner
from kbench.measure.sentinels import BEST_ELEMENTS
from kbench.model.arms import Arm
from kbench.model.cases import Case
from kbench.model.endings import FAILED, Ending
from kbench.worker.protocol import Opened, ProgramSize, Sampled
from tests.kbench.stand_in import StandInWorker, host_of

ABOUT = {"type": "time", "unit": "seconds"}
ARMS = [Arm(name, "python", {}, name) for name in "abcd"]


def vouched(imports, seconds, count=10):
    """Returns a letter for each arm's key of the last case, and what was timed."""
    cases = [Case(f"suite.time_{number}", about=ABOUT) for number in range(count)]
    keys = {
        case: {
            arm: Key(
                "own",
                imported,
                libraries=(str(number // 2),),
                size=ProgramSize(1, BEST_ELEMENTS << number),
            )
            for arm, imported in zip(ARMS, imports, strict=True)
        }
        for number, case in enumerate(cases)
    }
    timed = set()

    class Worker(StandInWorker):
        def __init__(self, arm, number, cases):
            self.seconds = seconds(arm.title, cases[0].benchmark)
            timed.add((arm.title, cases[0].benchmark[-1]))

        def open(self, case):
            return Opened(1.0, repeat=1) if self.seconds else Ending(FAILED, "it crashed")

        def take_sample(self, case, turn):
            return Sampled(self.seconds, calls=1)

    after = sentinels.vouched(LocalRunner(host_of(Worker)), keys, ARMS)
    return "".join(key.imported for key in after[cases[-1]].values()), timed


def test_they_are_middling_programs_of_different_libraries_and_run_only_where_the_import_differs():
    imports, timed = vouched("xxyy", lambda *_: 1.0)
    assert (imports, timed) == ("xxxx", {(arm, case) for arm in "bc" for case in "024"})


@pytest.mark.parametrize("at_c", [1.2, 0.8, None])
def test_one_that_moves_or_fails_ends_the_trust_from_that_build_on(at_c):
    def seconds(arm, case):
        return at_c if arm == "c" and case.endswith("4") else 1.0

    assert vouched("xwyy", seconds)[0] == "xxyy"


def test_a_later_import_is_vouched_for_against_its_own_neighbour():
    assert vouched("xyzx", lambda arm, _: 2.0 if arm in "bc" else 1.0)[0] == "xyyx"


def test_noise_vouches_for_nothing():
    chance = random.Random(0)
    assert vouched("xxyy", lambda *_: chance.lognormvariate(0, 1))[0] == "xxyy"


def test_a_few_cases_are_simply_timed_again():
    assert vouched("xxyy", lambda *_: 1.0, count=5) == ("xxyy", set())
