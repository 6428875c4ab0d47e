import pytest

from tests.kbench.ci.api import REPOSITORY, Api, token


@pytest.fixture
def api():
    with Api() as server:
        yield server
        server.shutdown()


@pytest.fixture
def job(api, monkeypatch):
    """This process is a step of a job that may comment and build Pages."""
    granted = token({"pull-requests": "write", "pages": "write"})
    variables = {"ACTIONS": "true", "API_URL": api.url, "REPOSITORY": REPOSITORY, "TOKEN": granted}
    for name, value in variables.items():
        monkeypatch.setenv(f"GITHUB_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
