"""What GitHub Actions gives a job: its variables, its event, and its repository's REST API."""

import dataclasses
import itertools
import json
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import KbenchError
from ..project.settings import Settings
from ..units import one_line

PAGE_SIZE = 100
TIMEOUT_SECONDS = 60


class NotFound(KbenchError):
    pass


@dataclasses.dataclass(frozen=True)
class Job:
    settings: Settings

    def variable(self, name: str) -> str:
        value = self.settings.get(name)
        if not value:
            raise KbenchError(
                f"{name} is not set; this is a step of `kbench init --github`'s workflows"
            )
        return value

    def event(self) -> dict[str, Any]:
        return dict(json.loads(Path(self.variable("GITHUB_EVENT_PATH")).read_bytes()))

    def append(self, name: str, text: str) -> None:
        """Adds a line to the file that a variable such as GITHUB_OUTPUT names."""
        with open(self.variable(name), "a", encoding="utf-8") as file:
            print(text, file=file)

    def call(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        """`path` is below the address of the job's repository."""
        request = urllib.request.Request(
            f"{self.variable('GITHUB_API_URL')}/repos/{self.variable('GITHUB_REPOSITORY')}/{path}",
            None if body is None else json.dumps(body).encode(),
            {"Accept": "application/vnd.github+json", "Content-Type": "application/json"},
            method=method,
        )
        request.add_unredirected_header("Authorization", f"Bearer {self.variable('GITHUB_TOKEN')}")
        try:
            with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            kind = NotFound if error.code == 404 else KbenchError
            cause = one_line(error.read().decode(errors="replace"), 200)
            raise kind(f"GitHub answered {method} {path} with {error.code}: {cause}") from None
        except (OSError, ValueError) as error:
            raise KbenchError(f"GitHub gave no answer to {method} {path}: {error}") from None

    def listed(self, path: str, **query: str) -> Iterator[Any]:
        for page in itertools.count(1):
            paged = urllib.parse.urlencode({**query, "per_page": PAGE_SIZE, "page": page})
            items = self.call("GET", f"{path}?{paged}")
            yield from items
            if len(items) < PAGE_SIZE:
                return
