from types import SimpleNamespace

import pytest

from kbench import cli
from kbench.commands import entry
from tests.kbench.report import browser


@pytest.fixture
def kbench(monkeypatch, capsys):
    """Runs a command on a `Store` in this process."""
    monkeypatch.setattr(entry.plugin_manager, "import_plugin", lambda name: None)

    def run(store, *words):
        status = cli.main([*words, "--config", str(store.config)])
        return SimpleNamespace(status=status, **capsys.readouterr()._asdict())

    return run


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as running:
        yield running


@pytest.fixture
def visit(chromium):
    with browser.visiting(chromium) as visit:
        yield visit
        assert visit.errors == []


@pytest.fixture
def page(visit):
    return visit.page
