"""The asv plugin, named in asv.conf.json, so that plain asv commands need no wrapper."""

from . import report
from .asv_bridge import patches


def setup() -> None:
    patches.apply()
    patches.publish_with(report.write)
