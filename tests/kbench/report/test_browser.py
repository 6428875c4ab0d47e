"""Both pages in Chromium, from the results of real asv runs. A missing tool fails these tests."""

import re

import pytest

from tests.kbench.report import browser
from tests.kbench.report.store import ARGMAX, MARKUP, TIME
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
PLOTTED = "$('#main-graph').data('plot').getData().map(line => line.data.map(point => point[1]))"


@pytest.fixture(scope="module")
def chromium():
    browser.fetch_scripts()
    with browser.chromium() as running:
        yield running


@pytest.fixture(scope="module")
def repo(chromium, tmp_path_factory):
    repo = Scratch(tmp_path_factory.mktemp("site") / "a repo", shared_folder(tmp_path_factory))
    repo.run("asv", "machine", "--machine", MARKUP, "--cpu", MARKUP, HOME=repo.path.parent)
    plants = {"First": "", "Second": "", f"Sort {MARKUP}": SORTS_FIRST, "Fourth": SORTS_FIRST}
    for subject, plant in plants.items():
        repo.commit(subject, plant)
        limits = ["-b", r"^limits\."] if subject == "Fourth" else []
        repo.run_here("-b", TIMED, *limits, "--machine", MARKUP, HOME=repo.path.parent)
    repo.planted = git(repo.path, "rev-parse", "HEAD~1")[:8]
    # A second machine and environment, which lacks the other benchmarks.
    repo.run_here("-b", rf"{ARGMAX}.track_call_bytes\('vocabulary_f32@.*'xla'", OMP_NUM_THREADS=2)
    (repo.path / ".asv/results" / MARKUP / "torn.json").write_text('{"results": ')
    repo.printed = repo.run("kbench", "report")
    repo.html = repo.path / ".asv/html"
    return repo


@pytest.fixture
def visit(chromium):
    with browser.visiting(chromium) as visit:
        yield visit
        assert visit.errors == []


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
        page.locator(".benchmark-container", has_text="argmax: to completion").click()
        assert sorted(len(line) for line in plotted(page) if line) == [4, 4]
        page.locator("#caption", has_text="kl.argmax, against jnp.argmax.").wait_for()
        page.locator("#graphdisplay-state-params").get_by_text(MARKUP).first.hover()
        assert f"cpu: {MARKUP}" in page.locator(".tooltip-inner", has_text="arch:").inner_text()
        page.get_by_role("link", name="Benchmark list").click()
        page.locator("#summarylist-body table").wait_for()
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
        assert "0 regressions" in page.locator("main").inner_text()


def test_the_report_needs_no_other_file(repo, visit):
    address = (repo.html / "report.html").as_uri()
    page = visit.page
    page.goto(address)
    page.locator("#environments").get_by_text(MARKUP).first.click()
    assert visit.requests == [address]
    assert "torn.json" in page.locator(".notes").inner_text()
    assert "torn.json" in repo.printed
    step = page.locator(".change", has_text=f"{repo.planted} Sort {MARKUP}").inner_text()
    assert re.search(r"argmax: to completion vocabulary_f32, xla\s.*worse", step)
    assert re.search(r"\d%\s+memory", page.locator("table.kernels").inner_text())
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 2
    assert min(widths) > 300


def test_the_pages_link_to_each_other(repo, visit):
    with browser.serving(repo.html) as address:
        page = visit.page
        page.goto(address)
        page.get_by_role("link", name="Report", exact=True).click()
        page.locator("#environments").get_by_text(MARKUP).first.click()
        page.locator("table.kernels").get_by_role("link", name="vocabulary_f32").click()
        assert [len(line) for line in plotted(page)] == [4]
        page.get_by_role("link", name="Report", exact=True).click()
        with page.expect_download() as download:
            page.get_by_role("link", name="CSV").click()
        assert f"Sort {MARKUP}" in download.value.path().read_text()
        assert MARKUP in planted_row(page, repo).inner_text()
