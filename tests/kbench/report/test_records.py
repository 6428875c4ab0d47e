"""`kbench.results`, and the docs' recipe that plots them."""

import json

import pytest

import kbench as package
from kbench.errors import KbenchError
from tests.kbench.report import trial
from tests.kbench.report.store import TIME
from tests.kernellib.test_recipes import code_blocks


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return trial.troubles(tmp_path_factory.mktemp("records"))


def test_the_recipe_plots_every_block(store, monkeypatch):
    monkeypatch.chdir(store.config.parent)
    (recipe,) = code_blocks("notebooks.md")
    exec(recipe, names := {})
    (line,) = (trace for trace in names["figure"].data if "native" in trace.name)
    assert list(line.x) == [commit[:8] for commit in store.commits[:2] for _ in range(2)]
    assert sorted(line.y) == pytest.approx([0.00099] * 2 + [0.00101] * 2)
    assert (len(recipe.splitlines()), (store.config.parent / "times.html").exists()) == (10, True)


def test_a_folder_of_results_alone_gives_the_same_values(store):
    def values(path):
        ours = (each for each in package.results(path) if each["benchmark"] == TIME)
        native = (each for each in ours if each["param_implementation"] == "native")
        return [(each["commit"], each["status"], each["block"], each["cause"]) for each in native]

    assert values(store.results) == values(store.config)
    assert values(store.results)[3:6] == [
        (store.commits[1], "ok", 1, ""),
        (store.commits[2], "unbuilt", None, "does not build: no compiler"),
        (store.commits[3], "failed", None, "ValueError: wrong"),
    ]


def test_the_json_of_a_command_is_flat(store, kbench, tmp_path):
    kbench(store, "regressions", "--json", str(tmp_path / "open.json"))
    failed, lost = package.results(tmp_path / "open.json")
    assert (failed["section"], failed["param_implementation"]) == ("failed", "native")
    assert not any(isinstance(value, list | dict) for value in lost.values())
    result = {"workload": "a", "seconds": {"ours": 2}, "samples": {"ours": [1, 3]}}
    (tmp_path / "peers.json").write_text(json.dumps({"version": 1, "results": [result]}))
    rounds = package.results(tmp_path / "peers.json")
    assert [(each["seconds_ours"], each["round_value"]) for each in rounds] == [(2, 1), (2, 3)]


@pytest.mark.parametrize(
    ("name", "cause"), [("none", "there is no"), (".", "no asv.conf"), ("a.json", "is neither")]
)
def test_a_path_without_results_is_refused(tmp_path, name, cause):
    (tmp_path / "a.json").write_text('{"version": 1}')
    with pytest.raises(KbenchError, match=cause):
        package.results(tmp_path / name)
