"""`kbench accept`, and the file that it writes."""

import json
import re
import tomllib

import pytest

from kbench.history.acceptance import FILE
from tests.kbench.report import trial
from tests.kbench.report.store import BYTES, MARKUP, NATIVE, TIME, Store, paired
from tests.kbench.report.trial import ARGMAX_AT, ROPE, ROPE_AT


@pytest.fixture
def store(tmp_path):
    """One case that is slower at the second commit, and again at the third."""
    store = Store(tmp_path, ["First", f'{MARKUP} "\x1b', "Third"])
    for index in range(3):
        store.add_results(index, {store.case(TIME, *NATIVE): paired(1e-3 * 2**index)})
    store.file = store.config.with_name(FILE.name)
    return store


@pytest.fixture
def listed(kbench, tmp_path):
    def run(store):
        kbench(store, "regressions", "--json", str(tmp_path / "open.json"))
        found = json.loads((tmp_path / "open.json").read_text())
        every = found["regressions"] + found["failed"] + found["lost"]
        return {(store.commits.index(x["at"]), x["benchmark"]) for x in every}

    return run


@pytest.mark.parametrize(("revision", "left"), [("HEAD", 1), ("HEAD~1", 2)])
def test_it_covers_that_commit_alone(store, kbench, listed, revision, left):
    assert kbench(store, "accept", revision).status == 0
    assert listed(store) == {(left, TIME)}


def test_the_file_can_be_reviewed_and_keeps_what_users_wrote(store, kbench):
    kbench(store, "accept", "HEAD")
    store.file.write_text(f"{store.file.read_text()}# The price of a fix.")
    kbench(store, "accept", "HEAD~1")
    text, name = store.file.read_text(), store.case(TIME, *NATIVE).name
    assert f'"{name}",  # 2.00\xd7 slower\n]\n# The price of a fix.\n\n[[accepted]]  # <img' in text
    entries = [{"commit": store.commits[i], "cases": [name]} for i in (2, 1)]
    assert tomllib.loads(text) == {"accepted": entries}


def test_a_pattern_accepts_some_cases_with_the_default_that_took_them(tmp_path, kbench, listed):
    store = trial.history(tmp_path)
    commit = store.commits[ARGMAX_AT]
    said = kbench(store, "accept", commit, "-b", "Argmax.time_.*native").out
    assert "Still open there: 2 cases." in said
    assert listed(store) == {(ARGMAX_AT, BYTES), (ARGMAX_AT, ROPE), (ROPE_AT, ROPE)}
    kbench(store, "accept", commit, "-b", store.case(BYTES, "rows_f32", "default").name)
    assert listed(store) == {(ARGMAX_AT, ROPE), (ROPE_AT, ROPE)}


def test_a_case_that_is_measured_later_is_not_accepted_unseen(store, kbench, listed):
    kbench(store, "accept", "HEAD"), kbench(store, "accept", "HEAD~1")
    for index in (1, 2):
        store.add_results(index, {store.case(ROPE, "bhsd_f32", "native"): paired(1e-3 * index)})
    assert listed(store) == {(2, ROPE)}


def test_failures_and_losses_are_accepted_too(tmp_path, kbench, listed):
    store = trial.troubles(tmp_path)
    kbench(store, "accept", "HEAD~1")
    assert listed(store) == {(4, TIME)}
    kbench(store, "accept", "HEAD")
    assert listed(store) == set()
    assert kbench(store, "regressions").status == 3
    assert "not judged: break" in kbench(store, "accept", store.commits[1]).out
    assert kbench(store, "regressions").status == 0


def test_a_line_that_the_last_release_printed_still_accepts(store, listed):
    pattern = f"({re.escape(store.case(TIME, *NATIVE).name)})@"
    config = json.loads(store.config.read_text())
    config["regressions_first_commits"] = {pattern: store.commits[1][:12]}
    store.config.write_text(json.dumps(config))
    assert listed(store) == {(2, TIME)}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["HEAD~2"], "nothing is open at"),
        (["nonsense"], "nonsense"),
        (["HEAD", "-b", "Rope"], "-b matches none of the cases"),
    ],
)
def test_a_slip_is_named_and_writes_nothing(store, kbench, words, said):
    done = kbench(store, "accept", *words)
    assert (done.status, said in done.err, store.file.exists()) == (2, True, False)


def test_a_file_that_windows_saved_reads_the_same(store, kbench, listed):
    kbench(store, "accept", "HEAD")
    text = store.file.read_text().replace(store.commits[2], store.commits[2][:8].upper())
    store.file.write_text(text, "utf-8-sig", newline="\r\n")
    assert listed(store) == {(1, TIME)}
    kbench(store, "accept", "HEAD~1")
    assert listed(store) == set()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("<<<<<<< HEAD", "line 1"),
        ('[accepted]\ncommit = "1234567"', "[[accepted]]"),
        ("accepted = []", "[[accepted]]"),
        ('[[accepted]]\ncommit = ""\ncases = []', "entry 1 needs `commit`"),
        ('[[accepted]]\ncommit = "1234567"\ncases = "rope"', "entry 1 needs `cases`"),
    ],
)
def test_a_damaged_file_is_named_and_kept(store, kbench, text, said):
    store.file.write_text(text)
    done = kbench(store, "accept", "HEAD")
    assert (done.status, store.file.read_text()) == (2, text)
    assert FILE.name in done.err
    assert said in done.err
