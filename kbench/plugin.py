"""The asv plugin, named in asv.conf.json, so that plain asv commands need no wrapper."""

from .asv_bridge.patches import apply as setup

__all__ = ["setup"]
