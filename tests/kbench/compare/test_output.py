import json

import pytest
from markdown_it import MarkdownIt

from kbench.commands.compare import exit_status
from kbench.measure.comparison import judge
from kbench.model.changes import Change
from kbench.stats.design import gate
from tests.kbench.compare.reports import case, ended, measured, noisy, report


def test_the_table_is_short_and_worst_first():
    text = report(
        *(measured(f"level{i}", 1, 1) for i in range(50)),
        measured("better", 2e-3, 1e-3),
        ended("elsewhere", "skipped", "both", "needs a TPU"),
        ended("dropped", "skipped", "B", "no such kernel"),
        Change(case=case("late")),
        measured("bad", 5e-6, 6e-6),
        measured("worse", 1, 3),
        ended("wrong", "failed", "B", "Traceback\na.b.WrongResultError: off\n[1]"),
    ).text()
    _, table, summary = text.split("\n\n")
    rows = [" ".join(row.split()) for row in table.splitlines()[1:] if row[0] != " "]
    assert rows[0] == "failed wrong at B: WrongResultError: off"
    assert [row.split()[-1] for row in rows[1:3]] == ["worse", "bad"]
    assert " 1.20 " in rows[2]
    assert "5.00 µs 6.00 µs" in rows[2]
    assert [row.split()[0] for row in rows[3:6]] == ["unsure", "faster", "same"]
    assert rows[-1] == "skipped dropped at B: no such kernel"
    assert len(rows) == 12
    assert summary.startswith("1 failed, 2 slower, 1 unsure, 1 faster, 50 same, 2 skipped")


def test_json_has_the_promised_fields_and_no_infinity():
    text = report(
        measured("time", 1, 2, params={"workload": "'tiny'", "devices": "8", "f": "<function f>"}),
        measured("collectives", 0, 3, type="track", unit="collectives"),
        Change(case=case("late")),
    ).json()
    document = json.loads(text, parse_constant=pytest.fail)
    keys = ("benchmark", "params", "ratio", "low", "high", "verdict")
    two = pytest.approx(2)
    assert document["version"] == 1
    assert [[result[key] for key in keys] for result in document["results"]] == [
        ["collectives", {}, None, None, None, "slower"],
        ["time", {"workload": "tiny", "devices": 8, "f": "<function f>"}, two, two, two, "slower"],
        ["late", {}, None, None, None, "unsure"],
    ]


@pytest.mark.parametrize(
    "label",
    [
        "<img src=x onerror=alert(1)>",
        "a | b",
        "`` [x](y) **z** `",
        "[red]x[/blue] @someone #1",
        "two\n# lines\x1b[2J",
    ],
)
def test_labels_stay_text(label):
    hostile = report(ended(label, "failed", "B", label), title=label)
    plain = label.replace("\n", " ").replace("\x1b", " ")
    tokens = MarkdownIt().enable("table").parse(hostile.markdown())
    inline = [child for token in tokens for child in token.children or ()]
    assert [child.content for child in inline if child.type == "code_inline"][:3] == [
        plain,
        "new",
        plain,
    ]
    assert {child.type for child in inline} == {
        "text",
        "code_inline",
        "strong_open",
        "strong_close",
    }
    assert sum(token.type == "td_open" for token in tokens) == 2 + 6
    assert hostile.text().count(plain) >= 2


def test_a_unit_stays_text():
    odd = case("a.track_b", type="track", unit="<b>@all</b>")
    text = report(judge(odd, [(1, 2)] * 2, gate(0.05, 1))).markdown()
    assert "| ` 1.00 <b>@all</b> ` | ` 2.00 <b>@all</b> ` |" in text


def test_markdown_fits_in_a_comment():
    failures = [ended("x" * 150, "failed", "B", "y" * 9999) for _ in range(900)]
    text = report(*failures).markdown()
    assert len(text) < 65536
    assert "749 not shown" in text


@pytest.mark.parametrize(
    ("other", "status", "in_a_bisection"),
    [
        (measured("better", 2, 1), 0, 0),
        (ended("new", "skipped", "A", ""), 0, 0),
        (noisy("near the threshold", 1.05, 1.02), 0, 125),
        (noisy("much better", 0.5, 1.3), 0, 125),
        (noisy("wide", 1.0, 1.4), 3, 125),
        (noisy("near a fifth", 1.14, 1.06), 3, 125),
        (noisy("two blocks", 1, 1, blocks=2), 3, 125),
        (ended("mended", "failed", "A", ""), 3, 125),
        (ended("broken", "failed", "both", ""), 3, 125),
        (ended("breaks", "failed", "B", ""), 1, 1),
        (ended("gone", "lost", "B", ""), 1, 1),
        (measured("worse", 1, 2), 1, 1),
    ],
    ids=lambda value: value.case.name if isinstance(value, Change) else "",
)
def test_one_case_beside_an_equal_one_decides_the_status(other, status, in_a_bisection):
    found = report(measured("level", 1, 1), other)
    assert [exit_status(found, bisect) for bisect in (False, True)] == [status, in_a_bisection]
    assert ("Clear: " in found.text()) == (status == 0)


def test_a_wide_threshold_allows_twice_as_much_doubt():
    pairs = [(1, 1.2 * 1.03), (1, 1.2 / 1.03)] * 3
    found = report(judge(case("near"), pairs, gate(0.2, 1)))
    found.threshold = 0.2
    assert (found.changes[0].verdict, found.status) == ("unsure", 0)
    found.threshold = 0.1
    assert found.status == 3


def test_a_run_whose_only_case_is_lost_is_not_clear_though_that_is_allowed():
    assert report(ended("gone", "lost", "B", ""), allow_lost=True).status == 3


def test_a_clear_run_gives_its_evidence():
    level, skipped = measured("level", 1, 1), ended("elsewhere", "skipped", "both", "needs a TPU")
    text = report(level, skipped, suite_cases=40).text()
    assert "Clear: a slowdown of more than 5% is ruled out in 1 of the suite's 40 cases." in text
    near = noisy("near", 1.05, 1.02)
    document = json.loads(report(level, near, suite_cases=40).json())
    keys = "verdict", "judged_cases", "suite_cases", "ruled_out"
    assert [document[key] for key in keys] == ["clear", 2, 40, near.largest_slowdown]
    assert 0.05 < near.largest_slowdown < near.high - 1
