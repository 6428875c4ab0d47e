"""Causes are stored as data, and group as the worded ones of formats 2 and 3 do."""

import json
import re

import pytest

from kbench.history.store.columns import StoredCause, statistics_of
from kbench.model.causes import (
    Cause,
    EditedFile,
    ExtraOperation,
    LostDonation,
    LostJit,
    MoreCalls,
    MoreTemporaries,
    OtherEnvironment,
    OtherImplementation,
    OtherNativeCode,
    OtherOperations,
    Retrace,
    SlowerFunction,
    SlowerHandler,
)
from kbench.model.worded_causes import Worded
from kbench.project.settings import Settings
from tests.kbench.report.store import paired

SORT, COPIES = (
    ExtraOperation("sort", "f32[8]", 1, "a.py:3"),
    ExtraOperation("copy", "f32[2]", 2, ""),
)
EXAMPLES = [
    OtherImplementation("rope", "native", "xla", "it was asked for"),
    LostJit("work", "a.py:8"),
    Retrace("scan", "a.py:6", True, 0.0, 1.0, 0.02),
    Retrace("scan", "", False, 0.0, 1.0, 0.02),
    LostDonation(4096),
    MoreTemporaries(0, 1 << 20),
    OtherOperations(False, True, (SORT, COPIES)),
    OtherOperations(True, False, (SORT, COPIES)),
    OtherNativeCode(("a.so",), (EditedFile("a.cc", "3", "1"),)),
    OtherNativeCode(("a.so",), ()),
    SlowerFunction("Op.call", "a.py:2", 0.001, 1.0, 4.0),
    MoreCalls(10, 2000, (("a.py", "f"), ("b.py", "g"))),
    OtherEnvironment((("jax", "0.10.2", "0.12.1"), ("six", "1", ""))),
    Worded("python", "more"),
]
# No worded cause is one of these.
GAINS = {
    LostJit("f", "a.py:8", is_a_gain=True): "has gained a jit",
    Retrace("f", "a.py:6", False, 0.0, 1.0, 0.02, is_a_gain=True): "no longer traced .* 1 -> 0",
    LostDonation(4096, is_a_gain=True): "a donation is gained",
    MoreTemporaries(0, 2000, is_a_gain=True): "shrank from 2.00 kB to 0 B",
    SlowerHandler("toy_sum", 0.001, 0.003, is_a_gain=True): "from 3.00 ms to 1.00 ms",
    SlowerFunction("f", "a.py:2", 0.001, 1.0, 4.0, is_a_gain=True): "saved 1.00 ms.* 4 -> 1 call",
    MoreCalls(10, 2000, (("a.py", "f"),), is_a_gain=True): "fell from 2,000 to 10",
}


@pytest.mark.parametrize("cause", GAINS, ids=GAINS.get)
def test_the_cause_of_a_speed_up_reads_from_the_earlier_commit_to_the_later(cause):
    stats = json.loads(json.dumps(statistics_of(paired(1.0, causes=[cause]), Settings())))
    assert re.search(GAINS[cause], StoredCause(**stats["step_causes"][0]).as_cause().text)


def test_every_kind_of_cause_has_an_example():
    assert set(map(type, [*EXAMPLES, *GAINS])) == set(Cause.__subclasses__())


@pytest.mark.parametrize("cause", EXAMPLES, ids=lambda cause: cause.text[:30])
def test_a_stored_cause_comes_back_whole_and_its_text_alone_groups_alike(cause):
    stats = json.loads(json.dumps(statistics_of(paired(1.0, causes=[cause]), Settings())))
    (stored,) = stats["step_causes"]
    assert StoredCause(**stored).as_cause() == cause
    worded = StoredCause(stored["kind"], stored["text"]).as_cause()
    assert (worded.remarks(), worded.comes_first) == (cause.remarks(), cause.comes_first)
