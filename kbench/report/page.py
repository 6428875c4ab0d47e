"""Writes report.html, which needs no other file, and the CSV beside it."""

import collections
import dataclasses
import itertools
import math
from pathlib import Path
from typing import Any

import jinja2

from ..asv_bridge.progress import notify
from ..asv_bridge.results import Stored
from ..errors import KbenchError
from . import counts, plots, roofline, series, spreadsheet
from .series import Commit, Environment, Series, Step

PAGE, CSV = "report.html", "results.csv"
SCALES = {
    "seconds": ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")),
    "bytes": ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")),
}


def number(value: float | None) -> str:
    """Three significant digits, and no exponent."""
    if value is None:
        return ""
    if value == 0 or math.isinf(value):
        return "∞" if value else "0"
    decimals = 2 - math.floor(math.log10(abs(float(f"{value:.3g}"))))
    return f"{value:,.{max(decimals, 0)}f}"


def quantity(value: float | None, unit: str, exact: bool = False) -> str:
    if value is None:
        return ""
    if exact:  # Rounding could make the two sides of a step look alike.
        return f"{value:,.15g} {'B' if unit == 'bytes' else unit}"
    scales = SCALES.get(unit, ((1, "" if unit == "ratio" else unit),))
    scale, name = next((each for each in scales if abs(value) >= each[0]), scales[-1])
    return f"{number(value / scale)} {name}".strip()


@dataclasses.dataclass(frozen=True)
class Change:
    """The steps that share a place in the history, worst first."""

    commit: Commit
    last_before: Commit
    steps: list[Step]
    machine_moved: bool

    @property
    def standing(self) -> list[Step]:
        return [step for step in self.steps if step.worse and not step.undone]


def _changes(environment: Environment) -> list[Change]:
    def place(step: Step) -> tuple[Commit, Commit]:
        return step.commit, step.last_before

    found = (step for each in environment.series.values() for step in each.steps())
    changes = []
    for ends, group in itertools.groupby(sorted(found, key=place, reverse=True), place):
        every = sorted(group, key=lambda step: (not step.worse, step.undone, -step.factor))
        if ours := [step for step in every if not step.series.is_limit]:
            changes.append(Change(*ends, ours, machine_moved=len(ours) < len(every)))
    return changes


def _ending_in(status: str, environment: Environment) -> list[tuple[Series, Commit]]:
    """The series whose last result has that status, each with the commit at which that began."""
    found = []
    for _, each in sorted(environment.series.items()):
        if last := list(itertools.takewhile(lambda p: p.case.status == status, each.points[::-1])):
            found.append((each, last[-1].commit))
    return found


def _section(environment: Environment) -> dict[str, object]:
    kernels, roofs = roofline.kernels(environment), roofline.roofs(environment)
    commits, changes = sorted(environment.commits), _changes(environment)
    return {
        "name": environment.name,
        "labels": {key: value for key, value in environment.labels.items() if value},
        "commits": commits,
        "kernels": kernels,
        "roofs": roofs,
        "roofline": plots.roofline(kernels, roofs),
        "rates": [(kernel, plots.rates(kernel, commits)) for kernel in kernels if commits[1:]],
        "changes": changes,
        "standing": sum(len(change.standing) for change in changes),
        "breaks": collections.Counter(c for x in environment.series.values() for c in x.breaks()),
        "roofs_for": lambda kernel: roofline.roofs_for(kernel, environment),
        "failing": _ending_in("failed", environment),
        "lost": _ending_in("lost", environment),
        "unbuilt": environment.unbuilt,
    }


def _read_counts(conf: Any, stored: Stored) -> tuple[counts.Counts, list[str]]:
    try:
        known = counts.read(Path(conf.benchmark_dir))
    except KbenchError as error:
        return {}, [f"There are no rates, because {error}"]
    rated = {count.benchmark for count in known.values()} & stored.benchmarks.keys()
    changed = {
        f"{name.rpartition('.')[0]} {series.readable(workload)}"
        for name in rated
        for workload in stored.benchmarks[name]["params"][0]
        if (name, stored.benchmarks[name]["version"], workload) not in known
    }
    return known, [f"{name} has no rates: it has changed since it ran" for name in sorted(changed)]


def write(conf: Any, stored: Stored) -> tuple[Path, list[Environment]]:
    known, without_rates = _read_counts(conf, stored)
    environments, left_out = series.collect(conf, stored, known)
    for line in without_rates:
        notify(line)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"number": number, "quantity": quantity, "log10": math.log10}
    text = templates.get_template(PAGE).render(
        project=conf.project,
        csv=CSV,
        notes=[*stored.problems, *left_out, *without_rates],
        sections=list(map(_section, environments)),
        colours=plots.COLOURS,
        other_baseline=plots.OTHER_BASELINE,
    )
    folder = Path(conf.html_dir)
    spreadsheet.write(folder / CSV, environments)
    (folder / PAGE).write_text(text, "utf-8", errors="replace")
    return folder / PAGE, environments
