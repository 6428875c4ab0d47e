"""The report's figures, each as the address of an SVG image that holds the image itself."""

import base64
import io
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from ..measure.roofs import Roofs
from .roofline import BASELINE, DEFAULT, TUNED, XLA, Kernel
from .series import Commit

INK, FAINT, WORSE, BETTER = "#1f2933", "#8a94a0", "#c0392b", "#1e8449"
COLOURS = {**dict.fromkeys(TUNED, "#1769aa"), DEFAULT: "#2a9d8f", XLA: "#e08a1e", BASELINE: FAINT}
OTHER_BASELINE = "#9b7fc4"
MOST_MARKERS = 40
MARKERS = "osD^vP<>Xh"
STYLE: Any = {
    **matplotlib.rcParamsDefault,  # Whatever the user's matplotlibrc says.
    "backend": "svg",
    "svg.fonttype": "none",
    "svg.hashsalt": "kbench",
    "text.parse_math": False,  # A label with dollar signs stays text.
    "font.size": 9,
    "axes.edgecolor": FAINT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e9edf1",
    "axes.axisbelow": True,
}
PLAIN_NUMBERS = FuncFormatter(
    lambda value, _: np.format_float_positional(value, 3, False, False, "-")
)

styled = matplotlib.rc_context(STYLE)


def _address(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(
        image,
        format="svg",
        bbox_inches="tight",
        metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")),
    )
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"


def _draw_roofs(axes: Axes, roofs: Roofs, left: float, right: float) -> None:
    ceilings = {"float32": roofs.float32_tflops}
    if roofs.narrow_tflops > roofs.float32_tflops:
        ceilings["narrower types"] = roofs.narrow_tflops
    for (name, tflops), line in zip(ceilings.items(), ("-", "--"), strict=False):
        x = np.array([left, np.clip(tflops * 1e3 / roofs.gbps, left, right), right])
        label = f"{roofs.gbps:,.1f} GB/s; {tflops:.3g} TFLOP/s in {name}"
        axes.plot(x, np.minimum(x * roofs.gbps / 1e3, tflops), line, color=INK, label=label)


@styled
def roofline(kernels: Sequence[Kernel], roofs: Roofs | None) -> str | None:
    """None if no kernel has both a time and arithmetic to do."""
    figure = Figure((10.5, 4.4))
    axes = figure.add_axes((0.075, 0.11, 0.6, 0.87), xscale="log", yscale="log")
    intensities: dict[str, list[float]] = {}
    ops = sorted({kernel.op for kernel in kernels})
    for kernel in kernels:
        ours, theirs = kernel.rated_point(kernel.implementation), kernel.rated_point(BASELINE)
        if not (ours and ours.count and ours.tflops):
            continue
        x, index = ours.count.flops / ours.count.bytes_moved, ops.index(kernel.op)
        look = {"marker": MARKERS[index % len(MARKERS)], "color": f"C{index % 10}", "ls": ""}
        if theirs and theirs.tflops:
            axes.plot([x, x], [theirs.tflops, ours.tflops], color=look["color"], lw=0.6, alpha=0.5)
            axes.plot(x, theirs.tflops, mfc="white", ms=5, **look)  # type: ignore[arg-type]
        label = None if kernel.op in intensities else kernel.op
        axes.plot(x, ours.tflops, ms=7, zorder=3, label=label, **look)  # type: ignore[arg-type]
        intensities.setdefault(kernel.op, []).append(x)
    if not intensities:
        return None
    shown = [x for each in intensities.values() for x in each]
    shown += [roofs.narrow_tflops * 1e3 / roofs.gbps] if roofs else []
    axes.set_xlim(min(shown) / 2, max(shown) * 3)
    if roofs:
        _draw_roofs(axes, roofs, *axes.get_xlim())
    axes.set(xlabel="FLOP for each byte moved", ylabel="TFLOP/s")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PLAIN_NUMBERS)
        axis.set_minor_formatter("")
    hollow = Line2D([], [], marker="o", color=FAINT, mfc="white", ls="", label="hollow: baseline")
    handles = [*axes.get_legend_handles_labels()[0], hollow]
    figure.legend(handles=handles, loc="upper left", bbox_to_anchor=(0.68, 0.99), frameon=False)
    return _address(figure)


@styled
def rates(kernel: Kernel, commits: Sequence[Commit]) -> str | None:
    """GB/s and TFLOP/s over `commits`. They are proportional, so one line reads on both scales."""
    counts = [point.count for each in kernel.rated.values() for point in each.points if point.gbps]
    if not (counts and (count := counts[-1])):
        return None
    figure = Figure((3.7, 2.1))
    axes = figure.add_axes((0.145, 0.12, 0.675, 0.84))
    places = {commit: x for x, commit in enumerate(commits)}
    for implementation, series in kernel.rated.items():
        colour = COLOURS.get(implementation, OTHER_BASELINE)
        points = sorted([*series.points, *series.gaps], key=lambda point: point.commit)
        x = [places[point.commit] for point in points]
        y = [point.gbps or math.nan for point in points]
        style = "o-" if sum(map(math.isfinite, y)) <= MOST_MARKERS else "-"
        axes.plot(x, y, style, color=colour, ms=3.5, lw=1.2, zorder=2 + (implementation in TUNED))
        if failed := [places[point.commit] for point in series.points if point.case.value is None]:
            axes.plot(failed, [0] * len(failed), "x", color=colour, ms=5, clip_on=False)
        if implementation == kernel.implementation:
            for commit in series.breaks():
                axes.axvline(places[commit] - 0.5, color=FAINT, lw=4, alpha=0.5)
            for step in series.steps():
                axes.axvline(
                    places[step.commit], color=WORSE if step.worse else BETTER, lw=1, ls=":"
                )
    margin = max(0.4, 0.03 * len(commits))
    top = 1.1 * axes.dataLim.y1
    axes.set(xlim=(-margin, len(commits) - 1 + margin), ylim=(0, top), ylabel="GB/s")
    ticks = sorted({0, len(commits) // 2, len(commits) - 1})
    axes.set_xticks(ticks, [commits[x].hash[:7] for x in ticks])
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.yaxis.set_major_formatter(PLAIN_NUMBERS)
    if scale := count.flops / count.bytes_moved / 1e3:
        conversions: Any = (lambda y: y * scale, lambda y: y / scale)
        right = axes.secondary_yaxis("right", conversions)
        right.set_ylabel("TFLOP/s")
        right.yaxis.set_major_locator(MaxNLocator(4))
        right.yaxis.set_major_formatter(PLAIN_NUMBERS)
    return _address(figure)
