"""The results as Markdown tables that also line up in a terminal. They need no library."""

from collections.abc import Sequence
from typing import Any

from ..harness.peers import OURS
from .contenders import is_peer

_RESULTS = {
    "workload": 28,
    "kernel": 10,
    "time": 8,
    "TFLOP/s": 7,
    "GB/s": 6,
    "roofline": 8,
    "speed-up": 8,
    "peers, fastest first": 0,
}
_TARGETS = {"workload": 28, "measured": 39, "against": 31, "speed-up": 8, "target": 6, "": 6}
_GROWTH = {"at ten times the size": 28, "time": 6, "time of a plain pass": 20, "memory": 6}


def _line(columns: dict[str, int], cells: Sequence[str]) -> str:
    padded = (cell.ljust(width) for cell, width in zip(cells, columns.values(), strict=True))
    return f"| {' | '.join(padded)} |"


def _header(columns: dict[str, int]) -> str:
    rule = ["-" * max(width, len(name)) for name, width in columns.items()]
    return f"{_line(columns, list(columns))}\n{_line(columns, rule)}"


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{_figure(seconds * scale)} {unit}"


def heading(report: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    variables = "".join(f"; {name}={value}" for name, value in report["variables"].items())
    return f"{report['device']}; {versions}{variables}\n\n{_header(_RESULTS)}"


def row(result: dict[str, Any]) -> str:
    seconds = result["seconds"]
    peers = sorted(filter(is_peer, seconds), key=seconds.get)
    cells = [
        result["workload"],
        result["implementation"],
        _duration(seconds[OURS]),
        f"{result['flops'] / seconds[OURS] / 1e12:.3f}",
        _figure(result["bytes"] / seconds[OURS] / 1e9),
        f"{result['roofline_share']:.0%}",
        f"{_figure(result['speedup'])}x",
        "; ".join(f"{name} {_duration(seconds[name])}" for name in peers),
    ]
    return _line(_RESULTS, cells)


def footing(report: dict[str, Any]) -> str:
    limits = report["limits"]
    rates = [
        f"{_figure(r / 1e9)} GB/s at {n >> 20} MB" for n, r in limits["bytes_per_second"].items()
    ]
    rates += [f"{_figure(r / 1e12)} TFLOP/s in {t}" for t, r in limits["flops_per_second"].items()]
    lines = ["", f"Roofline: {', '.join(rates)}."]
    judged = [(r["workload"], target) for r in report["results"] for target in r["targets"]]
    if judged:
        lines += ["", _header(_TARGETS)]
    for workload, target in judged:
        ratios = (f"{_figure(target[key])}x" for key in ("speedup", "target"))
        verdict = "met" if target["met"] else "MISSED"
        lines.append(_line(_TARGETS, [workload, target["ours"], target["rival"], *ratios, verdict]))
    grown = [result for result in report["results"] if result["growth"]]
    if grown:
        lines += ["", _header(_GROWTH)]
    for result in grown:
        ratios = (f"{_figure(result['growth'][key])}x" for key in ("time", "plain_pass", "memory"))
        lines.append(_line(_GROWTH, [result["workload"], *ratios]))
    return "\n".join(lines)
