"""What GitHub Actions gives a job: its variables, its event, and its repository's REST API."""

import itertools
import json
import os
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import KbenchError
from ..units import one_line

PAGE_SIZE = 100
TIMEOUT_SECONDS = 60


class NotFound(KbenchError):
    pass


def variable(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise KbenchError(
            f"{name} is not set; this is a step of `kbench init --github`'s workflows"
        )
    return value


def event() -> dict[str, Any]:
    return json.loads(Path(variable("GITHUB_EVENT_PATH")).read_bytes())


def append(name: str, text: str) -> None:
    """To the file that a variable such as GITHUB_OUTPUT names."""
    with open(variable(name), "a", encoding="utf-8") as file:
        print(text, file=file)


def call(method: str, path: str, body: dict[str, Any] | None = None) -> Any:
    """`path` is below the address of the job's repository."""
    request = urllib.request.Request(
        f"{variable('GITHUB_API_URL')}/repos/{variable('GITHUB_REPOSITORY')}/{path}",
        None if body is None else json.dumps(body).encode(),
        {"Accept": "application/vnd.github+json", "Content-Type": "application/json"},
        method=method,
    )
    request.add_unredirected_header("Authorization", f"Bearer {variable('GITHUB_TOKEN')}")
    try:
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        kind = NotFound if error.code == 404 else KbenchError
        cause = one_line(error.read().decode(errors="replace"), 200)
        raise kind(f"GitHub answered {method} {path} with {error.code}: {cause}") from None
    except (OSError, ValueError) as error:
        raise KbenchError(f"GitHub gave no answer to {method} {path}: {error}") from None


def listed(path: str, **query: str) -> Iterator[Any]:
    for page in itertools.count(1):
        paged = urllib.parse.urlencode({**query, "per_page": PAGE_SIZE, "page": page})
        yield from (items := call("GET", f"{path}?{paged}"))
        if len(items) < PAGE_SIZE:
            return
