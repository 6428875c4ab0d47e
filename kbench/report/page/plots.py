"""The roofline, as Plotly's traces. The page gives them their colours."""

import html
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...history.kernels import Kernel
from ...model.roofline import GBPS, TFLOPS, Roofs
from ...units import quantity

MARKERS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "pentagon", "star", "x")


class _Mark(NamedTuple):
    intensity: float  # In FLOP/B.
    tflops: float
    label: str
    is_baseline: bool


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
    symbols = [f"{marker}-open" if mark.is_baseline else marker for mark in marks]
    return {
        "name": html.escape(op),
        "x": [mark.intensity for mark in marks],
        "y": [mark.tflops for mark in marks],
        "mode": "markers",
        "marker": {"symbol": symbols, "size": 8},
        "hoverinfo": "text",
        "hovertext": rates,
        "customdata": [
            f"{op} {mark.label}: {rate} at {quantity(mark.intensity, 'FLOP/B')}"
            for mark, rate in zip(marks, rates, strict=True)
        ],
    }


def _marks(kernel: Kernel) -> Iterator[_Mark]:
    """Yields a kernel's mark and its baseline's, if it has a time and arithmetic to do."""
    reading, workload = kernel.reading, kernel.series.subject_params
    tflops, count = reading.point.tflops, reading.point.count
    if not (tflops and count):
        return
    intensity = count.flops / count.bytes_moved
    yield _Mark(intensity, tflops, f"{workload}, {reading.implementation}", False)
    if reading.baseline and reading.baseline.tflops:
        yield _Mark(intensity, reading.baseline.tflops, f"{workload}, baseline", True)


def roofline(kernels: Sequence[Kernel], roofs: Roofs | None) -> list[dict[str, Any]]:
    """Returns a trace for each op that has marks, and then one for each roof."""
    by_op: dict[str, list[_Mark]] = {}
    for kernel in kernels:
        for mark in _marks(kernel):
            by_op.setdefault(kernel.series.topic, []).append(mark)
    traces = list(map(_trace, by_op, by_op.values(), itertools.cycle(MARKERS)))
    if traces and roofs:
        ridge = roofs.narrow_tflops * 1e3 / roofs.gbps
        shown = [ridge, *(mark.intensity for marks in by_op.values() for mark in marks)]
        traces += _roofs(roofs, min(shown) / 2, max(shown) * 3)
    return traces
