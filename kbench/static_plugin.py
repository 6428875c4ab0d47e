"""The second plugin of asv.static.conf.json: its environments run the static series alone."""

from .asv_bridge.patches import keep_to_static_series as setup

__all__ = ["setup"]
