"""The search of `asv find`."""

import pytest
from asv.util import UserError

from kbench.commands.asv.find import bisect


def search(values, sign=1):
    return bisect(lambda at: {} if values[at] is None else {"case": values[at]}, len(values), sign)


@pytest.mark.parametrize("step", range(1, 12))
def test_it_finds_the_step_in_either_direction(step):
    assert search([1] * step + [2] * (12 - step)) == (step - 1, step)
    assert search([2] * step + [1] * (12 - step), sign=-1) == (step - 1, step)


def test_it_steps_round_commits_that_fail():
    assert search([None, 1, 1, None, None, 1, 2, 2, None]) == (5, 6)
    assert search([1, 1, None, None, 2]) == (1, 4)
    with pytest.raises(UserError, match="Too many commits failed"):
        search([None, 1, None])
