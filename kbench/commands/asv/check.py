"""`asv check`, with the suite imported as it is for a run."""

from asv.console import log
from asv.environment import get_environments, is_existing_only

from ...measure import discovery
from ...project.project import Project
from .. import entry
from .measuring import without_git


def main(project: Project, env_spec: list[str] | None = None) -> None:
    with entry.alone_with(project) as testbed:
        environments = list(get_environments(testbed.project.asv, env_spec))
        if is_existing_only(environments):
            testbed = without_git(testbed)
        discovery.discover(testbed, environments, [], None, check=True)
    log.info("No problems found.")
