"""What the verdict on stored results lists, and what it leaves unjudged."""

import json

import pytest

from tests.kbench.report.store import NATIVE, TIME, Store, paired

LIMIT = "limits.Xla.time_read_to_completion"


def verdict(store, kbench, *words):
    path = store.config.with_name("verdict.json")
    status = kbench(store, "regressions", *words, "--json", str(path)).status
    return status, [each["reason"] for each in json.loads(path.read_text())["not_judged"]]


def history(folder, *results):
    store = Store(folder, [f"Commit {number}" for number in range(4)])
    for index, result in enumerate(results):
        store.add_results(index, {store.case(TIME, *NATIVE): result})
    return store


@pytest.mark.parametrize(
    ("ratio", "error", "expected"),
    [
        (1.01, 0.01, (0, [])),
        (1.06, 0.02, (0, [])),  # It is unsure, but 20% is ruled out.
        (1.06, 0.08, (3, ["unsure"])),
        (1.27, 0.08, (3, ["unsure"])),
        (1.27, 0.01, (1, [])),
    ],
)
def test_a_noisy_case_passes_only_if_a_large_slowdown_is_ruled_out(
    tmp_path, kbench, ratio, error, expected
):
    store = history(tmp_path, paired(1.0, error=error), paired(ratio, error=error))
    assert verdict(store, kbench) == expected


def test_a_later_result_settles_an_unsure_one(tmp_path, kbench):
    store = history(tmp_path, paired(1.0), paired(1.2, error=0.2), paired(1.01))
    assert verdict(store, kbench, "HEAD~3..HEAD~2") == (0, [])


def test_a_break_is_not_judged_unless_the_range_leaves_it_out(tmp_path, kbench):
    results = paired(1.0), paired(2.0, origin="two"), paired(2.01, origin="two")
    store = history(tmp_path, *results)
    assert verdict(store, kbench) == (3, ["break"])
    assert verdict(store, kbench, "HEAD~2..HEAD~1") == (0, [])
    assert verdict(store, kbench, "HEAD~2..HEAD") == (3, ["unmeasured"])
    kbench(store, "report")
    assert 'id="verdict" class="unjudged"' in (store.html / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "attributes", "status"),
    [
        ("limits.time_work", {}, 1),
        ("suite.Mine.track_ratio_to_baseline", {"type": "track", "unit": "ratio"}, 1),
        ("machine.Xla.time_read", {"harness": {"is_limit": True}}, 0),
    ],
)
def test_a_benchmark_is_a_limit_or_a_quotient_by_its_attributes(
    tmp_path, kbench, name, attributes, status
):
    store = history(tmp_path, paired(1.0), paired(1.0))
    ordinary = {key: x for key, x in store.benchmarks[LIMIT].items() if key != "harness"}
    store.benchmarks[name] = ordinary | {"name": name} | attributes
    store.save_benchmarks()
    for index in (0, 1):
        store.add_results(index, {store.case(name): paired(1.0 + index)})
    assert verdict(store, kbench) == (status, [])
