"""Each view of the report shows what its address asks for, or says that it is missing."""

import itertools
import math
import random
import re
import urllib.parse

import pytest

from kbench import units
from kbench.model.changes import Change
from kbench.report import changes
from kbench.stats.design import HISTORY
from kbench.stats.estimates import of_stored
from tests.kbench.report import browser, trial
from tests.kbench.report.browser import OVERFLOWS, history_of, settled
from tests.kbench.report.store import ARGMAX, NATIVE, TIME, Store, paired
from tests.kbench.report.trial import ARGMAX_AT, DESK, ONE_THREAD, ROPE_AT, SOURCE
from tests.kbench.report.views import go, published, rows, text, ticks
from tests.kbench.scratch import git

pytestmark = [pytest.mark.slow, pytest.mark.browser, pytest.mark.xdist_group("views")]

ROWS, BHSD = f"{ARGMAX}(rows_f32)", "kernels.rope.Rope(bhsd_f32)"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return published(trial.history(tmp_path_factory.mktemp("trial")))


def entry(page, store, index):
    return page.locator(".entry", has=page.locator("dd", has_text=store.commits[index][:8]))


@pytest.mark.parametrize("view", ["overview", "compare"])
def test_a_link_compares_two_environments_at_one_commit(page, store, view):
    go(page, store, view=view).locator(".versus a:visible, a.versus:visible").first.click()
    newest = f"{store.commits[19][:8]} Commit 20 on"
    assert text(page, ".sides") == f"A {newest} {DESK} B {newest} {ONE_THREAD}"
    (row,) = rows(page.locator(".changed"))
    assert row[:3] == ["rope bhsd_f32: to completion native = default", "no verdict", "1.15"]


def test_a_link_gives_its_pair_or_names_what_is_missing(page, store):
    a, b = store.commits[0], store.commits[ARGMAX_AT]
    go(page, store, view="compare", a=a[:7].upper(), b=b.upper())
    assert text(page, ".sides").endswith(f"git diff {a[:8]} {b[:8]}")
    shared = next(x for x in "0123456789abcdef" if sum(c[0] == x for c in store.commits) > 1)
    for asked, said in (
        ({"b": store.unmeasured}, f"no results for the commit {store.unmeasured[:12]} on {DESK}."),
        ({"a": "nonsense", "b": b}, "no results for the commit nonsense"),
        ({"a": a, "b": b, "env": ONE_THREAD}, f"commit {a[:12]} on {ONE_THREAD}."),
        ({"b": a, "env_b": ONE_THREAD}, f"commit {a[:12]} on {ONE_THREAD}."),
        ({"env": "laptop"}, "No environment is named “laptop”."),
        ({"b": shared, "env": DESK}, "is the start of"),
    ):
        go(page, store, view="compare", **asked)
        assert said in text(page, "#compare .missing")
        assert not page.locator("#compare table:visible").count()
        assert dict(urllib.parse.parse_qsl(page.url.partition("#")[2])).items() >= asked.items()
    assert "no view named “graphs”" in text(go(page, store, view="graphs"), "main")


def test_the_oldest_commit_has_no_earlier_one(page, store):
    go(page, store, view="workload", name=ROWS)
    page.locator(".latest").get_by_role("link", name=store.commits[0][:8]).click()
    assert text(page, "#compare .missing") == f"No earlier commit was measured on {DESK}."
    assert not page.locator("#compare table:visible").count()


def test_a_workload_never_shows_another_series_or_environment(page, store):
    go(page, store, view="workload", name=ROWS, series="time_compile")
    page.locator("#workload [name=env]").select_option(ONE_THREAD)
    said = f"argmax rows_f32: compile time is not measured here, on {ONE_THREAD}."
    assert text(page, "#workload .missing") == said
    for asked, said in (
        ({"name": ROWS, "series": "constructor"}, "“constructor” is not measured here"),
        ({"name": ROWS, "env": "laptop"}, "No environment is named “laptop”."),
        ({"name": "__proto__"}, "No workload is named “__proto__”."),
    ):
        assert said in text(go(page, store, view="workload", **asked), "#workload .missing")
        assert not page.locator("#workload :is(table, .plot):visible").count()


@pytest.mark.parametrize(
    ("label", "value"),
    [("compile time", "80.0 ms"), ("bytes that the call needs", "4.10 kB"), ("GB/s", "28.0 GB/s")],
)
def test_the_tables_hold_the_chosen_series(page, store, label, value):
    go(page, store, view="workload", name=ROWS).get_by_label("Series").select_option(label=label)
    assert text(page, ".latest h3") == f"Latest: {label}"
    assert text(page, ".history summary").startswith(f"History: {label}")
    for table in (page.locator(".latest"), history_of(page)):
        assert value in [row[2] for row in rows(table)]
    assert "1.20 ms" not in page.locator("#workload").inner_text()


def test_an_entry_leads_with_the_op_and_its_worst_run_time(page, store):
    go(page, store)
    assert text(page, "#verdict h2") == "2 slowdowns: rope 4.00\xd7 slower, argmax 1.20\xd7 slower."
    assert page.locator(".entry").count() == 2
    assert entry(page, store, ROPE_AT).locator(".part").count() == 2, "one for each environment"
    lines = " ".join(entry(page, store, ARGMAX_AT).inner_text().split())
    assert re.match(
        r"argmax 1.20\xd7 slower \(99.75% interval 1.1\d-1.2\d\) "
        r"rows_f32, native = default, to completion: "
        rf"1.00 ms → 1.20 ms rope 1.12\xd7 .* Cause {SOURCE}:41: added sort, multiply "
        r"Compile time: 1 case\. .* 4.00\xd7 slower .* Memory: 1 case\. .* up from 0 .* 5 cases",
        lines,
    )
    assert "∞" not in page.locator("#overview").text_content()


def test_overview_compare_and_terminal_give_the_same_figures(page, store, kbench):
    cases = entry(go(page, store), store, ARGMAX_AT).locator(".cases")
    cases.locator("summary").click()
    listed = [row[1:] for row in rows(cases)][:5]
    assert text(page, ".entry:has-text('argmax') .part >> nth=0").startswith(f"On {DESK},")
    cases.get_by_role("link", name="Compare").first.click()
    assert [row[1:] for row in rows(settled(page).locator(".changed"))] == listed
    printed = " ".join(kbench(store, "regressions").out.split())
    assert [row for row in listed if " ".join(row) not in printed] == []
    assert "argmax 1.20\xd7 slower" in printed.partition(SOURCE)[0]


def test_any_pair_gets_the_figures_that_python_gives(tmp_path, page):
    """Results of one run, of runs joined by controls, and a shared one."""
    store, rng, results = Store(tmp_path, ["A commit"] * 7), random.Random(1), []
    for i, control in enumerate(["", "", "g1", "g1", "g3", "g4"]):
        links = {"": 0, "g1": 1, "g3": 2, "g4": 3}[control]
        errors = {"error": 0.01 + 0.002 * i, "control_error": 0.02, "freedom": 6 + i}
        chain = {"carried": 4e-4 * links, "carried_freedom": 9 * links, "transient": 1e-4 * links}
        results.append(paired(rng.uniform(1e-3, 3e-3), f"g{i}", control=control, **errors, **chain))
    results.append(results[-1])
    case = store.case(TIME, *NATIVE)
    for index, result in enumerate(results):
        store.add_results(index, {case: result})
    published(store)
    for (i, a), (j, b) in itertools.permutations(enumerate(results), 2):
        go(page, store, view="compare", a=store.commits[i], b=store.commits[j])
        low, high = map(math.exp, HISTORY.interval(of_stored(a.value, a.record, b.value, b.record)))
        ends = {"low": 1, "high": 1, "is_shared": True} if a is b else {"low": low, "high": high}
        change = Change(case=case, before=a.value, after=b.value, ratio=b.value / a.value, **ends)
        ((_, verdict, *shown),) = rows(page.locator("#compare"))
        assert shown == list(changes.figures(change)[1:])
        is_sure = a is not b and change.factor > 1.1 and not low < 1 < high
        assert verdict.startswith(("slower", "faster")) == is_sure


def test_the_script_rounds_as_python_does(page, store):
    rng = random.Random(0)
    values = [0, 1, 1125, 1.125, 0.9995, 999.5, 0.0009995, 1234567, 2.5e-10, trial.NEARLY_A_TIE]
    values += [10 ** rng.uniform(-10, 12) for _ in range(500)]
    go(page, store)
    for unit in ("seconds", "bytes", "ratio", "collectives", "GB/s"):
        shown = page.evaluate("([all, unit]) => all.map(x => quantity(x, unit))", [values, unit])
        assert shown == [units.quantity(value, unit) for value in values]
    shown = page.evaluate("all => all.map(x => ratios(x, x / 1.3))", values)
    assert shown == [units.ratios(value, value / 1.3) for value in values]


def test_a_figure_is_rounded_once(page, store):
    go(page, store, view="workload", name=ROWS)
    history_of(page)
    shown = page.locator("main").text_content()
    assert shown.count("26.0 ms") >= 4
    assert "26.1 ms" not in shown


def test_causes_are_grouped_by_source_line_with_their_cases(page, store):
    causes = entry(go(page, store), store, ARGMAX_AT).locator(".causes")
    causes.locator("> summary").click()
    titles = causes.locator("details summary").all_inner_texts()
    assert titles[0] == f"{SOURCE}:41 added sort, multiply (2 cases)"
    assert len(titles) == 2 + len(trial.OTHER_OPERATIONS), "none is left out"
    causes.locator("details summary").first.click()
    (case, said), _ = rows(causes.locator("details").first)
    assert case == "argmax: to completion rows_f32, native = default"
    assert said.startswith("added: sort f32[2048,4096]")


def test_compare_puts_times_and_large_changes_first_and_folds_the_rest(page, store):
    go(page, store, view="compare", a=store.commits[0], b=store.commits[ARGMAX_AT])
    assert [row[1:3] for row in rows(page.locator(".changed"))] == [
        *(["slower", x] for x in ("1.20", "1.15", "1.12")),
        *(["faster", x] for x in ("0.250", "0.800")),
        ["slower", "4.00"],
        ["larger", "from 0"],
    ]
    counts = " Run time: 3 slower, 2 faster; compile time: 1 slower; memory: 1 larger."
    assert text(page, ".counts").endswith(counts)
    assert f"on {DESK}" in text(page, ".sides")
    assert not page.locator(".rest table:visible").count()
    page.locator(".rest summary").click()
    assert "rows_f16: to completion xla same" in text(page, ".rest")


def test_every_tick_has_its_unit(page, store):
    go(page, store, view="workload", name=ROWS)
    assert ticks(page) == ["1ms", "2ms", "5ms", "10ms", "20ms"]
    go(page, store, view="workload", name=ROWS, series="track_scratch_bytes")
    assert ticks(page) == ["0B", "1B"]
    go(page, store, view="workload", name=ROWS, series="GB/s")
    assert all(tick.endswith(" GB/s") for tick in ticks(page))
    go(page, store).locator(".environment > summary", has_text=ONE_THREAD).click()
    plot = ".roofline[data-environment='1']"
    page.locator(plot).scroll_into_view_if_needed()
    page.locator(f"{plot} .point").wait_for()
    assert ticks(page, plot, "x") == ["0.1 FLOP/B", "1 FLOP/B"]
    # Its one point is 50 MFLOP in 52 ms.
    assert ticks(page, plot) == ["0.0001 TFLOP/s", "0.001 TFLOP/s"]


def test_a_shared_result_a_default_and_a_wide_interval(page, store):
    go(page, store, view="workload", name=ROWS)
    baseline, native, _ = rows(page.locator(".latest"))
    assert baseline[0] == f"{store.commits[0][:8]} to {store.commits[19][:8]}, 20 commits"
    assert native[1] == "native = default"
    legend = page.locator("#workload .legendtext").all_text_contents()
    assert legend == ["baseline", "native = default", "xla"]
    assert baseline[3] == "too few samples"
    top = page.evaluate("document.querySelector('#workload .plot').layout.yaxis.range[1]")
    assert 10**top < 1.5 * trial.NEARLY_A_TIE


def test_what_is_missing_or_odd_is_explained(page, store):
    first, second, _ = go(page, store).locator(".environment").all()
    table = {row[0].split()[1]: row for row in rows(first.locator(".kernels"))}
    assert table["rows_f32"][-1] == "140% of 20.0 GB/s *"
    assert "* A kernel passes it when its data stays in cache" in first.inner_text()
    assert table["bhsd_f32"][3] == "not measured"
    assert "ram: 25.3 GB" in first.inner_text()
    assert rows(second.locator(".kernels"))[0][-1] == "limits not measured"


def test_search_knows_descriptions_shapes_and_both_spellings_of_a_dtype(page, store):
    grouped, sharded = "grouped_matmul qwen3_1", "sharded kernel rope.sharded, devices=2"
    for query, wanted in {
        "qwen3 bf16": [grouped],
        "experts": [grouped],
        "Rotary": ["rope bhsd_f32"],
        "bf16[2048,4096]": ["argmax rows_bf16"],
        "bfloat16[2048, 4096]": ["argmax rows_bf16"],
        "sharded float32": [sharded],
        "float16": ["argmax rows_f16"],
        "argmax bflo": ["argmax rows_bf16"],
    }.items():
        go(page, store, view="search").locator("#search [name=q]").fill(query)
        assert settled(page).locator(".subjects li:visible a").all_inner_texts() == wanted


def test_back_restores_the_place_and_each_view_has_its_title(page, store):
    page.set_viewport_size({"width": 1280, "height": 400})
    cases = entry(go(page, store), store, ARGMAX_AT).locator(".cases")
    cases.locator("summary").click()
    link, titles = cases.get_by_role("link", name="compile time"), [page.title()]
    link.scroll_into_view_if_needed()
    top = page.evaluate("scrollY")
    assert top > 200
    link.click()
    assert settled(page).evaluate("scrollY") == 0
    titles.append(page.title())
    for view in ("Workloads", "Compare"):
        page.locator("nav").get_by_role("link", name=view).click()
        titles.append(settled(page).title())
    assert len(set(titles)) == 4
    for title in reversed(titles[:-1]):
        page.go_back()
        assert settled(page).title() == title
    for _ in range(2):
        assert (settled(page).evaluate("scrollY"), link.is_visible()) == (top, True)
        page.reload()


def test_a_phone_shows_a_points_value_and_an_environments_name_whole(chromium, store):
    with browser.visiting(chromium, 390, 800, has_touch=True) as visit:
        page = go(visit.page, store, view="workload", name=BHSD)
        point = page.locator("#workload .scatterlayer .point").last.bounding_box()
        page.touchscreen.tap(point["x"] + point["width"] / 2, point["y"] + point["height"] / 2)
        said = f"native = default: 44.8 ms at {store.commits[19][:8]} Commit 20"
        page.locator(".readout", has_text=said).wait_for()
        label = page.locator(".hovertext").bounding_box()
        assert 0 <= label["x"] <= 390 - label["width"]
        page.locator("#workload [name=env]").tap()
        option = page.locator("#workload option", has_text="XLA_FLAGS")
        box = option.bounding_box()
        assert 0 <= box["x"] <= 390 - box["width"]
        assert option.evaluate("each => each.scrollWidth <= each.clientWidth")
        option.tap()
        assert trial.LONG_NAME["XLA_FLAGS"] in text(page, ".chosen")
        for view in ("workload", "overview", "search", "compare"):
            go(page, store, view=view, name=ROWS)
            page.locator("details").evaluate_all("every => every.forEach(x => x.open = true)")
            assert not settled(page).evaluate(OVERFLOWS), view
        assert visit.errors == []


def test_the_csv_is_marked_as_utf8(page, store):
    with browser.serving(store.html) as address:
        page.goto(f"{address}report.html")
        with page.expect_download() as download:
            page.get_by_role("link", name="CSV").click()
        content = download.value.path().read_bytes()
    assert content.startswith(b"\xef\xbb\xbf")
    assert ONE_THREAD in content.decode("utf-8-sig")


def test_a_step_that_was_undone_is_history(page, store):
    undone = go(page, store).locator(".change", has_text=store.commits[trial.UNDONE][:8]).first
    assert "1 worse, since undone" in undone.inner_text()
    go(page, store, view="compare", b=store.commits[trial.UNDONE])
    assert [row[1:3] for row in rows(page.locator(".changed"))] == [
        ["slower, since undone", "2.00"]
    ]


def test_accepting_covers_one_commit_until_the_verdict_is_clean(tmp_path, page, kbench):
    store = published(trial.history(tmp_path))
    for index, headline in (
        (ROPE_AT, "1 slowdown: argmax 1.20\xd7 slower."),
        (ARGMAX_AT, "Nothing is slower, failing or lost."),
    ):
        found = entry(go(page, store), store, index)
        if index == ARGMAX_AT:
            assert "rope 1.12" in found.inner_text(), "the same case's earlier step is still open"
        command = found.locator(".accept").text_content()
        assert command == f"kbench accept {store.commits[index][:8]}"
        kbench(store, *command.split()[1:])
        published(store)
        page.reload()
        assert text(page, "#verdict h2") == headline
        assert (
            "worse, accepted" in page.locator(".change", has_text=command[-8:]).first.inner_text()
        )
    assert page.locator("#verdict.good").count() == 1
    assert not page.locator(".entry").count()
    assert store.published("regressions.json") == {"regressions": []}


def test_failures_losses_a_break_and_a_commit_that_does_not_build(tmp_path, page):
    store = trial.troubles(tmp_path)
    git(tmp_path, "remote", "add", "origin", "git@forge.example:team/kernellib.git")
    go(page, published(store))
    assert text(page, "#verdict h2") == "1 case failing, 1 case lost."
    assert re.search(r"1 case failing in argmax .* ValueError: wrong", text(page, ".entry.failed"))
    assert re.search(r"1 case lost in argmax .* gone", text(page, ".entry.lost"))
    diff = f"https://forge.example/team/kernellib/commit/{store.commits[3]}"
    assert page.locator(".entry.failed .commit").get_attribute("href") == diff
    assert f"Commit 2 does not build on {DESK}: no compiler" in text(page, ".gap")
    assert f"A break before {store.commits[1][:8]}" in text(page, ".break")

    go(page, store, view="compare", b=store.commits[3])
    assert text(page, ".sides").startswith(f"A {store.commits[1][:8]}"), "it steps over the gap"
    assert page.locator(".sides a").last.get_attribute("href") == diff
    assert [row[1] for row in rows(page.locator(".changed"))] == ["failed"]
    go(page, store, view="compare", a=store.commits[0], b=store.commits[4])
    assert [row[1] for row in rows(page.locator(".changed"))] == [
        "failed",
        "lost",
        "across a break",
    ]
    go(page, store, view="compare", b=store.commits[2])
    said = f"{store.commits[2][:8]} does not build on {DESK}: no compiler"
    assert text(page, "#compare .missing") == said

    go(page, store, view="workload", name=ROWS)
    assert [row[2] for row in rows(page.locator(".latest"))] == ["1.00 ms", "failed", "lost"]
    assert "does not build" in [row[2] for row in rows(history_of(page))]
    assert go(page, store, view="workload", name=BHSD).locator(".shapelayer path").count() == 1
