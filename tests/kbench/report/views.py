"""Publishes a `Store`, and reads the report's views in a browser."""

import contextlib
import functools
import urllib.parse

import pytest

from kbench.commands.asv import publish
from kbench.history import counts
from tests.kbench.report.browser import settled
from tests.kbench.report.store import ROOT
from tests.kbench.stand_in import project_of

todays_facts = functools.cache(
    functools.partial(counts.read, project_of(benchmark_dir=ROOT / "benchmarks"))
)


def published(store):
    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(store.config.parent):
        patch.setattr(counts, "read", lambda _: todays_facts())
        store.address = publish.write(store.project).report.as_uri()
    return store


def go(page, store, **asked):
    page.goto(f"{store.address}#{urllib.parse.urlencode(asked)}")
    return settled(page)


def text(page, selector):
    return " ".join(settled(page).locator(selector).inner_text().split())


def rows(within):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    return within.locator("tbody tr").evaluate_all(cells)


def ticks(page, plot="#workload .plot", axis="y"):
    return settled(page).locator(f"{plot} .{axis}tick").all_text_contents()
