"""Lists the suite's benchmarks, and chooses among their cases."""

import collections
import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from asv import util
from asv.benchmarks import Benchmarks
from asv.console import log
from asv.repo import NoSuchNameError, get_repo

from ..errors import KbenchError
from ..model.arms import Arm
from ..model.cases import Case, cause_in
from ..project import environment, suite_sources
from ..project.adapted import GOOGLE, PYTEST, Adapted
from ..project.building import Builder
from ..system import privacy
from ..system.processes import SERVER_SECONDS, Reply
from . import testbed as runners
from .runner import GivenUp, Runner, Task

COMPLAINS = "complains"


def with_exact_names(patterns: Iterable[str]) -> list[str]:
    """Lets a case's name, as `kbench list` prints it, select that case despite its parentheses."""
    return [*patterns, *(f"^{re.escape(x.strip('^$'))}$" for x in patterns if "(" in x)]


class Selection(Benchmarks):
    """asv's list of benchmarks, with the cases that the patterns of -b choose."""

    def __init__(self, conf: Any, found: Any, patterns: Sequence[str] | None) -> None:
        super().__init__(conf, found, with_exact_names(patterns or ()))
        self.patterns = patterns or ()

    def cases(self) -> list[Case]:
        """A peak would start an accelerator anew, so there it needs a pattern with `peak`."""
        on_cpu = environment.device().platform == "cpu"
        with_peaks = on_cpu or any("peak" in pattern for pattern in self.patterns)
        suite = Path(self.benchmark_dir).absolute()
        own = [name for name, about in self.items() if "adapter" not in about]
        for name in suite_sources.benchmarks_that_read_the_commit(suite, own):
            self[name]["reads_its_commit"] = True
        return [
            case
            for name, about in sorted(self.items())
            for case in Case.all_of(about)
            if case.index in (self.benchmark_selection[name] or [0])
            if with_peaks or not (case.harness and case.is_a_peak)
        ]


def _candidates(conf: Any, commits: Sequence[str]) -> Iterator[str]:
    """In asv's order: the first commit, the tips of the branches, and the other commits."""
    yield from commits[:1]
    for branch in conf.branches:
        with contextlib.suppress(NoSuchNameError):
            yield get_repo(conf).get_hash_from_name(branch)
    yield from commits[1:]


def _listing(arm: Arm, adapted: Adapted, check: bool, runner: Runner) -> Iterator[Reply]:
    """A script may configure JAX as it starts, so each gets a process of its own."""
    requests: list[tuple[Any, ...]] = [("discover",)]
    requests += (("discover_adapted", GOOGLE, [file]) for file in adapted.files.get(GOOGLE, ()))
    if PYTEST in adapted.files:
        requests.append(("discover_adapted", PYTEST, adapted.files[PYTEST]))
    found = []
    for request in requests:
        with contextlib.closing(runner.start(arm, 0, [])) as child:
            reply = child.ask(SERVER_SECONDS, *request)
            is_checked = check and request == ("discover",) and reply.ok and reply.value
            if is_checked and child.ask(SERVER_SECONDS, "check").value is not True:
                reply = Reply(COMPLAINS, f"{child.output()}Benchmark suite check failed.")
        if not reply.ok:
            yield reply
            return
        found += reply.value
    yield Reply("ok", found)


def listed(conf: Any, runner: Runner, arm: Arm, check: bool = False) -> Reply:
    """The benchmarks, as asv lists them. With `check`, it raises what `asv check` complains of."""
    ((_, reply),) = runner.each([Task(functools.partial(_listing, arm, Adapted.of(conf), check))])
    if isinstance(reply, GivenUp):
        raise KbenchError(f"the suite could not be listed: {reply.cause}")
    if reply.status == COMPLAINS:
        raise KbenchError(reply.value)
    return reply


def discover(
    conf: Any,
    environments: Sequence[Any],
    commits: Sequence[str],
    patterns: Sequence[str] | None,
    check: bool = False,
) -> Selection:
    """The suite, as it imports beside the first of the commits that builds and lets it."""
    Benchmarks.check_tree(conf.benchmark_dir, require_init_py=not Adapted.of(conf).files)
    log.info("Discovering benchmarks")
    for env, commit in itertools.product(environments, dict.fromkeys(_candidates(conf, commits))):
        if not (arm := Builder(conf, env).arm(commit)):
            continue
        with runners.opened(conf, environment.platform_of(env)) as runner:
            reply = listed(conf, runner, arm, check)
        if reply.ok:
            # An environment with a compiler and no device runs the static series alone.
            is_static = "KBENCH_STATIC" in env.env_vars
            found = [x for x in reply.value if "compiler" in x or not is_static]
            return Selection(conf, found, patterns)
        if (cause := cause_in(reply.value)).startswith("ManifestError: "):
            raise KbenchError(cause.removeprefix("ManifestError: "))  # No commit can mend it.
        log.error(privacy.without_secrets(reply.value))
        if missing := re.search(r"No module named '(\w+)'", reply.value):
            log.error(
                f'If the suite needs {missing[1]}, add it to "req" in asv.conf.json\'s matrix'
            )
    raise util.UserError("Failed to build the project and import the benchmark suite.")


def discover_one(conf: Any, env: Any, commits: Sequence[str], pattern: str) -> Selection:
    """For a command that takes a single benchmark. Its exact name wins over other matches."""
    found = discover(conf, [env], commits, [pattern])
    if pattern in found:
        return Selection(conf, found._all_benchmarks.values(), [rf"^{re.escape(pattern)}(\(|$)"])
    if len(found) != 1:
        trouble = "matches more than one benchmark" if found else "benchmark not found"
        raise util.UserError(f"'{pattern}' {trouble}")
    return found


def set_timeouts(benchmarks: Benchmarks, attributes: Mapping[str, Any], usual: float) -> None:
    """As asv does. A harness class always has a timeout, so there `-a timeout` replaces it."""
    given, of_caches = attributes.get("timeout"), collections.defaultdict(list)
    for about in benchmarks.values():
        own = None if given and "harness" in about else about.get("timeout")
        about["timeout"] = own or given or usual
        of_caches[about.get("setup_cache_key")].append(about)
    for users in (users for key, users in of_caches.items() if key):
        longest = max(x.get("setup_cache_timeout") or x["timeout"] for x in users)
        for about in users:
            about["setup_cache_timeout"] = longest
