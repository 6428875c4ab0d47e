"""The table of `asv compare` and `asv continuous`, in asv's layout.

asv would take a result's samples for independent ones, and knows nothing of controls and breaks.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import tabulate
from asv import _stats, util
from asv.benchmarks import Benchmarks
from asv.console import log
from asv.results import iter_results_for_machine_and_hash
from asv_runner.console import color_print
from asv_runner.statistics import get_err

from ...history.doubts import is_cleared
from ...model.cases import case_name, is_noisy
from ...model.results import Record, origin
from ...model.verdicts import Status
from ...report.asv_values import readable
from ...stats.design import are_different
from ...units import counted

# The sections of --split, by the marks that each one holds.
SECTIONS = {
    "-*": "Benchmarks that have improved:",
    " ": "Benchmarks that have stayed the same:",
    "+!": "Benchmarks that have got worse:",
    "x": "Benchmarks that are not comparable:",
}


class _Value(NamedTuple):
    """One case at one commit. The value is None for a failure, and NaN if it did not run."""

    value: Any = math.nan
    stats: Mapping[str, Any] | None = None
    samples: list[float] | None = None
    version: str | None = None

    @property
    def has_run(self) -> bool:
        return self.value == self.value

    @property
    def record(self) -> Record | None:
        return Record.of(self.stats)

    def bridge_to(self, commit: str) -> "_Value | None":
        """Returns what this result's run read at a commit across a break, if it measured that."""
        record = self.record
        for bridge in record.bridges if record else ():
            if record and bridge.commit.startswith(commit):
                stats = {"record": record.across(bridge).stored()}
                return _Value(bridge.value, stats, version=self.version)
        return None

    def text(self, benchmark: str, unit: str) -> str:
        has_spread = self.stats and "q_25" in self.stats and not util.is_na(self.value)
        error = get_err(self.value, self.stats) if has_spread else None
        return readable(benchmark, self.value, unit, error)


class _Row(NamedTuple):
    mark: str
    before: str
    after: str
    ratio: str
    name: str


class Outcome(NamedTuple):
    status: Status
    is_better: bool


# A case's name, its machine and environment, and its benchmark.
_Key = tuple[str, str, str]


def _cases(results: Any) -> Iterator[tuple[_Key, _Value]]:
    where = f"{results.params['machine']}/{results.env_name}"
    getters = results.get_result_value, results.get_result_stats, results.get_result_samples
    for name in results.get_all_result_keys():
        params, version = results.get_result_params(name), results.benchmark_version.get(name)
        columns = (get(name, params) for get in getters)
        for case, value, stats, samples in zip(itertools.product(*params), *columns, strict=True):
            yield (case_name(name, case), where, name), _Value(value, stats, samples, version)


def _stored(conf: Any, machine: Any, commit: str, env_names: Any) -> dict[_Key, _Value]:
    found: dict[_Key, _Value] = {}
    for results in iter_results_for_machine_and_hash(conf.results_dir, machine, commit):
        if env_names is None or results.env_name in env_names:
            found.update(_cases(results))
    if not found:
        raise util.UserError(f"Did not find results for commit {commit}")
    return found


def _surely_differ(a: _Value, b: _Value) -> bool:
    if (of_a := a.record) and (of_b := b.record):
        if of_a.is_paired and of_b.is_paired:
            return are_different(a.value, of_a, b.value, of_b)
        if not of_a.origin and len({*(a.samples or ()), *(b.samples or ())}) <= 2:
            return True  # Both repeat exactly.
    if a.stats and b.stats and 1 not in (a.stats.get("repeat"), b.stats.get("repeat")):
        return _stats.is_different(a.samples, b.samples, a.stats, b.stats)  # asv's own test.
    return True


def _lies_across_a_break(a: _Value, b: _Value) -> bool:
    return not (util.is_na(a.value) or util.is_na(b.value)) and origin(a.record) != origin(b.record)


def _are_apart(a: _Value, b: _Value) -> bool:
    return _lies_across_a_break(a, b) or len({a.version, b.version} - {None}) > 1


def _on_one_scale(a: _Value, at_a: str, b: _Value, at_b: str) -> tuple[_Value, _Value]:
    """Returns the two, or one of them and the other commit as its run measured that again."""
    if not _are_apart(a, b):
        return a, b
    if again := b.bridge_to(at_a):
        return again, b
    return a, a.bridge_to(at_b) or b


def _is_judged(a: _Value, b: _Value, mark: str, about: Mapping[str, Any], factor: float) -> bool:
    """Whether the row shows a change, or else rules a large slowdown out."""
    if mark != " " or not a.has_run:  # A new case has nothing to be slower than.
        return mark != "x"
    if util.is_na(b.value):
        return False
    if not (about and is_noisy(about) and a.value > 0):
        return True
    of_a, of_b = a.record, b.record
    if not (of_a and of_b and of_a.is_paired):
        return False
    return is_cleared(a.value, of_a, b.value, of_b, factor - 1)


def _mark_and_ratio(a: _Value, b: _Value, factor: float, use_stats: bool) -> tuple[str, str]:
    are_numbers = not (util.is_na(a.value) or util.is_na(b.value))
    ratio = f"{b.value / a.value:.2f}" if are_numbers and a.value else "n/a"
    if _are_apart(a, b):
        return "x", ratio
    if (a.value is None) != (b.value is None):
        return "!" if b.value is None else "*", ratio
    if not are_numbers or min(a.value, b.value) >= max(a.value, b.value) / factor:
        return " ", ratio
    if use_stats and not _surely_differ(a, b):
        return " ", f"~{ratio}"
    return "+" if b.value > a.value else "-", ratio


def _largest_ratio_first(row: _Row) -> float:
    return -math.inf if row.ratio.endswith("n/a") else -float(row.ratio.removeprefix("~"))


def print_table(
    conf: Any,
    hash_1: str,
    hash_2: str,
    factor: float,
    split: bool,
    machine: str | None = None,
    only_changed: bool = False,
    sort: str = "default",
    use_stats: bool = True,
    env_names: Any = None,
    commit_names: Mapping[str, str | None] | None = None,
    cases: Collection[str] | None = None,
) -> Outcome:
    """Prints the cases of those names, or else all that either commit has."""
    benchmarks = Benchmarks.load(conf)
    before, after = (_stored(conf, machine, commit, env_names) for commit in (hash_1, hash_2))
    pairs, bridged = {}, 0
    for key in sorted(before.keys() | after.keys()):
        stored = before.get(key, _Value()), after.get(key, _Value())
        if (cases is None or key[0] in cases) and any(value.has_run for value in stored):
            pairs[key] = _on_one_scale(stored[0], hash_1, stored[1], hash_2)
            bridged += _are_apart(*stored) and not _are_apart(*pairs[key])
    in_one_place = len({where for _, where, _ in pairs}) == 1
    rows, lost, unjudged = [], [], 0
    for (name, where, benchmark), (a, b) in pairs.items():
        if not b.has_run and (cause := (b.stats or {}).get("cause")):
            lost.append(f"\n  {name}: {cause}")
            b = b._replace(value=None)  # As a skip, it would go unmarked.
        mark, ratio = _mark_and_ratio(a, b, factor, use_stats)
        about = benchmarks.get(benchmark, {})
        unjudged += not _is_judged(a, b, mark, about, factor)
        values = (x.text(benchmark, about.get("unit")) for x in (a, b))
        label = name if in_one_place else f"{name} [{where}]"
        rows.append(_Row(mark, next(values), next(values), ratio, label))
    if sort == "ratio":
        rows.sort(key=_largest_ratio_first)

    def heading(word: str, commit: str) -> str:
        name = (commit_names or {}).get(commit)
        return f"{word} [{commit[:8]}] {f'<{name}>' if name else ''}"

    commits = heading("Before", hash_1), heading("After", hash_2)
    headings = ["Change", *commits, "Ratio", "Benchmark (Parameter)"]
    log.flush()
    for marks, title in (SECTIONS if split else {"".join(SECTIONS): "All benchmarks:"}).items():
        if shown := [x for x in rows if x.mark in marks and (x.mark in "+-!" or not only_changed)]:
            if not only_changed:
                color_print(f"\n{title}\n")
            print(tabulate.tabulate(shown, headings, tablefmt="github"))
    if breaks := sum(_lies_across_a_break(*pair) for pair in pairs.values()):
        color_print(
            f"\nx: {breaks} results lie across a break, as no control joins their runs. "
            "`asv continuous` measures both commits together."
        )
    if bridged:
        color_print(
            f"\nThe commits lie across a break in {counted(bridged, 'result')}. There one commit "
            "is shown as it was measured again beside the other, with the same suite."
        )
    if unjudged:
        color_print(
            f"\nNot judged: {unjudged} of {counted(len(rows), 'result')}, which are missing, "
            "unpaired, across a break, or too noisy to rule a large slowdown out."
        )
    if lost:
        color_print(f"\nThese show as failed because they are lost:{''.join(lost)}")
    is_worse = any(row.mark in "+!" for row in rows)
    was_compared = any(a.has_run and b.has_run for a, b in pairs.values())
    status = Status.of(is_worse, is_judged=was_compared and not unjudged)
    return Outcome(status, is_better=any(row.mark in "-*" for row in rows))
