"""A creep in `kbench regressions`."""

import argparse

from kbench.commands import regressions
from kbench.project.settings import Settings
from tests.kbench.report.store import TIME, Store


def test_a_creep_is_not_laid_on_one_commit(tmp_path, capsys):
    factors = [1, 1, 1, 1.03, 1.06, 1.09, 1.12, 1.12]
    store = Store(tmp_path, [f"Commit {i}" for i in range(len(factors))])
    store.add_paired_history({TIME: 1}, factors)
    assert regressions.main(
        argparse.Namespace(config=str(store.config), range=None, json=None), Settings()
    )
    first, last = store.commits[2][:8], store.commits[6][:8]
    text = capsys.readouterr().out
    assert f"It crept up over the 4 commits since {first}." in text
    assert f"kbench blame {first} {last}" in text
    assert "unmeasured" not in text
