"""A series as the page's script reads it, in few bytes."""

import base64
import gzip
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...history.acceptance import Acceptance
from ...history.series import Commit, Point, Series
from ...history.steps import Step
from ...model.results import Result
from ...units import quantity
from .. import changes
from . import tables

Places = Mapping[Commit, int]
# Neighbouring commits often share a result, so a row stands for a run of them, from `first` to
# `last`. `value` may be an outcome, and `above` and `below` are the 99% interval as factors.
OF_A_RESULT = "first", "last", "value", "cause", "raw", "above", "below", "level", "origin"
# What the interval of a ratio needs. A result that is not paired has none of it.
OF_A_RECORD = (
    "group",
    "control",
    "carriedFreedom",
    "freedom",
    "error",
    "controlError",
    "inherited",
    "transient",
)
# These keep growing, and so compress better as differences.
SUMMED = "first", "last", "group", "control", "carriedFreedom"
# An interval with a wider factor tells nothing. `above` is then TOO_FEW_SAMPLES.
WIDEST, TOO_FEW_SAMPLES = 10, -1


def packed(text: str) -> str:
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def _short(value: float, series: Series) -> float:
    """Returns the value with fewer digits, unless that would round the printed figure twice."""
    short, unit = float(f"{value:.6g}"), series.case.unit
    is_safe = series.case.is_noisy and quantity(short, unit) == quantity(value, unit)
    return short if is_safe else value


def _variance(value: float) -> float:
    """Returns a variance in few digits. The page subtracts two, so a large one keeps more."""
    return float(f"{value:.3g}") if value < 1e-3 else round(value, 6)


def _reach(result: Result, series: Series) -> tuple[float, float]:
    """Returns the factors by which the interval lies above the value, and below it."""
    spread, value = result.spread, result.value
    if not (spread and spread.ci_99_b and value > 0):
        return 1.0, 1.0
    is_lone = series.case.is_noisy and spread.repeat == 1
    low, high = spread.ci_99_a or 0, spread.ci_99_b
    if is_lone or low < value / WIDEST or high > value * WIDEST:
        return TOO_FEW_SAMPLES, TOO_FEW_SAMPLES
    return round(high / value, 3), round(value / low, 3)


def _facts(point: Point, series: Series, numbers: dict[str, int]) -> list[Any]:
    """Returns a point's row, from `value` on. `numbers` stand for the long names of groups."""
    if (value := point.result.number) is None:
        return [point.result.outcome, point.result.cause]
    record, (above, below) = point.result.record, _reach(point.result, series)
    # As a `raw` or a `below`, 0 means that it equals the column before.
    raw = _short(point.raw, series) if point.raw and point.raw != value else 0
    facts = [_short(value, series), 0, raw, above, 0 if below == above else below]
    facts += series.level_numbers[point.commit.hash]
    if record and record.is_paired:
        control = numbers.setdefault(record.control, len(numbers))
        group = numbers.setdefault(record.group, len(numbers))
        errors = (float(f"{error:.3g}") for error in (record.error, record.control_error))
        facts += [group, control, record.carried_freedom, record.freedom, *errors]
        facts += map(_variance, (record.inherited, record.transient))
    return facts


def _runs(series: Series, places: Places) -> Iterator[list[Any]]:
    points = {point.commit: point for point in [*series.gaps, *series.points]}
    numbers: dict[str, int] = {}
    known: dict[tuple[int, object], list[Any]] = {}  # Most results are carried over.

    def facts_at(commit: Commit) -> list[Any] | None:
        if not (point := points.get(commit)):
            return None
        key = id(point.result), series.level_numbers.get(commit.hash)
        if key not in known:
            known[key] = _facts(point, series, numbers)
        return known[key]

    for facts, run in itertools.groupby(series.environment.commits, facts_at):
        if facts:
            commits = list(run)
            yield [places[commits[0]], places[commits[-1]], *facts]


def _columns(series: Series, places: Places) -> dict[str, Sequence[Any]]:
    cells = itertools.zip_longest(*_runs(series, places), fillvalue=0)
    columns: dict[str, Sequence[Any]] = dict(zip(OF_A_RESULT + OF_A_RECORD, cells, strict=False))
    for name in filter(columns.__contains__, SUMMED):
        columns[name] = [
            value - previous for previous, value in itertools.pairwise([0, *columns[name]])
        ]
    return columns


def line(
    series: Series, steps: Sequence[Step], acceptance: Acceptance, places: Places
) -> dict[str, Any]:
    """Returns a series' data. Its steps bring their figures, so every view prints the same."""
    choices = itertools.groupby((point.commit for point in series.measured), series.taken_at)
    return {
        "columns": _columns(series, places),
        "threshold": series.threshold,
        "isJudged": series.is_the_projects,
        "address": series.address,
        "took": [[places[next(commits)], name] for name, commits in choices],
        "steps": [
            {
                "ends": [places[step.last_before], places[step.commit]],
                "verdict": step.verdict,
                "size": min(step.factor, 1e300),
                "cells": [tables.verdict(step, acceptance), *changes.figures(step)[1:]],
            }
            for step in steps
        ],
    }
