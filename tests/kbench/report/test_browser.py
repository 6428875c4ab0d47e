"""Both pages in Chromium, from the results of real asv runs. A missing tool fails these tests."""

import cProfile
import pstats
import re

import pytest

from kbench.commands.asv import publish
from tests.kbench.report import browser
from tests.kbench.report.browser import OVERFLOWS, history_of, settled
from tests.kbench.report.store import MARKUP, TIME, Store
from tests.kbench.scratch import Scratch, git, shared_folder
from tests.kbench.toy import WORK

pytestmark = [pytest.mark.slow, pytest.mark.browser]

TIMED = rf"{TIME}\('vocabulary_f32@.*'(xla|baseline)'"
SORTS_FIRST = """
import jax
_argmax = argmax

def argmax(x, axis, **options):
    return _argmax(jax.lax.sort([x, x], axis % x.ndim)[0] * 0 + x, axis, **options)
"""
MIDDLE_OF_THE_GRAPH = """() => {
    const canvas = $('#main-graph').data('plot').getCanvas();
    return [...canvas.getContext('2d').getImageData(canvas.width / 2, 40, 1, 1).data];
}"""
FORGE = "https://forge.example/team/kernellib/commit/"
PLOTTED = "$('#main-graph').data('plot').getData().map(line => line.data.map(point => point[1]))"


@pytest.fixture(scope="module", autouse=True)
def scripts():
    browser.fetch_scripts()


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    repo = Scratch(tmp_path_factory.mktemp("site") / "a repo", shared_folder(tmp_path_factory))
    repo.run("asv", "machine", "--machine", MARKUP, "--cpu", MARKUP, HOME=repo.path.parent)
    plants = {"First": "", "Second": "", f"Sort {MARKUP}": SORTS_FIRST, "Fourth": SORTS_FIRST}
    for subject, plant in plants.items():
        repo.commit(subject, plant)
    git(repo.path, "remote", "add", "origin", "git@forge.example:team/kernellib.git")
    cases = "-b", TIMED, "-b", r"^limits\.", "--machine", MARKUP
    repo.run("asv", "run", "HEAD~9..HEAD", *cases, HOME=repo.path.parent)
    repo.planted = git(repo.path, "rev-parse", "HEAD~1")[:8]
    # A second machine and environment, which lacks the limits.
    repo.run_here("--quick", "-b", TIMED, OMP_NUM_THREADS=2)
    (repo.path / ".asv/results" / MARKUP / "torn.json").write_text('{"results": ')
    repo.printed = repo.run("kbench", "report")
    repo.html = repo.path / ".asv/html"
    return repo


def plotted(page):
    page.wait_for_function("$('#main-graph').data('plot')?.getData().length")
    return page.evaluate(PLOTTED)


def planted_row(page, repo):
    page.get_by_role("link", name="Regressions", exact=True).click()
    row = page.locator(
        "#regressions-body tr", has_text="argmax: to completion (vocabulary_f32, xla)"
    )
    assert repo.planted in row.inner_text()
    return row


def test_plain_asv_publish_lists_the_planted_regression(repo, visit, tmp_path):
    assert "torn.json" in repo.run("asv", "publish", "--html-dir", tmp_path / "site")
    with browser.serving(tmp_path / "site") as address:
        page = visit.page
        page.goto(address)
        assert "1 slowdown" in page.locator("#verdict").inner_text()
        page.locator(".benchmark-container", has_text="argmax: to completion").click()
        assert sorted(len(line) for line in plotted(page) if line) == [1, 1, 4, 4]
        page.locator("#caption", has_text="kl.argmax, against jnp.argmax.").wait_for()
        page.locator("#graphdisplay-state-params").get_by_text(MARKUP).first.hover()
        assert f"cpu: {MARKUP}" in page.locator(".tooltip-inner", has_text="arch:").inner_text()
        page.get_by_role("link", name="Benchmark list").click()
        page.locator("#summarylist-body table").wait_for()
        diff = planted_row(page, repo).get_by_role("link", name=repo.planted)
        assert diff.get_attribute("href").startswith(f"{FORGE}{repo.planted}")
        link = planted_row(page, repo).get_by_role("link").first
        link.hover()
        page.locator(".popover canvas").first.wait_for()
        link.click()
        page.wait_for_function(f"{PLOTTED}.length == 1")
        ((first, second, third, fourth),) = plotted(page)
        assert min(third, fourth) > 2 * max(first, second)


def test_a_break_is_marked_on_the_graph_and_in_the_report(toy, visit):
    toy.step()
    toy.run("asv", "run", "--quick")
    after = toy.step(a=2)
    toy.run("kbench", "run", "HEAD^!")
    with browser.serving(toy.path / ".asv/html") as address:
        page = visit.page
        page.goto(f"{address}#{WORK}")
        page.locator("#caption", has_text=f"break at {after[:8]}").wait_for()
        plotted(page)
        assert page.evaluate(MIDDLE_OF_THE_GRAPH)[3] > 200, "a band hides the line between them"
        page.get_by_role("link", name="Report", exact=True).click()
        assert after[:8] in page.locator(".break").inner_text()
        assert "1 slowdown: suite.Work" in page.locator("main").inner_text()


@pytest.fixture(params=[(1280, "light"), (390, "dark")], ids=["desktop", "phone"])
def page(request, chromium, repo):
    """The report as a file, which may ask for no other."""
    (width, scheme), address = request.param, (repo.html / "report.html").as_uri()
    with browser.visiting(chromium, width, color_scheme=scheme) as visit:
        visit.page.goto(address)
        yield settled(visit.page)
        assert not visit.page.evaluate(OVERFLOWS)
        paper = visit.page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (paper == "rgb(255, 255, 255)") == (scheme == "light")
        assert (set(visit.requests), visit.errors) == ({address}, [])


def reopened(page, selector):
    """The view's text, which its address brings back."""
    text = settled(page).locator(selector).inner_text()
    page.reload()
    assert settled(page).locator(selector).inner_text() == text
    return " ".join(text.split())


def test_the_first_screen_names_the_commit_its_diff_and_its_cause(repo, page):
    verdict = page.locator("#verdict").inner_text()
    assert re.search(
        r"1 slowdown: argmax [\d.]+\xd7 slower\.\s+Compared \d+ of the suite's",
        verdict,
    )
    entry = page.locator(".entry")
    assert f"{repo.planted} Sort {MARKUP}" in entry.inner_text()
    assert re.search(
        r"kernellib/__init__.py:\d+: added .*sort", entry.locator(".cause").inner_text()
    )
    assert entry.locator(".commit").get_attribute("href").startswith(f"{FORGE}{repo.planted}")
    assert "torn.json" in page.locator(".notes").inner_text()
    assert "torn.json" in repo.printed
    environment = page.locator(".environment", has_text=f"cpu: {MARKUP}")
    environment.evaluate("each => each.open = true")
    assert re.search(r"\d% of [\d.]+ GB/s", environment.locator("table.kernels").inner_text())
    environment.locator(".roofline").scroll_into_view_if_needed()
    environment.locator(".roofline .point").first.wait_for()


def test_two_commits_and_two_machines_are_compared(repo, page):
    page.locator(".entry .cases summary").click()
    page.locator(".entry").get_by_role("link", name="Compare").click()
    assert re.search(r"to completion xla slower [\d.]+", reopened(page, ".changed"))
    assert f"{repo.planted} Sort {MARKUP}" in page.locator(".sides").inner_text()
    page.get_by_label("A: commit").select_option(index=0)
    settled(page).locator(".rest summary").click()
    assert "xla same 1.000 shared" in reopened(page, ".rest")
    page.get_by_label("B: commit").select_option(index=0)
    other = settled(page).locator("[name=env] option:not(:checked)").get_attribute("value")
    page.get_by_label("B: environment").select_option(other)
    assert "Compared 1 of the suite's" in reopened(page, "#compare .found")
    # The row is folded away if the two happen to be alike.
    found = page.locator("#compare .found")
    assert re.search(r"baseline\s*no verdict\s*[\d.]+", found.text_content())
    assert "not measured together" in found.text_content()


def test_a_workload_is_found_and_read_by_keyboard(page):
    page.keyboard.press("/")
    page.locator("#search [name=q]:focus").wait_for()
    page.keyboard.type("argmax 102400")
    assert reopened(page, ".subjects").startswith("argmax vocabulary_f32 x: float32[4, 102400]")
    assert page.locator(".subjects li:visible").count() == 1
    page.locator("#search [name=q]").press("Enter")
    page.locator("#workload h2:focus").wait_for()
    page.locator("#workload [name=env]").select_option(
        page.locator("#workload [name=env] option", has_text=MARKUP).get_attribute("value")
    )
    text = reopened(page, "#workload")
    assert re.search(
        r"float32\[4, 102400\] .* xla [\d.]+ ms .* [\d.]+\xd7 .* \d+% of [\d.]+ GB/s", text
    )
    traces = page.evaluate("document.querySelector('#workload .plot').data")
    assert [trace["name"] for trace in traces] == ["baseline", "xla"]
    assert traces[1]["y"][-1] > 2 * traces[1]["y"][0]
    assert min(traces[1]["error_y"]["array"]) > 0
    page.get_by_label("Series").press("End")
    assert "higher is better" in settled(page).locator("#workload .plot").text_content()


def test_the_pages_link_to_each_other(repo, visit):
    with browser.serving(repo.html) as address:
        page = visit.page
        page.goto(address)
        page.get_by_role("link", name="Open the report").click()
        page.locator(".entry .cases summary").click()
        page.locator(".entry .cases").get_by_role("link", name="vocabulary_f32").click()
        settled(page).get_by_role("link", name="The same on asv's site").click()
        assert [len(line) for line in plotted(page) if line] == [4, 4]
        machines = page.locator("#graphdisplay-state-params .panel", has_text="machine").first
        machines.locator(".btn:not(.active)").click()
        page.wait_for_function(f"{PLOTTED}.filter(line => line.length).length == 4")
        page.get_by_role("link", name="Report", exact=True).click()
        with page.expect_download() as download:
            page.get_by_role("link", name="CSV").click()
        assert f"Sort {MARKUP}" in download.value.path().read_text()
        page.get_by_role("link", name="All graphs").click()
        assert MARKUP in planted_row(page, repo).inner_text()


@pytest.mark.parametrize("as_a_file", [False, True])
def test_the_front_page_gives_the_verdict_without_a_network(repo, chromium, as_a_file):
    with browser.serving(repo.html) as address, browser.visiting(chromium, 390) as visit:
        visit.is_online = as_a_file
        visit.page.goto(
            (repo.html / "index.html").as_uri() if as_a_file else address, wait_until="commit"
        )
        visit.page.get_by_text("The report needs neither").wait_for()
        assert "kernellib: 1 slowdown: argmax" in visit.page.locator("#verdict").inner_text()
        visit.page.get_by_role("link", name="Open the report").click()
        visit.page.locator(".entry").wait_for()


def test_the_front_page_gives_the_verdict_while_the_cdns_hang(repo, visit):
    visit.hangs = True
    with browser.serving(repo.html) as address:
        visit.page.goto(address, wait_until="commit")
        visit.page.locator("#verdict", has_text="1 slowdown: argmax").wait_for()
        assert visit.page.evaluate("typeof jQuery") == "undefined"
        visit.page.wait_for_function("performance.getEntriesByName('first-contentful-paint')[0]")
        visit.page.get_by_role("link", name="Open the report").click()
        visit.page.locator(".entry").wait_for()


def test_a_history_of_2000_commits_opens_and_is_published_in_linear_work(tmp_path, visit):
    """Calls are counted, since a loaded machine's times would say nothing."""
    work = {}
    for length in (200, 2000):
        store = Store(tmp_path / str(length), ["A commit"] * length)
        store.add_paired_history({TIME: 2})
        with cProfile.Profile() as profile:
            published = publish.write(store.project)
        work[length] = pstats.Stats(profile).total_calls
    assert work[2000] < 10.5 * work[200]
    visit.page.goto(published.report.as_uri())
    visit.page.locator(".entry .cases summary").click()
    visit.page.locator(".entry a", has_text="to completion").first.click()
    page = settled(visit.page)
    assert len(page.evaluate("document.querySelector('#workload .plot').data[0].x")) == 2000
    assert history_of(page).locator("tbody tr").count() == 2 * 2000


def test_a_limit_is_a_rate_in_its_plot_and_in_every_table(tmp_path, visit):
    store, limit = Store(tmp_path), ("limits.Xla.time_read_to_completion",)
    store.add(0, {limit: 0.025})
    store.add(0, {limit: 0.05}, machine="laptop")
    address, page = publish.write(store.project).report.as_uri(), visit.page
    page.goto(f"{address}#view=workload&name=limits.Xla")
    assert re.search("40 GB/s.*higher is better", settled(page).text_content("#workload .plot"))
    assert page.evaluate("document.querySelector('#workload .plot').data[0].y") == [40]
    assert "40.0 GB/s" in history_of(page).text_content()
    page.goto(f"{address}#view=compare")
    settled(page).get_by_label("B: environment").select_option(index=2)
    assert re.search(r"40.0 GB/s raw\s+20.0 GB/s", settled(page).locator(".changed").inner_text())
