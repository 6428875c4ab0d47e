"""The time left stays near the truth, though the guesses are far off for some classes."""

import pytest

from kbench.measure.runner import LocalRunner, Task
from kbench.model.cases import Case
from kbench.report.forecast import Forecast
from tests.kbench.report.store import discover
from tests.kbench.stand_in import host_of


def test_classes_that_come_last_and_are_slow_are_foreseen():
    cases = [
        case
        for name, benchmark in sorted(discover().items())
        if name.endswith("time_to_completion")
        for case in Case.all_of(benchmark)
    ]
    seconds = {case: 10.0 if case.benchmark.startswith("sparse.") else 1.0 for case in cases}
    forecast, done = Forecast(dict.fromkeys(cases, 1.0)), 0.0
    for task in LocalRunner(host_of(None)).in_order([Task(list, [case]) for case in cases]):
        (case,) = task.cases
        forecast.add({case: seconds[case]})
        done += seconds[case] / sum(seconds.values())
        if done > 0.25:
            assert forecast.share_done() == pytest.approx(done, rel=0.1)
    assert forecast.share_done() == 1
