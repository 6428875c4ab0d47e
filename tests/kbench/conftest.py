import pytest


@pytest.fixture
def scratch(tmp_path, tmp_path_factory):
    from tests.kbench.scratch import Scratch, shared_folder  # It needs asv, and most tests do not.

    return Scratch(tmp_path / "a repo", shared_folder(tmp_path_factory))
