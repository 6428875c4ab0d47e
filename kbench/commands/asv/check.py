"""`asv check`, with the suite imported as it is for a run."""

from typing import Any

from asv.console import log
from asv.environment import get_environments, is_existing_only

from ...measure import discovery as suite


def run(conf: Any, env_spec: list[str] | None = None) -> None:
    environments = list(get_environments(conf, env_spec))
    if is_existing_only(environments):
        conf.dvcs = "none"
    suite.discover(conf, environments, [], None, check=True)
    log.info("No problems found.")
