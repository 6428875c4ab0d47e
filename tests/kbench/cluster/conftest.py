import contextlib
import os

import pytest


@pytest.fixture
def two_cores():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("two workers need two cores")


@pytest.fixture
def cluster(toy, tmp_path, two_cores):
    """A scheduler with no worker yet."""
    from tests.kbench.cluster.processes import Cluster

    with contextlib.closing(Cluster(tmp_path / "cluster", toy.environ())) as started:
        started.start()
        yield started
