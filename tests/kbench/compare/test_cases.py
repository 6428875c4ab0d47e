import pytest

from kbench.measure.comparison import left_out
from kbench.project.selection import Selection
from tests.kbench.stand_in import project_of

KERNEL = {
    "name": "Kernel.time_call",
    "params": [["'xla'", "'baseline'", "'ragged_dot'"]],
    "param_names": ["implementation"],
    "type": "time",
    "unit": "seconds",
    "implementation_platforms": {"xla": None},
}


@pytest.mark.parametrize(
    ("patterns", "measured"),
    [
        ([], ["xla"]),
        (["Kernel"], ["xla"]),
        (["xla|baseline"], ["xla", "baseline"]),
        (["Kernel.time_call('baseline')"], ["baseline"]),
    ],
)
def test_a_baseline_is_measured_only_when_it_is_named(patterns, measured):
    cases = Selection(project_of(), [KERNEL], patterns).cases()
    compared = (case for case in cases if not left_out(case, "cpu", patterns))
    assert [case.plain_params()["implementation"] for case in compared] == measured
