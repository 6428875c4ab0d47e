"""The cases that the patterns of -b choose among a suite's benchmarks."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from asv.benchmarks import Benchmarks

from ..errors import KbenchError
from ..model.cases import Benchmark, Case
from . import suite_sources
from .project import Project


def with_exact_names(patterns: Iterable[str]) -> list[str]:
    """Lets a case's name, as `kbench list` prints it, select that case despite its parentheses."""
    return [*patterns, *(f"^{re.escape(x.strip('^$'))}$" for x in patterns if "(" in x)]


def check_patterns(patterns: str | list[str]) -> None:
    """asv would find out with a traceback, and only after building an environment."""
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise KbenchError(f"{pattern!r} is not a regular expression: {error}") from None


class Selection(Benchmarks):
    """asv's list of benchmarks. As a mapping it has only those of which a case is chosen."""

    def __init__(
        self, project: Project, benchmarks: Iterable[Benchmark], patterns: Sequence[str] | None
    ) -> None:
        super().__init__(project.asv, benchmarks, with_exact_names(patterns or ()))  # type: ignore[no-untyped-call]
        self._project, self.patterns = project, patterns or ()
        self.of_the_suite: Mapping[str, Benchmark] = self._all_benchmarks

    def cases(self) -> list[Case]:
        # A peak would start an accelerator anew, so there it needs a pattern with `peak`.
        on_cpu = self._project.device().platform == "cpu"
        with_peaks = on_cpu or any("peak" in pattern for pattern in self.patterns)
        of_asv = [name for name, about in self.items() if "adapter" not in about]
        suite = self._project.suite_dir.absolute()
        for name in suite_sources.benchmarks_that_read_the_commit(suite, of_asv):
            self[name]["reads_its_commit"] = True

        cases = []
        for name, about in sorted(self.items()):
            chosen = self.benchmark_selection[name] or [0]
            cases += [case for case in Case.all_of(about) if case.index in chosen]
        return [case for case in cases if with_peaks or not (case.harness and case.is_a_peak)]

    def apply(self, attributes: Mapping[str, Any]) -> None:
        """Sets each benchmark's timeouts and rounds from asv's -a, as asv does."""
        users_of_a_cache = collections.defaultdict(list)
        for about in self.values():
            # A harness class always has a timeout, so there `-a timeout` replaces it.
            given = attributes.get("timeout")
            stated = None if given and "harness" in about else about.get("timeout")
            about["timeout"] = stated or given or self._project.asv.default_benchmark_timeout
            if "rounds" in about:  # asv passes `-a processes=N` under this name too.
                about["rounds"] = attributes.get("rounds", about["rounds"])
            if key := about.get("setup_cache_key"):
                users_of_a_cache[key].append(about)
        for users in users_of_a_cache.values():
            longest = max(about.get("setup_cache_timeout") or about["timeout"] for about in users)
            for about in users:
                about["setup_cache_timeout"] = longest
