"""The stored results of two commits, case by case, judged as `asv compare` marks them.

asv would take a result's samples for independent ones, and knows nothing of controls and breaks.
"""

import dataclasses
import math
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from asv import _stats, util
from asv.console import log
from asv.results import iter_results_for_machine_and_hash

from ..model.cases import Benchmark, case_name, is_noisy
from ..model.results import Result, origin
from ..project.config_file import MALFORMED
from ..project.project import Project
from ..stats.design import are_different
from .doubts import is_cleared
from .store import reading

NOT_RUN = Result(math.nan)


class Key(NamedTuple):
    case: str
    place: str  # Its machine and environment.
    benchmark: str


def results_of(
    project: Project, machine: str | None, commit: str, env_names: Collection[str] | None
) -> dict[Key, Result]:
    by_key = {}
    for asvs in iter_results_for_machine_and_hash(project.asv.results_dir, machine, commit):
        try:
            by_benchmark = reading.every_result(asvs, project)
        except MALFORMED as error:
            log.warning(reading.problem(Path(asvs._filename), error, project.settings))
            continue
        if env_names is not None and asvs.env_name not in env_names:
            continue
        place = f"{asvs.params['machine']}/{asvs.env_name}"
        for benchmark, results in by_benchmark.items():
            for params, result in results.items():
                by_key[Key(case_name(benchmark, params), place, benchmark)] = result
    if not by_key:
        raise util.UserError(f"Did not find results for commit {commit}")
    return by_key


def _read_again(result: Result, commit: str) -> Result | None:
    """Returns what a result's run read at a commit across a break, if it measured that."""
    return next((again for other, again in result.bridges() if other.startswith(commit)), None)


@dataclasses.dataclass(frozen=True)
class Pair:
    a: Result
    b: Result

    @property
    def are_numbers(self) -> bool:
        return self.a.number is not None and self.b.number is not None

    @property
    def lies_across_a_break(self) -> bool:
        return self.are_numbers and origin(self.a.record) != origin(self.b.record)

    @property
    def is_incomparable(self) -> bool:
        return self.lies_across_a_break or len({self.a.version, self.b.version} - {None}) > 1

    def on_one_scale(self, at_a: str, at_b: str) -> "Pair":
        """Returns the two, or one of them and the other commit as its run measured that again."""
        if not self.is_incomparable:
            return self
        if again := _read_again(self.b, at_a):
            return Pair(again, self.b)
        return Pair(self.a, _read_again(self.a, at_b) or self.b)

    def _surely_differ(self) -> bool:
        a, b = self.a, self.b
        if a.record and b.record:
            if a.record.is_paired and b.record.is_paired:
                return are_different(a.value, a.record, b.value, b.record)
            if not a.record.origin and len({*(a.samples or ()), *(b.samples or ())}) <= 2:
                return True  # Both repeat exactly.
        if not (a.spread and b.spread) or 1 in (a.spread.repeat, b.spread.repeat):
            return True
        of_a, of_b = dataclasses.asdict(a.spread), dataclasses.asdict(b.spread)
        return bool(_stats.is_different(a.samples, b.samples, of_a, of_b))  # asv's own test.

    def mark_and_ratio(self, factor: float, use_stats: bool) -> tuple[str, str]:
        a, b = self.a.value, self.b.value
        ratio = f"{b / a:.2f}" if self.are_numbers and a else "n/a"
        if self.is_incomparable:
            return "x", ratio
        if (a is None) != (b is None):
            return "!" if b is None else "*", ratio
        if not self.are_numbers or min(a, b) >= max(a, b) / factor:
            return " ", ratio
        if use_stats and not self._surely_differ():
            return " ", f"~{ratio}"
        return "+" if b > a else "-", ratio

    def is_judged(self, mark: str, benchmark: Benchmark, factor: float) -> bool:
        """Returns whether its row shows a change, or else rules a large slowdown out."""
        a, b = self.a, self.b
        if mark != " " or a.is_skipped:  # A new case has nothing to be slower than.
            return mark != "x"
        if b.value is None or b.is_skipped:
            return False
        if not (benchmark and is_noisy(benchmark) and self.are_numbers and a.value > 0):
            return True
        if not (a.record and b.record and a.record.is_paired):
            return False
        return is_cleared(a.value, a.record, b.value, b.record, factor - 1)
