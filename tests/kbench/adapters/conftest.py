import contextlib

import pytest


@pytest.fixture
def project(tmp_path):
    from tests.kbench.adapters.adapted_project import AdaptedProject  # It needs asv.

    with contextlib.chdir(tmp_path):
        yield AdaptedProject(tmp_path)
