import random

import pytest


@pytest.fixture(autouse=True)
def seeded_engine():
    """It draws the order of its workers, and so which of them gets which simulated noise."""
    random.seed(0)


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
