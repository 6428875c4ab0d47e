"""The roofline, as Plotly's traces. The page gives them their colours."""

import html
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ...history.kernels import Kernel
from ...model.roofline import GBPS, TFLOPS, Roofs
from ...units import quantity

MARKERS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "pentagon", "star", "x")


def _roofs(roofs: Roofs, left: float, right: float) -> Iterator[dict[str, Any]]:
    ceilings = {"float32": roofs.float32_tflops}
    if roofs.narrow_tflops > roofs.float32_tflops:
        ceilings["narrower types"] = roofs.narrow_tflops
    for (name, tflops), dash in zip(ceilings.items(), ("solid", "dash"), strict=False):
        x = sorted([left, max(left, tflops * 1e3 / roofs.gbps), right])
        yield {
            "name": f"{quantity(roofs.gbps, GBPS)}; {quantity(tflops, TFLOPS)} in {name}",
            "x": x,
            "y": [min(each * roofs.gbps / 1e3, tflops) for each in x],
            "mode": "lines",
            "line": {"dash": dash, "color": "#8a94a0"},
            "hoverinfo": "skip",
        }


def _trace(
    op: str, points: Sequence[tuple[float, float, str, bool]], marker: str
) -> dict[str, Any]:
    xs, ys, labels, are_baselines = zip(*points, strict=True)
    rates = [quantity(y, TFLOPS) for y in ys]
    facts = zip(labels, rates, xs, strict=True)
    return {
        "name": html.escape(op),
        "x": xs,
        "y": ys,
        "mode": "markers",
        "marker": {"symbol": [marker + "-open" * x for x in are_baselines], "size": 8},
        "hoverinfo": "text",
        "hovertext": rates,
        "customdata": [f"{op} {x}: {rate} at {quantity(at, 'FLOP/B')}" for x, rate, at in facts],
    }


def roofline(kernels: Sequence[Kernel], roofs: Roofs | None) -> list[dict[str, Any]]:
    """Empty if no kernel has both a time and arithmetic to do. Baselines are hollow."""
    by_op: dict[str, list[tuple[float, float, str, bool]]] = {}
    for kernel in kernels:
        reading = kernel.reading
        if reading.point.tflops and (count := reading.point.count):
            label, x = kernel.series.subject_params, count.flops / count.bytes_moved
            points = by_op.setdefault(kernel.series.topic, [])
            points.append((x, reading.point.tflops, f"{label}, {reading.implementation}", False))
            if reading.baseline and reading.baseline.tflops:
                points.append((x, reading.baseline.tflops, f"{label}, baseline", True))
    traces = list(map(_trace, by_op, by_op.values(), itertools.cycle(MARKERS)))
    if traces and roofs:
        shown = [roofs.narrow_tflops * 1e3 / roofs.gbps, *(x for t in traces for x in t["x"])]
        traces += _roofs(roofs, min(shown) / 2, max(shown) * 3)
    return traces
