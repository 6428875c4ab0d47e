"""Refuses any asv but the pinned one, before another module reaches for its internals."""

import asv
from asv.util import UserError

from .requirements import PINNED


def require_the_pinned_asv() -> None:
    if asv.__version__ != PINNED["asv"]:
        raise UserError(
            f"kbench needs asv {PINNED['asv']}, and this is {asv.__version__}; "
            "install kernellib's extra [bench]"
        )
