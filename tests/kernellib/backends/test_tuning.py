import json

import jax
import numpy as np
import pytest

import kernellib as kl
from kernellib.backends import tuning
from kernellib.backends.explain import _kernel_equations
from tests.kernellib.cases import CASES

X = np.arange(24, dtype=np.float32).reshape(4, 6)


def rows(x, **options):
    return kl.argmax(x, 1, **options)


def taken(function=rows, x=X):
    return kl.explain(lambda x: function(x), x)[0].implementation


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path))
    kl.store_tuning(rows, X, implementation="xla")
    (path,) = tmp_path.iterdir()
    return path


def test_the_default_follows_the_table_for_that_call_alone(table):
    (choice,) = kl.explain(rows, X)
    assert (choice.implementation, str(table) in choice.reason) == ("xla", True)
    assert "kernellib_" not in jax.jit(lambda x: rows(x)).lower(X).as_text()
    assert taken(x=X[:3]) == taken(x=X.astype(np.int32)) == "native"
    assert taken(lambda x: kl.argmin(x, 1)) == "native"
    assert taken(lambda x: rows(x, implementation="native")) == "native"
    assert kl.explain(rows, X, platform="tpu")[0].implementation == "mosaic_tpu"


def test_entries_are_kept_beside_each_other_and_can_be_removed(table, monkeypatch):
    kl.store_tuning(rows, X[:3], implementation="xla")
    kl.store_tuning(rows, X, implementation=None)
    assert (taken(), taken(x=X[:3])) == ("native", "xla")
    monkeypatch.setenv(tuning.VARIABLE, "off")
    assert taken(x=X[:3]) == "native"


def entry(**changes):
    def change(text):
        table = json.loads(text)
        next(iter(table["entries"].values())).update(changes)
        return json.dumps(table)

    return change


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: "[" * 10**5,
        lambda text: "7",
        lambda text: text.replace('"version": 1', '"version": 2'),
        entry(kernels="of other code"),
        entry(implementation="../os"),
        entry(implementation=["xla"]),
        entry(implementation="mosaic_tpu"),
        entry(tiles=3),
    ],
)
def test_a_stale_or_damaged_table_changes_nothing(table, damage):
    table.write_text(damage(table.read_text()))
    assert kl.explain(rows, X) == [kl.Choice("argmax", "native", "the tuned kernel for cpu")]


def test_a_tables_tiles_reach_the_kernel_and_bad_ones_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path))
    monkeypatch.setattr(tuning, "_device", lambda platform: "TPU v5 lite")
    x = jax.ShapeDtypeStruct((1024, 1024), np.float32)
    (equation,) = _kernel_equations(jax.make_jaxpr(rows)(x).jaxpr)

    def lowered(tiles=None, **options):
        choice = tiles and {"implementation": "mosaic_tpu", "tiles": tiles}
        tuning.store(equation.params["call"].op, [x], "tpu", choice, tmp_path)
        traced = jax.jit(lambda x: rows(x, **options)).trace(x)
        return len(traced.lower(lowering_platforms=("tpu",)).as_text()), choice_of()

    def choice_of():
        return kl.explain(lambda x: rows(x), x, platform="tpu")[0].reason

    assert "with tiles {'elements': 65536}" in lowered({"elements": 2**16})[1]
    assert lowered({"nonesuch": 1})[1] == lowered()[1] == "the tuned kernel for tpu"


@pytest.mark.parametrize("name", CASES)
def test_a_key_holds_no_address(name):
    text = str(jax.make_jaxpr(CASES[name].function(None))(*CASES[name].args))
    assert "op=" in text
    assert " at 0x" not in text
