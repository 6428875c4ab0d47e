"""`kbench ci comment`, whose input a stranger's code has written."""

import json
import re

import pytest
from markdown_it import MarkdownIt

from kbench import cli
from kbench.github.comment import Outcome
from kbench.model.changes import Change
from kbench.model.worded_causes import Worded
from kbench.report.causes import NOT_SEEN, NOTHING_FOUND
from tests.kbench.ci.actions import FORK
from tests.kbench.compare.reports import case, ended, measured, noisy, report

HEAD, MARKUP = "a" * 40, "`|\n\n# [x](https://x.invalid) <img src=x> @MARKUP"
SLOWER = report(measured("work", 1, 2))


@pytest.fixture
def comment(job, api, tmp_path, monkeypatch):
    api.propose(7, FORK, "fix", HEAD)
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(event := tmp_path / "event.json"))

    def comment(document=None, notes="{}", expect=0, **changes):
        run = {"id": 5, "run_attempt": 1, "run_started_at": "2030-01-02T00:00:00Z"}
        run |= {"event": "pull_request", "conclusion": "failure", "html_url": "https://run.invalid"}
        run |= {"head_sha": HEAD, "head_branch": "fix", "head_repository": FORK}
        event.write_text(json.dumps({"workflow_run": run | changes}))
        (tmp_path / "compare.json").write_text(document or SLOWER.json())
        (tmp_path / "notes.json").write_text(notes)
        assert cli.main(["ci", "comment", str(tmp_path)]) == expect
        return [each["body"] for each in api.comments[7]]

    return comment


def test_the_table_is_that_of_kbench_compare():
    size = {"type": "track", "unit": "bytes"}
    found = report(
        measured("work", 1e-3, 2e-3, params={"n": "3", "kind": "'a'"}),
        measured("from_nothing", 0, 8, **size),
        measured("to_nothing", 8, 0, **size),
        measured("level", 1000001, 1000002, **size),
        ended("wrong", "failed", "B", "Traceback\nValueError: off"),
        Change(case=case("late")),
        noisy("wide", 1, 1.4),
        suite_cases=40,
        suite_edits={"A": ["benchmarks/suite.py"]},
    )
    text = Outcome("failure", json.loads(found.json()), None).markdown(HEAD, "")
    assert text.endswith(found.markdown().replace(NOT_SEEN, NOTHING_FOUND))


def test_only_its_own_comment_is_edited_however_long_the_thread(comment, api):
    (first,) = comment()
    api.comments[7].clear()
    api.say(7, first, user={"login": "stranger", "type": "User"})
    api.say(7, "Of a deleted account.", user=None)
    for _ in range(150):
        api.say(7, "Another workflow's.")
    *others, ours = comment()
    assert (len(others), ours) == (152, first)
    *again, ours = comment(report(measured("work", 1, 1)).json(), conclusion="success", id=6)
    assert again == others
    assert "Benchmarks: passed" in ours


def test_an_older_run_leaves_a_newer_comment(comment):
    newer = comment()
    assert comment(conclusion="cancelled", id=4, run_started_at="2030-01-01T00:00:00Z") == newer
    assert comment(conclusion="success", id=9, head_sha="b" * 40) == newer
    again = {"id": 4, "run_attempt": 2, "run_started_at": "2030-01-03T00:00:00Z"}
    assert "was cancelled" in comment("-", conclusion="cancelled", **again)[0]


def test_the_run_cannot_choose_anothers_pull_request(comment, api):
    api.propose(8, FORK | {"id": 3}, "fix", HEAD, target="release")
    comment(notes='{"number": 8, "target": "release"}')
    assert [len(api.comments[x]) for x in (7, 8)] == [1, 0]
    api.propose(9, FORK, "fix", HEAD, target="release")
    assert "failed" in comment("-", notes='{"target": "release"}')[0]
    assert "not judged" in api.comments[9][0]["body"]
    assert comment(head_repository=None) == comment(event="push", expect=2)


def outside_code(text):
    html = MarkdownIt("commonmark").enable("table").render(text)
    return re.sub(r"<code>.*?</code>", "", html)


@pytest.mark.parametrize(
    "value", [MARKUP, MARKUP * 9999, [MARKUP], {MARKUP: MARKUP}, 1e308, None], ids=range(6)
)
def test_no_field_can_become_markup_or_stop_the_comment(comment, value):
    failed = ended("wrong", "failed", "B", "off")
    slower = Change(**vars(SLOWER.changes[0]) | {"causes": [Worded("python", "more")]})
    sound = json.loads(report(failed, slower, suite_edits={"A": [MARKUP]}).json())
    for place in (
        sound,
        sound["suite_differs"],
        *sound["results"],
        sound["results"][1]["causes"][0],
    ):
        for key, kept in place.items():
            place[key] = value
            (text,) = comment(json.dumps(sound), json.dumps({"errors": value, "target": value}))
            assert "MARKUP" not in outside_code(text), key
            place[key] = kept


@pytest.mark.parametrize("document", ["[]", "{", "[" * 100_000, '{"version": 1}'], ids=range(4))
def test_a_run_without_a_sound_report_has_not_passed(comment, document):
    assert "not judged" in comment(document, conclusion="success")[0]


@pytest.mark.parametrize(("spread", "heading"), [(1.02, "passed"), (1.4, "not judged")])
@pytest.mark.parametrize("is_of_an_earlier_release", [False, True])
def test_an_unsure_case_passes_only_if_a_fifth_is_ruled_out(
    comment, spread, heading, is_of_an_earlier_release
):
    document = json.loads(report(noisy("work", 1.05, spread)).json())
    if is_of_an_earlier_release:
        keys = "version", "a", "b", "threshold", "seconds", "results"
        document = {key: document[key] for key in keys}
        del document["results"][0]["largest_slowdown"]
    assert f"Benchmarks: {heading}" in comment(json.dumps(document), conclusion="success")[0]


def test_a_refusal_is_one_line(comment, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_TOKEN", "pull-requests:read")
    assert comment(expect=2) == []
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search("POST issues/7/comments with 403.*not accessible", line)
