import base64
import csv
import functools
import gzip
import html
import json
import re

import pytest

from kbench import units
from kbench.commands.asv.publish import write
from kbench.errors import KbenchError
from kbench.history import collecting, counts, kernels
from kbench.history.store import reading
from kbench.model import roofline
from tests.kbench.report.store import BASELINE, MARKUP, NATIVE, RATIO, ROOT, TIME, Store, discover
from tests.kbench.stand_in import project_of

ELEMENTS = 2048 * 4096
BYTES_MOVED = 4 * ELEMENTS + 4 * 2048
FORMULA = '=HYPERLINK("x");=1+1'
LIMITS = {
    (roofline.BANDWIDTH[0],): 0.05,
    (roofline.BANDWIDTH[2],): 0.025,
    (roofline.FLOAT32[0],): 10.0,
    (roofline.FLOAT32[2],): 5.0,
    (roofline.BFLOAT16[0],): 20.0,
}
read_counts = counts.read
todays_facts = functools.cache(
    lambda: read_counts(project_of(benchmark_dir=str(ROOT / "benchmarks")))
)


@pytest.fixture(autouse=True)
def import_the_suite_once(monkeypatch):
    monkeypatch.setattr(counts, "read", lambda _: todays_facts())


def publish(store):
    markup = write(store.project).report.read_text()
    with (store.html / "results.csv").open(newline="", encoding="utf-8-sig") as file:
        return markup, list(csv.DictReader(file))


def text_of(markup):
    body = markup.partition('<main aria-busy="true">')[2].partition("</main>")[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def data_of(markup):
    return json.loads(re.search(r'application/json">(.*?)</script>', markup)[1])


def kernel_of(store):
    (kernel,) = kernels.kernels(environments(store)[0])
    return kernel


def environments(store):
    commits = collecting.commits_of(store.project.checkout, store.project.first_branch())
    return collecting.collect(
        store.project, reading.load(store.project), "main", commits, todays_facts().counts
    )


def test_one_commit(tmp_path):
    store = Store(tmp_path)
    store.add(0, LIMITS | {(TIME, *NATIVE): 0.001, (TIME, *BASELINE): 0.03})
    markup, rows = publish(store)
    assert "4096] native 1.00 ms 30.0 ms 30.0\xd7 0.00839 33.6 84% of 40.0 GB/s" in text_of(markup)
    assert "no other commit to compare with" in markup
    labels = [trace["name"] for trace in data_of(markup)["environments"][0]["roofline"]]
    assert "40.0 GB/s; 0.200 TFLOP/s in float32" in labels
    (row,) = (row for row in rows if row["params"] == "workload=rows_f32 implementation=native")
    assert float(row["tflop_per_s"]) == pytest.approx(ELEMENTS / 1e9)
    assert float(row["gb_per_s"]) == pytest.approx(BYTES_MOVED / 1e6)
    assert 'href="report.html"' in (store.html / "index.html").read_text()
    addresses = re.findall(r'(?:href|src)="([^"]*)"', markup.partition("<script")[0])
    assert [a for a in addresses if not re.match(r"data:|#|index\.html|results\.csv", a)] == []


def test_steps_name_their_commits_and_labels_stay_text(tmp_path):
    store = Store(tmp_path, ["Start", "@here", "Not measured", MARKUP, FORMULA])
    for i in (0, 1, 3, 4):
        store.add(i, {(TIME, *NATIVE): 0.001 if i < 3 else 0.002}, machine=f"-{MARKUP}")
    store.add(4, {(TIME, *NATIVE): None}, jax="0.12.1")
    markup, rows = publish(store)
    text = text_of(markup)
    assert f"{store.commits[3][:8]} {MARKUP}" in text
    assert f"at any of the 2 commits since {store.commits[1][:8]}." in text
    assert "slower 2.00 medians 1.00 ms 2.00 ms" in text
    assert f"1 case failing in argmax Since {store.commits[4][:8]} {FORMULA}" in text
    assert "<img src=x" not in markup
    assert {row["subject"] for row in rows} == {"Start", "'@here", MARKUP, f"'{FORMULA}"}
    outcomes = {(row["machine"], row["status"]) for row in rows}
    assert outcomes == {(f"'-{MARKUP}", "ok"), ("desk", "failed")}


@pytest.mark.parametrize("change", ["values", "code"])
def test_a_changed_workload_never_gets_todays_counts(tmp_path, change):
    store = Store(tmp_path)
    as_it_ran = store.benchmarks[TIME]
    if change == "values":
        as_it_ran["params"][0] = ["'rows_f32@000000'"]
    else:
        as_it_ran["version"] = "1.older"
    store.save_benchmarks()
    store.add(0, {(TIME, *NATIVE): 0.001})
    markup, (row,) = publish(store)
    assert (row["value"], row["tflop_per_s"], row["gb_per_s"]) == ("0.001", "", "")
    assert "has no rates: it has changed since it ran" in markup


def test_a_removed_workloads_results_are_not_failures(tmp_path):
    store = Store(tmp_path)
    store.benchmarks[TIME]["params"][0] = ["'rows_f32@000000'"]
    store.add(0, {(TIME, *NATIVE): 0.001})
    assert environments(store)[0].series == {}


def test_every_kernel_series_has_a_count_and_every_roof_a_benchmark():
    wanted = {
        (name, benchmark["version"], workload)
        for name, benchmark in discover().items()
        if benchmark["param_names"] == ["workload", "implementation"]
        and name.endswith((".time_to_completion", ".time_on_device"))
        for workload in benchmark["params"][0]
    }
    assert wanted == set(todays_facts().counts)
    assert set(roofline.LIMITS) == {name for name in discover() if "limits." in name}


@pytest.mark.slow
def test_a_suite_that_does_not_import_costs_only_the_rates(tmp_path, monkeypatch):
    store = Store(tmp_path)
    store.add(0, {(TIME, *NATIVE): 0.001})
    (tmp_path / "suite").mkdir()
    (tmp_path / "suite/kernels.py").write_text("raise ValueError('a bad entry')")
    monkeypatch.setattr(
        counts, "read", lambda _: read_counts(project_of(benchmark_dir=tmp_path / "suite"))
    )
    text = text_of(publish(store)[0])
    assert "no rates, because the suite does not import: ValueError: a bad entry" in text
    assert "rows_f32 native 1.00 ms" in text


def test_a_row_is_its_two_times_and_never_falls_to_another_implementation(tmp_path):
    store, xla = Store(tmp_path), {(TIME, "rows_f32", "xla"): 3.0, (TIME, *BASELINE): 4.0}
    store.add(0, xla | {(TIME, *NATIVE): 1.0, (RATIO, *NATIVE): 0.2})
    assert kernel_of(store).reading.speed_up == 4
    store.add(1, xla)
    stale = f"not measured since {store.commits[0][:8]} x: float32[2048, 4096] native 1.00 s"
    assert stale in text_of(publish(store)[0])
    store.add(2, xla | {(TIME, *NATIVE): None})
    assert "native failed 4.00 s" in text_of(publish(store)[0])


def test_rates_and_shares_come_from_raw_times_and_the_limits_of_their_own_run(tmp_path):
    store = Store(tmp_path)
    for run, load in enumerate((1, 2), 1):
        path = store.add(run, LIMITS | {(TIME, *NATIVE): 0.001})
        stored = json.loads(path.read_text())
        stored["result_columns"] = [*stored["result_columns"][:4], "stats_record"]
        for row in stored["results"].values():
            row[4:] = [[{"run": run, "group": "", "raw": load * value} for value in row[0]]]
        path.write_text(json.dumps(stored))
    (environment,) = environments(store)
    (kernel,) = kernels.kernels(environment)
    assert kernel.reading.point.gbps == pytest.approx(BYTES_MOVED / 2e6)
    share, _ = kernel.reading.share_of_roof
    assert share == pytest.approx(0.84, abs=0.01)


def test_an_accelerators_rates_come_from_its_own_time(tmp_path):
    store, case = Store(tmp_path), ("rows_f32", "mosaic_gpu")
    values = {(TIME, *case): 0.004, (TIME.replace("to_completion", "on_device"), *case): 0.001}
    store.add(0, values, KBENCH_DEVICE="gpu")
    (kernel,) = kernels.kernels(environments(store)[0])
    assert kernel.reading.point.gbps == pytest.approx(BYTES_MOVED / 1e6)


def test_environments_have_distinct_names_and_their_own_roofs(tmp_path):
    store = Store(tmp_path)
    store.add(0, LIMITS)
    store.add(1, {(TIME, *NATIVE): 1.0}, XLA_FLAGS="--fast", KBENCH_SETTINGS="12345678")
    flagged, plain = environments(store)
    assert plain.name == "desk · cpu · JAX 0.10.2"
    assert flagged.name == f"{plain.name} · XLA_FLAGS=--fast"
    assert (kernels.roofs(plain), kernels.roofs(flagged)) == (roofline.Roofs(40, 0.2, 0.2), None)


@pytest.mark.slow
def test_results_of_a_lost_commit_are_named(tmp_path):
    store = Store(tmp_path)
    store.commits[0] = "f" * 40
    store.add(0, {(TIME, *NATIVE): 1.0})
    store.add(1, {(TIME, *NATIVE): 1.0})
    assert "commits that are not on HEAD: ffffffff" in publish(store)[0]


def test_only_lost_commits_is_one_line(tmp_path):
    store = Store(tmp_path)
    store.commits[0] = "f" * 40
    store.add(0, {(TIME, *NATIVE): 1.0})
    with pytest.raises(KbenchError, match="no result is of a commit on HEAD"):
        publish(store)


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [(1.234e-5, "seconds", "12.3 µs"), (0, "bytes", "0 B"), (0.99999, "ratio", "1.00")],
)
def test_quantities(value, unit, text):
    assert units.quantity(value, unit) == text


def test_a_commit_that_does_not_build_is_a_gap(tmp_path):
    store, sound = Store(tmp_path), {(TIME, *NATIVE): 0.001, (TIME, *BASELINE): 0.004}
    # As 18a9f2b stored it: every case failed, those that the machine cannot run too.
    never = [("rows_f32", "mosaic_tpu"), ("rows_bf16", "native")]
    store.add(0, sound)
    store.add(1, {(TIME, *case): None for case in (NATIVE, BASELINE, *never)}, built=False)
    markup, _ = publish(store)
    assert text_of(markup).startswith(f"{store.commits[1][:8]} does not build.")
    store.add(2, sound)
    markup, _ = publish(store)
    assert text_of(markup).startswith(f"Not judged: at {store.commits[2][:8]}, too few unpaired")
    assert "Second does not build on desk" in text_of(markup)
    (kernel,) = kernels.kernels(environments(store)[0])
    assert (kernel.implementation, kernel.reading.speed_up) == ("native", 4)
    (subject,) = data_of(markup)["subjects"].values()
    results = json.loads(gzip.decompress(base64.b64decode(subject["results"])))
    columns = results["0"]["time_to_completion"]["native"]["columns"]
    assert columns["value"] == [0.001, "unbuilt", 0.001]


def test_one_slowdown_is_one_entry_and_a_faster_baseline_is_none(tmp_path):
    store, default = Store(tmp_path, ["A commit"] * 9), ("rows_f32", "default")
    for i in range(9):
        ours, theirs = 1 + (i >= 6), 8 if i < 3 else 4
        times = {(TIME, *NATIVE): ours, (TIME, *default): ours, (TIME, *BASELINE): theirs}
        store.add(i, times | {(RATIO, *NATIVE): ours / theirs})
    markup, _ = publish(store)
    assert text_of(markup).startswith("1 slowdown: argmax 2.00\xd7 slower.")
    assert f"{store.commits[6][:8]} A commit Cause no cause is stored 1 case " in text_of(markup)
    for page in ("index.html", "error.html"):
        assert "kernellib: 1 slowdown: argmax" in (store.html / page).read_text()


def test_a_link_to_asvs_graph_leaves_the_other_labels_free(tmp_path):
    store = Store(tmp_path)
    store.add(0, {(TIME, *NATIVE): 1.0})
    assert re.findall(r"[?&]([\w-]+)=", kernel_of(store).series.address) == [
        "machine",
        "p-workload",
    ]
