"""The asv plugin, named in asv.conf.json, so that plain asv commands need no wrapper."""

from .project.asv_release import require_the_pinned_asv
from .system import safeguards


def setup() -> None:
    require_the_pinned_asv()
    from .asv_hooks import patches  # Under another asv, this import could fail first.

    safeguards.prepare_process()
    patches.apply()
