import os
import subprocess
import sys

import numpy as np

from kbench.worker.values import digest
from tests.kbench.scratch import ROOT

AWKWARD = """
import functools, pathlib
from kbench.worker.values import digest
class Ring:
    def __init__(self): self.next, self.names = self, {"a", "b", "c", "d"}
class Shy:
    def __repr__(self): raise RuntimeError
values = [Ring(), object(), lambda: (lambda: 1), functools.partial(Ring), pathlib.Path.cwd() / "a"]
print(digest({"values": values, "shy": Shy()}, "values0-shy0"))
"""


def test_a_digest_is_alike_in_every_process_and_folder(tmp_path):
    def printed(seed, folder):
        variables = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(ROOT)}
        return subprocess.check_output([sys.executable, "-c", AWKWARD], cwd=folder, env=variables)

    assert printed("1", tmp_path) == printed("2", tmp_path.parent)


def test_different_values_have_different_digests():
    def scaled(factor):
        return lambda x: factor * x

    large = np.zeros(5000)
    values = [(1, 2), [1, 2], (2, 1), {"a": 1}, {"a": 2}, large, np.eye(5000, 1, -2500)[:, 0]]
    values += [np.float32, np.float64, scaled(1), scaled(2), lambda x: x + 1, lambda x: x - 1, 3]
    assert len({digest({"x": value}, "x0") for value in values} - {""}) == len(values)


def test_an_id_that_states_the_values_needs_none():
    assert digest({"size": -3, "kind": "a-b", "flag": None}, "a-b-None--3") == ""
