"""The roofline, as Plotly's traces. The page gives them their colours."""

import html
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...history.kernels import Kernel
from ...history.regressions import Verdict
from ...history.series import BASELINE
from ...model.roofline import GBPS, TFLOPS, Roofs
from ...units import quantity
from .. import entries

MARKERS = (
    *("circle", "square", "diamond", "triangle-up", "triangle-down", "pentagon", "star", "x"),
    *("cross", "triangle-left", "triangle-right", "hourglass", "bowtie", "hexagram"),
    *("diamond-tall", "diamond-wide", "star-triangle-up", "star-triangle-down", "star-square"),
)


class _Mark(NamedTuple):
    intensity: float  # In FLOP/B.
    tflops: float
    label: str
    implementation: str


def _roofs(roofs: Roofs, left: float, right: float) -> Iterator[dict[str, Any]]:
    ceilings = {"float32": roofs.float32_tflops}
    if roofs.narrow_tflops > roofs.float32_tflops:
        ceilings["narrower types"] = roofs.narrow_tflops
    for (name, tflops), dash in zip(ceilings.items(), ("solid", "dash"), strict=False):
        corners = sorted([left, max(left, tflops * 1e3 / roofs.gbps), right])
        yield {
            "name": f"{quantity(roofs.gbps, GBPS)}; {quantity(tflops, TFLOPS)} in {name}",
            "x": corners,
            "y": [min(intensity * roofs.gbps / 1e3, tflops) for intensity in corners],
            "mode": "lines",
            "line": {"dash": dash, "color": "#8a94a0"},
            "hoverinfo": "skip",
        }


def _trace(op: str, marks: Sequence[_Mark], marker: str) -> dict[str, Any]:
    rates = [quantity(mark.tflops, TFLOPS) for mark in marks]
    symbols = [f"{marker}-open" if mark.implementation == BASELINE else marker for mark in marks]
    return {
        "name": html.escape(op),
        "x": [mark.intensity for mark in marks],
        "y": [mark.tflops for mark in marks],
        "mode": "markers",
        "marker": {"symbol": symbols, "size": 9, "opacity": 0.8},
        "meta": {"op": op, "implementations": [mark.implementation for mark in marks]},
        "hoverinfo": "text",
        "hovertext": rates,
        "customdata": [
            f"{op} {mark.label}: {rate} at {quantity(mark.intensity, 'FLOP/B')}"
            for mark, rate in zip(marks, rates, strict=True)
        ],
    }


def _marks(kernel: Kernel, age: str) -> Iterator[_Mark]:
    """Yields a kernel's mark and its baseline's, if it has a time and arithmetic to do."""
    reading, workload = kernel.reading, kernel.series.subject_params
    tflops, count = reading.point.tflops, reading.point.count
    if not (tflops and count):
        return
    intensity = count.flops / count.bytes_moved
    label = ", ".join(filter(None, [workload, reading.implementation, age]))
    yield _Mark(intensity, tflops, label, reading.implementation)
    if reading.baseline and reading.baseline.tflops:
        yield _Mark(intensity, reading.baseline.tflops, f"{workload}, baseline", BASELINE)


def roofline(
    kernels: Sequence[Kernel], roofs: Roofs | None, ops: Sequence[str], verdict: Verdict
) -> list[dict[str, Any]]:
    """Returns a trace for each op that has marks, and then one for each roof.

    `ops` are those of all environments, so that each has one marker everywhere.
    """
    by_op: dict[str, list[_Mark]] = {}
    for kernel in kernels:
        for mark in _marks(kernel, entries.age(verdict, kernel.reading.point.commit)):
            by_op.setdefault(kernel.series.topic, []).append(mark)
    markers = dict(zip(ops, itertools.cycle(MARKERS)))
    traces = [_trace(op, marks, markers[op]) for op, marks in by_op.items()]
    if traces and roofs:
        ridge = roofs.narrow_tflops * 1e3 / roofs.gbps
        shown = [ridge, *(mark.intensity for marks in by_op.values() for mark in marks)]
        traces += _roofs(roofs, min(shown) / 2, max(shown) * 3)
    return traces
