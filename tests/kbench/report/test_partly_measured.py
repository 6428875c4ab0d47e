"""The site says what it knows of a history with holes in it, and claims no more."""

import csv
import itertools
import math
import re
import urllib.parse

import pytest

from kbench.model.results import Result
from tests.kbench.report import browser, trial
from tests.kbench.report.browser import OVERFLOWS, settled
from tests.kbench.report.store import ARGMAX, NATIVE, TIME, Store, paired
from tests.kbench.report.trial import (
    DESK,
    MENDED_AT,
    NEWEST,
    ONE_THREAD,
    UNBUILT_AT,
    WRONG,
    WRONG_AT,
)
from tests.kbench.report.views import go, published, rows, text, ticks

pytestmark = [pytest.mark.slow, pytest.mark.browser, pytest.mark.xdist_group("views")]

ROWS, BHSD = f"{ARGMAX}(rows_f32)", "kernels.rope.Rope(bhsd_f32)"
# Whether some word of a table's name stands on two lines.
BREAKS_A_WORD = r"""[...document.querySelectorAll('td.wide a')].flatMap(a => [...a.childNodes])
    .filter(node => node.nodeType == 3).some(node => [...node.data.matchAll(/\w+/g)].some(word => {
        const range = new Range();
        range.setStart(node, word.index);
        range.setEnd(node, word.index + word[0].length);
        return range.getClientRects().length > 1;
    }))"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = published(trial.partly_measured(tmp_path_factory.mktemp("partly")))
    store.short = [commit[:8] for commit in store.commits]
    return store


def plotted(page, selector="#workload .plot"):
    return settled(page).locator(selector).first.evaluate("x => ({data: x.data, ...x.layout})")


def asked(page):
    return dict(urllib.parse.parse_qsl(settled(page).url.partition("#")[2]))


def test_the_verdict_says_how_much_was_measured(page, store):
    assert re.search(
        rf"Compared 2 of the suite's [\d,]+ cases at {store.short[NEWEST]}\. Of the others, 6 had "
        r"no result there.*; [\d,]+ never ran\..* "
        "The program is unchanged in 2 compared times",
        text(go(page, store), "#verdict"),
    )


@pytest.mark.parametrize("error", [0.01, 0.05])
def test_the_slowdown_that_would_have_been_listed_is_listed(tmp_path, page, error):
    def verdict(ratio):
        store = Store(tmp_path / str(ratio))
        for index, value in enumerate((1.0, ratio)):
            result = paired(value, str(index), error=error, resolution=0.2)
            store.add_results(index, {store.case(TIME, *NATIVE): result})
        return text(go(page, published(store)), "#verdict")

    claimed = 1 + int(re.search(r"slowdown of (\d+)% would have been listed", verdict(1))[1]) / 100
    # One measurement in twenty falls short by 1.72 standard errors.
    unlucky = claimed / math.exp(1.72 * error * math.sqrt(2))
    assert verdict(unlucky).startswith("1 slowdown")
    assert not verdict(unlucky / 1.02).startswith("1 slowdown")


def test_a_wrong_result_leads_the_page_and_is_marked_in_every_menu(page, store):
    assert f"{store.short[WRONG_AT]} gave wrong results" in text(go(page, store), "#verdict")
    assert text(page, "#verdict + .entry").startswith(
        f"Wrong results in 1 case of argmax From {store.short[WRONG_AT]} Commit 3 wrong result "
        f"Until {store.short[MENDED_AT]} Commit 4 Reason {WRONG}"
    )
    go(page, store, view="compare", b=store.commits[WRONG_AT])
    ((name, verdict, *_),) = rows(page.locator(".changed"))
    assert (verdict, name.endswith(WRONG)) == ("wrong result", True)
    for menu in "ab":
        marked = page.locator(f"[name={menu}] option", has_text="[").all_inner_texts()
        assert marked == [
            f"{store.short[UNBUILT_AT]} [does not build] Commit 6",
            f"{store.short[WRONG_AT]} [wrong result] Commit 3",
        ]


def test_a_wrong_result_comes_before_a_slowdown_until_it_is_accepted(tmp_path, page, kbench):
    store = Store(tmp_path)
    native, xla = (store.case(TIME, "rows_f32", name) for name in ("native", "xla"))
    store.add_results(0, {native: paired(1.0), xla: paired(1.0)})
    store.add_results(1, {native: Result(None, cause=WRONG), xla: paired(2.0)})
    headline = text(go(page, published(store)), "#verdict h2")
    assert headline.startswith("Wrong results in 1 case. 1 slowdown")
    store.add_results(2, {native: paired(1.0), xla: paired(1.0)})
    assert kbench(store, "regressions").status == 0
    kbench(store, "accept", store.commits[1])
    published(store)
    page.reload()
    assert "wrong" not in text(page, "#verdict")
    assert WRONG in page.locator(".past").text_content()


def test_a_commit_that_does_not_build_is_near_the_verdict_with_its_reason(page, store):
    said = f"{store.short[UNBUILT_AT]} Commit 6 does not build on {DESK}: a.cc:3: no size"
    assert text(go(page, store), ".gap") == said
    assert page.locator(".gap").bounding_box()["y"] < 600
    page.locator(".gap a").click()
    assert text(page, "#compare .missing").endswith("a.cc:3: no size")


def test_a_thumbnail_has_only_the_steps_of_its_data(page, store):
    browser.fetch_scripts()
    with browser.serving(store.html) as address:
        page.goto(address)
        for name, steps in {trial.ROPE: [], trial.TOP_K: [math.sqrt(2)]}.items():
            thumbnail = page.locator(f"[id='summarygrid-{name}']")
            thumbnail.scroll_into_view_if_needed()
            thumbnail.locator("canvas").first.wait_for()
            line = thumbnail.evaluate("x => $(x).data('plot').getData()[0].data.map(p => p[1])")
            ratios = [b / a for a, b in itertools.pairwise(line) if not math.isclose(a, b)]
            assert (len(line), ratios) == (NEWEST, pytest.approx(steps))


def test_compare_counts_what_it_compared_and_what_it_could_not_tell(page, store):
    go(page, store, view="compare", a=store.commits[0], b=store.commits[10])
    assert re.fullmatch(
        r"Compared 2 of the suite's [\d,]+ cases. No change.*", text(page, ".counts")
    )
    assert text(page, ".alone summary") == "6 cases measured on one side only"
    go(page, store, view="compare", b=store.commits[1])
    ((name, verdict, _, interval, *_),) = rows(page.locator(".unseen"))
    assert ("rows_bf16" in name, verdict, interval[:3]) == (True, "no change seen", "0.6")
    assert {row[1] for row in rows(page.locator(".rest"))} == {"same"}
    explained = page.locator(".rest .meanings").text_content()
    assert re.fullmatch("same: .* shared: the commits cannot differ .* exact: .*", explained)
    assert "99.75% interval" in page.locator(".rest th").all_text_contents()


def test_an_old_value_shows_its_age(page, store):
    go(page, store, view="workload", name=ROWS)
    assert text(page, ".age").startswith("Its newest result is 6 commits old")
    for table in (".latest", ".kernel"):
        assert {row[-1] for row in rows(page.locator(table))} == {"6 commits old"}
    assert text(go(page, store, view="workload", name=BHSD), ".age") == ""
    by_name = {row[0].split()[1]: row[0] for row in rows(go(page, store).locator(".kernels").first)}
    assert ("6 commits old" in by_name["rows_f32"], "old" in by_name["bhsd_f32"]) == (True, False)


def test_a_history_has_one_scale_and_a_raw_time_says_so(page, store):
    (line,) = plotted(go(page, store, view="workload", name=BHSD, series="GB/s"))["data"]
    assert len(set(filter(None, line["y"]))) == 1
    go(page, store, view="workload", name=BHSD)
    assert rows(page.locator(".latest"))[0][2] == "5.00 ms"
    assert page.locator(".kernel td[data-label='Raw time']").inner_text() == "7.00 ms"
    go(page, store, view="compare", env=DESK, env_b=ONE_THREAD)
    assert rows(page.locator(".changed"))[0][-2:] == ["200 µs raw", "10.0 µs raw"]


def test_more_python_calls_take_one_line(page, store):
    heading = go(page, store).locator(".causes details summary").text_content()
    assert heading == "python Python calls rose from 10 to 9,000 (1 case)"
    assert len(page.locator(".causes").text_content()) < 500


def test_a_zoom_and_a_hidden_line_get_ticks_a_range_and_a_link(page, store):
    whole = plotted(go(page, store, view="workload", name=ROWS))["yaxis"]["range"]
    page.locator("#workload .legend .traces", has_text="baseline").locator(".legendtoggle").click()
    page.wait_for_url(re.compile("hide=baseline"))
    assert plotted(page)["yaxis"]["range"][1] < whole[1]
    box = page.locator("#workload .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + 0.77 * box["width"], box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.97 * box["width"], box["y"] + 100, steps=5)
    page.mouse.up()
    page.wait_for_url(re.compile("to="))
    for _ in range(2):
        assert ticks(page, axis="x") == store.short[7:10]
        assert 10 ** plotted(page)["yaxis"]["range"][1] < 0.02
        page.reload()
    settled(page).get_by_role("link", name="Show all").click()
    assert plotted(page)["yaxis"]["range"] == whole


def test_a_cross_lies_on_its_own_line_and_steps_are_marked_both_ways(page, store):
    plot = plotted(go(page, store, view="workload", name=ROWS))
    colours = {trace["name"]: trace["line"]["color"] for trace in plot["data"][:3]}
    cross = plot["data"][3]
    assert (cross["x"], cross["y"], cross["marker"]["color"]) == ([3], [0.001], colours["native"])
    assert {each["text"] for each in plot["annotations"]} == {"faster 0.500", "slower 2.00"}
    (alone,) = plotted(go(page, store, view="workload", name=BHSD))["data"]
    assert alone["line"]["color"] == colours["native"] != colours["xla"]


def test_the_roofline_tells_ops_apart_and_reads_marks_that_overlap(chromium, store):
    with browser.visiting(chromium, 390, 800, has_touch=True) as visit:
        page = go(visit.page, store)
        roofline = page.locator(".roofline").first
        roofline.scroll_into_view_if_needed()
        roofline.locator(".point").first.wait_for()
        ops = [trace for trace in plotted(page, ".roofline")["data"] if "meta" in trace]
        assert len({trace["marker"]["symbol"][0] for trace in ops}) == len(ops) > 2
        area = roofline.locator(".nsewdrag").bounding_box()
        assert min(area["width"], area["height"]) > 250
        near = "marks => marksNear({x: 1, y: 1, xaxis: {d2p: x => x}, yaxis: {d2p: y => y}}, marks)"
        marks = {"x": [1, 2, 50], "y": [1, 1, 1], "customdata": ["a", "b", "far"]}
        assert page.evaluate(near, [marks]) == "a\nb"
        page.get_by_label("Op").first.select_option("argmax")
        roofline.locator(".legendtext", has_text="rope").wait_for(state="detached")
        assert len(plotted(page, ".roofline")["data"]) == 2, "the op and its roof"
        assert (asked(page)["op"], visit.errors) == ("argmax", [])


@pytest.mark.parametrize(
    ("query", "first"),
    [("rope", "rope bhsd"), ("top-k", "top_k"), ("Top K", "top_k"), ("decoding", "transformer")],
)
def test_search_opens_the_name_in_any_spelling(page, store, query, first):
    go(page, store, view="search", q=query).locator("#search [name=q]").press("Enter")
    page.locator("#workload h2:visible").wait_for()
    assert first in text(page, "#workload h2")


def test_names_are_whole_and_tell_their_subjects_apart(chromium, store):
    with browser.visiting(chromium, 768) as visit:
        page = go(visit.page, store, view="search", q="limit")
        assert page.locator(".subjects li:visible a").all_inner_texts() == [
            "machine limit (limits.Blas)",
            "machine limit (limits.Xla)",
        ]
        assert (
            text(go(page, store, view="search", q="transformer"), ".subjects").count("key_pages: ")
            == 1
        )
        for view in ("overview", "compare"):
            go(page, store, view=view, b=store.commits[8])
            page.locator("details").evaluate_all("every => every.forEach(x => x.open = true)")
            assert not settled(page).evaluate(f"{OVERFLOWS} || {BREAKS_A_WORD}"), view


def test_compare_keeps_each_choice(page, store):
    go(page, store, view="compare").get_by_label("A: commit").select_option(store.commits[2])
    assert asked(page).items() >= {"a": store.commits[2], "b": store.commits[NEWEST]}.items()
    page.get_by_label("B: environment").select_option(ONE_THREAD)
    assert text(page, ".sides").startswith(f"A {store.short[2]}")
    page.locator(".sides a").last.click()
    assert asked(page)["env"] == ONE_THREAD


def test_a_few_bytes_are_given_as_bytes(page, store):
    assert "argmax memory 384 B larger" in text(go(page, store), "#verdict h2")
    go(page, store, view="compare", a=store.commits[0], b=store.commits[7])
    assert [row[1:3] for row in rows(page.locator(".changed"))][-1] == ["larger", "+384 B"]


def test_the_csv_has_a_status_for_no_build_and_no_value_outside_its_own_quartiles(tmp_path):
    store = Store(tmp_path)
    case, value = store.case(TIME, *NATIVE), 0.001234567891
    store.add_results(0, {case: Result(value, [value], record=paired(value).record)})
    store.add_results(1, {case: Result(None, cause="does not build: no compiler")})
    with (published(store).html / "results.csv").open(encoding="utf-8-sig") as file:
        measured, unbuilt = csv.DictReader(file)
    assert {float(measured[name]) for name in ("value", "q25", "median", "q75")} == {value}
    assert (unbuilt["status"], unbuilt["cause"]) == ("unbuilt", "does not build: no compiler")


@pytest.mark.parametrize("commits", [8, 20, 60])
def test_a_steady_creep_is_one_slowdown_with_its_total(tmp_path, page, commits):
    factors = [1] * 5 + [1.43 ** (number / commits) for number in range(commits + 1)]
    store = Store(tmp_path, ["A commit"] * len(factors))
    store.add_paired_history({TIME: 1}, factors)
    headline = text(go(page, published(store)), "#verdict h2")
    total = re.fullmatch(r"1 slowdown: argmax ([\d.]+)\xd7 slower.", headline)
    assert float(total[1]) == pytest.approx(1.43, rel=0.03)


def test_a_project_without_workloads_shows_its_cases(tmp_path, page):
    store = Store(tmp_path)
    ordinary = {"type": "time", "unit": "seconds", "params": [], "param_names": [], "version": "1"}
    store.benchmarks = {name: ordinary | {"name": name} for name in ("a.time_read", "a.time_sort")}
    store.save_benchmarks()
    for index, seconds in enumerate((0.004, 0.002, 0.002)):
        results = paired(0.001), paired(seconds)
        store.add_results(index, dict(zip(map(store.case, store.benchmarks), results, strict=True)))
    assert rows(go(page, published(store)).locator(".trends")) == [
        ["a.time_read", "1.00 ms", "", "no step in 3 results"],
        ["a.time_sort", "2.00 ms", "", f"2.00\xd7 faster at {store.commits[1][:8]}"],
    ]
    assert page.locator(".trend polyline").last.get_attribute("points") == "0,0.0 50,10.0 100,10.0"
    page.get_by_label("Search these cases").fill("sorting")
    assert settled(page).locator(".trends a:visible").all_inner_texts() == ["a.time_sort"]
    page.get_by_label("Search these cases").press("Enter")
    page.locator("#workload .plot .point").first.wait_for()
