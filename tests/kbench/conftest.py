import random

import pytest

from kbench.system import cores


@pytest.fixture(autouse=True)
def seeded_engine():
    """It draws the order of its workers, and so which of them gets which simulated noise."""
    random.seed(0)


@pytest.fixture
def two_cores():
    if cores.usable() < 2:
        pytest.skip("it needs two cores")


@pytest.fixture
def scratch(tmp_path, tmp_path_factory):
    from tests.kbench.scratch import Scratch, shared_folder  # It needs asv, and most tests do not.

    return Scratch(tmp_path / "a repo", shared_folder(tmp_path_factory))


@pytest.fixture
def toy(tmp_path, tmp_path_factory):
    from tests.kbench.toy import Toy

    # One for each xdist worker, which would otherwise wait for the others' runs.
    (shared := tmp_path_factory.getbasetemp() / "toy asv").mkdir(exist_ok=True)
    return Toy(tmp_path / "a toy", shared)
