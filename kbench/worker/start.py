"""The functions with which a worker begins. The command names them, and a child calls them."""

from collections.abc import Collection
from pathlib import Path

from . import preloading
from .adapters.adapted import AdaptedWorker
from .protocol import Birth, SuiteRequests, SuiteSetup
from .serving import packages_for_forks
from .suite import SuiteWorker


def suite_worker(setup: SuiteSetup, birth: Birth) -> SuiteRequests:
    return AdaptedWorker(setup, birth) if setup.is_adapted else SuiteWorker(setup, birth)


def preload_suite(
    root: Path, left_to_forks: Collection[str], withheld: Collection[str]
) -> set[str] | None:
    """Runs in a fork server. Returns the packages then loaded, or None if it cannot fork."""
    preloading.import_suite(root, [*withheld, *left_to_forks])
    return packages_for_forks()
