"""What may be published of a variable's value, and of a message that may quote one."""

import functools
import hmac
import os
import re
import secrets
from collections.abc import Mapping
from pathlib import Path

from .known_settings import KNOWN

# A word of a name, as in MY_API_KEY or GITHUBTOKEN. MAX_TOKENS and KEYS say nothing of the kind.
SECRET_WORD = re.compile(
    r"(?:^|[_-])(?:(?:API|ACCESS|SSH)?KEY|PASS|PWD|PAT|PIN|AUTH|DSN|COOKIE|BEARER|WEBHOOK"
    r"|[A-Z0-9]*(?:TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?))(?:$|[_\d-])",
    re.IGNORECASE,
)
# It lies beside asv's own file of machines, outside any checkout.
KEY_FILE = "~/.asv-machine.key"
HIDDEN = "***"
# A shorter value, such as "1", would match too much of any text.
SHORTEST_SECRET, SHORTEST_VALUE = 4, 8

# A message can be one huge word, so these start only where a word does, or have bounds.
ASSIGNMENT = re.compile(
    r"""(?<![\w-])([\w-]{1,80})(['"]? ?= ?|['"]: ?)("[^"]{0,999}"|'[^']{0,999}'|[^\s,;&)]+)"""
)
USER_OF_A_URL = re.compile(r"(?<=://)[^/\s]+(?=@)")
QUERY_OF_A_URL = re.compile(r"""(://[^\s?'"]{1,999}\?)[^\s'"]+""")
BEARER = re.compile(r"\b(Bearer|Basic) [\w.+/=-]{16,}")
# Letters and digits that switch this often are no word, name or type.
RANDOM_TEXT = re.compile(r"(?<![\w-])(?=(?:[A-Za-z_-]*+\d++[A-Za-z]){4})[\w-]{20,}")
# From the start of an absolute path to its last slash. A folder's name may hold spaces.
FOLDERS = re.compile(r"""(?:^|(?<=[\s'"(=,\[])|(?<=file://))~?/(?:[^\s/'"][^/'"\n:,]{0,255}/)+""")


def says_secret(name: str) -> bool:
    is_the_shells = name == "PWD"
    return not (name in KNOWN or is_the_shells) and bool(SECRET_WORD.search(name))


@functools.cache
def _key(path: Path) -> bytes:
    if not (path.exists() and path.stat().st_size):
        path.touch(0o600)
        path.write_text(secrets.token_hex(32))
    return path.read_bytes()


def digest(name: str, value: str) -> str:
    """Returns a digest of a setting that nobody can test a guess against without the user's key."""
    key = _key(Path(KEY_FILE).expanduser())
    return hmac.new(key, os.fsencode(f"{name}={value}"), "sha256").hexdigest()[:12]


def _without_values(text: str, values: Mapping[str, str]) -> str:
    for name in sorted(values, key=lambda name: -len(values[name])):
        lines = [line for line in values[name].splitlines() if len(line) >= SHORTEST_SECRET]
        for line in lines:
            text = text.replace(line, f"${name}")
    return text


def _hidden_if_secret(assignment: re.Match[str]) -> str:
    name, sign, value = assignment.groups()
    is_to_hide = says_secret(name) and not value.strip("'\"").startswith("$")
    return f"{name}{sign}{HIDDEN}" if is_to_hide else assignment[0]


def without_secrets(text: str, environ: Mapping[str, str]) -> str:
    """Returns the text as a log may show it."""
    text = _without_values(text, {name: environ[name] for name in filter(says_secret, environ)})
    text = USER_OF_A_URL.sub(HIDDEN, text)
    text = BEARER.sub(rf"\1 {HIDDEN}", text)
    return ASSIGNMENT.sub(_hidden_if_secret, text)


def publishable(message: str, environ: Mapping[str, str]) -> str:
    """Returns an error's message without secrets, folders or the values of unknown variables."""
    message = without_secrets(message, environ)
    unknown = {
        name: value
        for name, value in environ.items()
        if name not in KNOWN and not name.startswith(("KBENCH_", "ASV_"))
        if len(value) >= SHORTEST_VALUE and not (value.isalpha() or value.startswith("/"))
    }
    message = _without_values(message, unknown)
    message = QUERY_OF_A_URL.sub(rf"\1{HIDDEN}", message)
    message = FOLDERS.sub("…/", message)
    return RANDOM_TEXT.sub(HIDDEN, message)
