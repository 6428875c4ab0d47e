"""What keeps the site of a long history within a machine's memory and a forge's limits."""

import gzip

from kbench.commands.asv import publish
from kbench.history.store import reading
from kbench.report.page import spreadsheet
from tests.kbench.report.store import BASELINE, NATIVE, TIME, Store, paired


def history(folder):
    store = Store(folder, "abcde")
    native, baseline = store.case(TIME, *NATIVE), store.case(TIME, *BASELINE)
    for index, seconds in enumerate([1, 1, 2, 2, 2]):
        store.add_results(index, {native: paired(seconds), baseline: paired(5)})
    return store


def test_a_result_that_is_carried_over_is_held_once(tmp_path):
    files = reading.load(history(tmp_path).project).files
    results = [result for file in files for _, result in file.outcomes[TIME]]
    assert (len(results), len(set(map(id, results)))) == (10, 3)


def test_a_long_csv_is_cut_between_commits_into_parts_that_stay_as_they_are(tmp_path, monkeypatch):
    store = history(tmp_path)
    publish.write(store.project)
    heading, *whole = (store.html / "results.csv").read_bytes().splitlines()

    def parts(range_spec=None):
        publish.write(store.project, range_spec)
        return [path.read_bytes() for path in sorted(store.html.glob("results*"))]

    monkeypatch.setattr(spreadsheet, "MOST_ROWS", 5)
    earlier, now = parts("main~1"), parts()
    tables = [gzip.decompress(part).splitlines() for part in now]
    assert [(table[0], len(table) - 1) for table in tables] == [(heading, n) for n in (4, 4, 2)]
    assert sorted(row for table in tables for row in table[1:]) == sorted(whole)
    assert earlier == now[:2]
    assert 'href="results-003.csv.gz"' in (store.html / "report.html").read_text()
