"""Reads asv's configuration without loading its plugins."""

from pathlib import Path
from typing import Any

import msgspec
from asv import util
from asv.config import Config

from ..errors import KbenchError


def settings(path: Path) -> dict[str, Any]:
    """As the file has them, without asv's defaults."""
    try:
        return dict(util.load_json(str(path), Config.api_version, js_comments=True))
    except util.UserError as error:
        raise KbenchError(str(error).splitlines()[0]) from None
    except (ValueError, TypeError) as error:  # asv lets its JSON5 parser's errors through.
        raise KbenchError(
            f"cannot read {path}: {str(error).replace('<string>:', 'line ')}"
        ) from None


# What reading one of asv's files raises if it has the wrong form.
MALFORMED = (
    util.UserError,
    OSError,
    ValueError,
    msgspec.ValidationError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    RecursionError,
)
