"""How many sets a case gets, and what its results record."""

import dataclasses

import pytest

from kbench.measure.plans import Plan
from kbench.model.results import METHOD, UNPAIRED, Record, Result
from kbench.stats import levels
from tests.kbench.measure.simulation import arm, measure, timed

OLD, NEW = arm("old"), arm("new")


@pytest.mark.parametrize(
    ("rounds", "quick", "blocks"), [(1, False, 2), (2, False, 2), (30, False, 30), (5, True, 1)]
)
def test_rounds_is_the_least_number_of_blocks_of_its_own_case(rounds, quick, blocks):
    case, other = timed(rounds=rounds), timed("other", rounds=2)
    found = measure([Plan(x, [OLD, NEW]) for x in (case, other)], lambda *_: 1.0, quick=quick)
    assert [len(found[x][NEW].samples) for x in (case, other)] == [blocks, min(blocks, 2)]


def test_a_result_records_the_calls_of_a_process_and_a_copy_keeps_them():
    case, same = timed(), arm("same", build="old")
    first = measure([Plan(case, [OLD])], lambda *_: 1.0)[case][OLD]
    copied = measure([Plan(case, [OLD, same], control=OLD, stored={OLD: first})], None)[case][same]
    assert (first.record.calls, copied.record.calls) == (400, 400)


@pytest.mark.parametrize(("count", "samples"), [(5, [5, 5, 5]), (7, [7, 7])])
def test_samples_are_appended_only_to_a_count_that_still_holds(count, samples):
    case = dataclasses.replace(timed(), about={"type": "track", "unit": "bytes"})
    stored = {NEW: Result(5, [5, 5], record=Record(0, "group"))}
    found = measure([Plan(case, [NEW], stored=stored)], lambda *_: count)
    assert found[case][NEW].samples == samples


@pytest.mark.parametrize(("origin", "breaks"), [(UNPAIRED, [6]), ("", [])])
def test_a_new_method_is_a_break_for_unpaired_times_and_none_for_counts(origin, breaks):
    old, new = Record(0, "a", origin, METHOD - 1), Record(1, "b", origin)
    readings = [(1, old)] * 6 + [(2, new)] * 6
    assert levels.breaks(readings) == breaks
    assert sum(len(x) - 1 for x in levels.stretches(readings, 0.1)) == 1 - len(breaks)
