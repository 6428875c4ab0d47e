"""The cases that the patterns of -b choose among a suite's benchmarks."""

import collections
import dataclasses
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
    names = (pattern.strip("^$") for pattern in patterns if "(" in pattern)
    return [*patterns, *(f"^{re.escape(name)}$" for name in names)]


def check_patterns(patterns: str | list[str]) -> None:
    """Refuses a bad pattern, which asv would meet with a traceback after building."""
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
        of_asv = [name for name, benchmark in self.items() if "adapter" not in benchmark]
        suite = self._project.suite_dir.absolute()
        for name in suite_sources.benchmarks_that_read_the_commit(suite, of_asv):
            self[name]["reads_its_commit"] = True

        cases, names = [], {pattern.strip("^$") for pattern in self.patterns}
        for name, benchmark in sorted(self.items()):
            chosen = self.benchmark_selection[name] or [0]
            for case in Case.all_of(benchmark):
                if case.index in chosen:
                    cases.append(dataclasses.replace(case, is_named=case.name in names))
        return [case for case in cases if with_peaks or not (case.harness and case.is_a_peak)]

    def apply(self, attributes: Mapping[str, Any]) -> None:
        """Sets each benchmark's timeouts and rounds from asv's -a, as asv does."""
        users_of_a_cache = collections.defaultdict(list)
        for benchmark in self.values():
            # A harness class always has a timeout, so there `-a timeout` replaces it.
            given = attributes.get("timeout")
            stated = None if given and "harness" in benchmark else benchmark.get("timeout")
            benchmark["timeout"] = stated or given or self._project.asv.default_benchmark_timeout
            if "rounds" in benchmark:  # asv passes `-a processes=N` under this name too.
                benchmark["rounds"] = attributes.get("rounds", benchmark["rounds"])
            if key := benchmark.get("setup_cache_key"):
                users_of_a_cache[key].append(benchmark)
        for users in users_of_a_cache.values():
            longest = max(
                benchmark.get("setup_cache_timeout") or benchmark["timeout"] for benchmark in users
            )
            for benchmark in users:
                benchmark["setup_cache_timeout"] = longest
