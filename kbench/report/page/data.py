"""What the page's script needs. Each subject's results are packed, and opened only when shown."""

import collections
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...history.kernels import Kernel, roofs
from ...history.regressions import Verdict
from ...history.series import DEFAULT, ON_DEVICE, TO_COMPLETION, Environment, Series, description
from ...model.cases import KINDS
from ...model.roofline import GBPS, TFLOPS, Shapes, rate_unit
from ...stats.design import HISTORY
from ...stats.estimates import Estimate
from .. import entries
from . import lines, plots, tables, words

MOST_FREEDOM = 1000  # Student's t hardly changes beyond it.


def _chart(series: Series) -> dict[str, Any]:
    """Returns a chart's description. One that has `work` shows that work over the time."""
    rate = rate_unit(series.name)  # A control would scale a limit's changes away.
    return {
        "label": series.label,
        "kind": series.case.kind,
        "isNoisy": series.case.is_noisy,
        "about": description(series.benchmark),
        "of": series.method,
        **({"unit": rate, "work": 1, "isRaw": True} if rate else {"unit": series.case.unit}),
    }


def _rates(kernel: Kernel) -> Iterator[tuple[str, dict[str, Any]]]:
    if count := kernel.reading.point.count:
        for unit, work in ((GBPS, count.bytes_moved / 1e9), (TFLOPS, count.flops / 1e12)):
            if work:
                yield unit, _chart(kernel.series) | {"label": unit, "unit": unit, "work": work}


def _rows(kernel: Kernel, verdict: Verdict) -> list[list[str]]:
    rows = {
        name: [name, *tables.kernel_cells(reading), entries.age(verdict, reading.point.commit)]
        for name, reading in kernel.readings.items()
    }
    if default := kernel.readings.get(DEFAULT):
        chosen = kernel.times[DEFAULT].taken_at(default.point.commit)
        if chosen in rows and rows[chosen][1:] == rows[DEFAULT][1:]:
            rows[chosen][0] += f" = {rows.pop(DEFAULT)[0]}"
    return list(rows.values())


def _usual_first(series: Series) -> tuple[Any, ...]:
    is_kernels = series.method in (ON_DEVICE, TO_COMPLETION)
    is_whole = series.method.endswith("to_completion")
    return KINDS.index(series.case.kind), not is_kernels, not is_whole, series.method


def _share_columns(by_implementation: Mapping[str, dict[str, Any]]) -> None:
    """Where `default` always took one implementation, puts that one's name for its results."""
    for line in by_implementation.values():
        for _, name in line["took"]:
            if by_implementation.get(name, {}).get("columns") == line["columns"]:
                line["columns"] = name


def _subject(
    every: Sequence[Series],
    shapes: Shapes,
    environments: Sequence[Environment],
    line_of: Callable[[Series], dict[str, Any]],
) -> dict[str, Any]:
    """Returns one subject's data.

    `charts` and `results` are by environment. An environment's first chart is its usual one.
    """
    charts: dict[int, dict[str, Any]] = collections.defaultdict(dict)
    results: dict[int, dict[str, Any]] = collections.defaultdict(dict)
    for series in sorted(every, key=_usual_first):
        number = environments.index(series.environment)
        charts[number].setdefault(series.method, _chart(series))
        results[number].setdefault(series.method, {})[series.implementation] = line_of(series)
    for by_method in results.values():
        for by_implementation in by_method.values():
            _share_columns(by_implementation)
    first = every[0]
    return {
        "title": f"{first.topic} {first.subject_params}".strip(),
        "shapes": shapes.get((first.owner, first.case.params.get("workload", "")), ""),
        "about": description(min(every, key=_usual_first).benchmark, of_its_class=True),
        "topic": first.topic,
        "charts": charts,
        "kernel": {},
        "results": lines.packed(json.dumps(results, separators=(",", ":"))),
    }


def _subjects(
    verdict: Verdict, kernels: Sequence[Sequence[Kernel]], shapes: Shapes, places: lines.Places
) -> dict[str, Any]:
    """Returns each subject's data. A subject is a workload, or a class with its parameters."""
    steps, by_subject = collections.defaultdict(list), collections.defaultdict(list)
    for step in verdict.steps:
        steps[step.series].append(step)
    for series in verdict.series:
        by_subject[series.subject].append(series)

    def line_of(series: Series) -> dict[str, Any]:
        return lines.line(series, steps[series], verdict.acceptance, places)

    subjects = {
        name: _subject(every, shapes, verdict.environments, line_of)
        for name, every in by_subject.items()
    }
    titles = collections.Counter(subject["title"] for subject in subjects.values())
    for name, subject in subjects.items():
        if titles[subject["title"]] > 1:
            subject["title"] += f" ({by_subject[name][0].owner})"
    for number, of_one_environment in enumerate(kernels):
        for kernel in of_one_environment:
            subject = subjects[kernel.series.subject]
            subject["charts"][number] |= _rates(kernel)
            subject["kernel"][number] = {
                "series": kernel.series.method,
                "rows": _rows(kernel, verdict),
            }
    return dict(sorted(subjects.items(), key=lambda item: item[1]["title"].lower()))


def of(verdict: Verdict, kernels: Sequence[Sequence[Kernel]], shapes: Shapes) -> dict[str, Any]:
    commits = sorted(
        {commit for environment in verdict.environments for commit in environment.commits}
    )
    places = {commit: place for place, commit in enumerate(commits)}
    margins = (HISTORY.interval(Estimate(0, 1, df, 0))[1] for df in range(1, MOST_FREEDOM + 1))
    ops = sorted({kernel.series.topic for kernel in itertools.chain(*kernels)})
    return {
        "commits": [
            [commit.hash, commit.subject, verdict.age(commit), verdict.marks.get(commit, "")]
            for commit in commits
        ],
        "environments": [
            {
                "name": environment.name,
                "commits": [places[commit] for commit in environment.commits],
                "unbuilt": {places[commit]: cause for commit, cause in environment.unbuilt.items()},
                "roofline": plots.roofline(its_kernels, roofs(environment), ops, verdict),
            }
            for environment, its_kernels in zip(verdict.environments, kernels, strict=True)
        ],
        "subjects": _subjects(verdict, kernels, shapes, places),
        "suiteCases": len(verdict.suite),
        "implementations": sorted({series.implementation for series in verdict.series}),
        "kinds": KINDS,
        "outcomes": entries.OUTCOMES,
        "words": words.WORDS,
        "interval": words.INTERVAL,
        "tooFewSamples": lines.TOO_FEW_SAMPLES,
        "summed": lines.SUMMED,
        "kernelColumns": tables.KERNEL_COLUMNS,
        # In standard errors, from one degree of freedom on.
        "margins": [round(margin, 5) for margin in margins],
    }
