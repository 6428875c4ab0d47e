"""`asv find`: a bisection for the largest change, in which each commit has a control."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from asv import util
from asv.console import log
from asv.repo import get_repo

from ...history.ranges import choose_commits
from ...measure import discovery
from ...measure.options import Options
from ...measure.testbed import Testbed
from ...model.cases import Case
from ...project.project import Project
from .. import entry
from .measuring import EnvironmentRun, machine_and_environments

Values = Mapping[Case, float]


def _rise(a: Values, b: Values, sign: int) -> float:
    """Returns the largest relative change of any case, in the direction of `sign`."""
    pairs = [(a[case], b[case]) for case in a.keys() & b.keys()]
    return max((sign * (new - old) / (abs(old) + abs(new) or 1) for old, new in pairs), default=0)


def bisect(values_at: Callable[[int], Values], count: int, sign: int) -> tuple[int, int]:
    """Returns the places before and after the change. It steps round any that fails."""

    def first_to_run(places: Iterable[int]) -> int | None:
        return next(filter(values_at, places), None)

    low, high = first_to_run(range(count)), first_to_run(reversed(range(count)))
    if low is None or high is None or (low == high and count > 1):
        raise util.UserError("Too many commits failed")
    while True:
        nearest_the_middle = sorted(
            (abs(2 * place - low - high), place) for place in range(low + 1, high)
        )
        middle = first_to_run(place for _, place in nearest_the_middle)
        if middle is None:
            return low, high
        a, b, c = map(values_at, (low, middle, high))
        low, high = (low, middle) if _rise(a, b, sign) >= _rise(b, c, sign) else (middle, high)


def main(
    project: Project, spec: str, bench: str, invert: bool, skip_save: bool, **flags: Any
) -> None:
    # To `asv run`, HEAD is one commit. Here it is a range, as it is to git.
    options = Options("HEAD^0" if spec == "HEAD" else spec, dry_run=skip_save, **flags)
    with entry.alone_with(project) as testbed:
        _find(testbed, bench, invert, options)


def _find(testbed: Testbed, bench: str, invert: bool, options: Options) -> None:
    project = testbed.project
    machine, (env, *_) = machine_and_environments(project, options)
    repo = get_repo(project.asv)
    repo.pull()
    commits = choose_commits(project, repo, options)[::-1]
    if not commits:
        raise util.UserError("No commit hashes selected")
    benchmarks = discovery.discover_one(testbed, env, commits, bench)
    run = EnvironmentRun(testbed, env, machine, benchmarks, options)

    @functools.cache
    def values_at(place: int) -> Values:
        log.info(f"For {project.name} commit {repo.get_decorated_hash(commits[place], 8)}:")
        file, values = run.measure_alone(commits[place]), {}
        failures = run.recording.failures[commits[place]]
        for case in run.recording.cases:
            if (result := file.get(case)) and result.value is not None:
                values[case] = result.value
            elif case.is_timed and failures.get(case.name, "").endswith("the process timed out"):
                values[case] = case.timeout
        return values

    before, after = bisect(values_at, len(commits), -1 if invert else 1)
    if after - before > 1:
        first, last = commits[before + 1][:8], commits[after][:8]
        raise util.UserError(f"The change lies from {first} to {last}. Too many commits failed")
    kind = "improvement" if invert else "regression"
    log.info(f"Greatest {kind} found: {repo.get_decorated_hash(commits[after], 8)}")
