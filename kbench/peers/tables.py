"""What `kbench peers` found, as Markdown tables that also line up in a terminal."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from ..model.verdicts import Status
from ..report.table import Column, Table, as_code
from ..units import counted, number, quantity
from .protocol import is_peer
from .targets import ALLOWED_SECONDS, LEAST_SPEEDUP, of_a_shape


def _table(*columns: tuple[str, int]) -> Table:
    return Table([Column(title, width=max(width, len(title))) for title, width in columns])


_RESULTS = _table(
    *(("workload", 28), ("kernel", 10), ("time", 8), ("TFLOP/s", 7), ("GB/s", 6), ("roofline", 8)),
    *(("speed-up", 8), ("interval", 11), ("peers, fastest first", 0)),
)
_TARGETS = _table(
    *(("workload", 28), ("measured", 39), ("against", 31)),
    *(("speed-up", 8), ("interval", 11), ("target", 6), ("", 9)),
)
_GROWTH = _table(
    ("at ten times the size", 28), ("time", 6), ("time of a plain pass", 0), ("memory", 0)
)


def _speedup(result: Mapping[str, Any]) -> list[str]:
    return [f"{number(result['speedup'])}x", f"{number(result['low'])}-{number(result['high'])}"]


def _verdict(target: Mapping[str, Any]) -> str:
    return str(target["verdict"] if target["met"] else target["verdict"].upper())


def _duration(seconds: float) -> str:
    return quantity(seconds, "seconds")


def about(report: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    variables = "".join(f"; {name}={value}" for name, value in report["variables"].items())
    runtime = f"{report['device']} ({report['runtime']}); Python {report['python']}"
    return f"{runtime}, {versions}{variables}"


def heading(report: dict[str, Any]) -> str:
    return "\n".join([about(report), "", *_RESULTS.markdown()])


def row(result: dict[str, Any]) -> str:
    seconds, ours = result["seconds"], result["ours"]
    peers = sorted((name for name in seconds if is_peer(name, ours)), key=seconds.get)
    cells = [
        result["workload"],
        result["implementation"],
        _duration(seconds[ours]),
        f"{result['flops'] / seconds[ours] / 1e12:.3f}",
        number(result["bytes"] / seconds[ours] / 1e9),
        f"{result['roofline_share']:.0%}",
        *_speedup(result),
        "; ".join(f"{name} {_duration(seconds[name])}" for name in peers),
    ]
    return _RESULTS.markdown_row(cells)


def footing(report: dict[str, Any]) -> str:
    limits = report["limits"]
    rates = [
        f"{number(r / 1e9)} GB/s at {n >> 20} MB" for n, r in limits["bytes_per_second"].items()
    ]
    rates += [f"{number(r / 1e12)} TFLOP/s in {t}" for t, r in limits["flops_per_second"].items()]
    lines = ["", f"Roofline: {', '.join(rates)}."]
    judged = [(r["workload"], target) for r in report["results"] for target in r["targets"]]
    if judged:
        lines += ["", *_TARGETS.markdown()]
    for workload, target in judged:
        outcome = *_speedup(target), f"{number(target['target'])}x", _verdict(target)
        lines.append(_TARGETS.markdown_row([workload, target["ours"], target["rival"], *outcome]))
    grown = [result for result in report["results"] if result["growth"]]
    if grown:
        lines += ["", *_GROWTH.markdown()]
    for result in grown:
        ratios = (f"{number(result['growth'][key])}x" for key in ("time", "plain_pass", "memory"))
        lines.append(_GROWTH.markdown_row([result["workload"], *ratios]))
    return "\n".join(lines)


def verdict(report: dict[str, Any], status: Status, suite_size: int) -> str:
    """Returns how many targets were met, and a line for each peer that a target lacked."""
    results = report["results"]
    lacking: dict[str, list[str]] = {}
    for result in results:
        for rival in result["missing_rivals"]:
            lacking.setdefault(rival, []).append(result["workload"])
    lines = [
        f"{as_code(rival)} is not installed or cannot run here, so these targets are not judged: "
        f"{', '.join(map(as_code, workloads))}."
        for rival, workloads in lacking.items()
    ]
    judged = [target for result in results for target in result["targets"]]
    wanted = len(judged) + sum(map(len, lacking.values()))
    met = sum(target["met"] for target in judged)
    lines.append(
        f"{status.word.capitalize()}: {met} of {counted(wanted, 'target')} met, "
        f"in {len(results)} of the suite's {counted(suite_size, 'workload')}."
    )
    return "\n".join(lines)


def sweep(results: Sequence[Mapping[str, Any]]) -> str:
    """A line for each target that a shape did not meet, and a summary for each rival."""
    lines: list[str] = []
    by_rival: dict[str, list[Mapping[str, Any]]] = {}
    for result in results:
        keys = " ".join(f"{key}={value}" for key, value in result["keys"].items() if key != "label")
        for judged in of_a_shape(result):
            rival = "plain JAX" if judged is result else judged["rival"]
            by_rival.setdefault(rival, []).append(judged)
            if not judged["met"]:
                figures = "{} ({})".format(*_speedup(judged))
                figures += f" beside {rival}, in {result['seconds'] * 1e6:.0f} µs"
                lines.append(f"{_verdict(judged)} {result['op']} {keys}: {figures}")
    for rival, every in by_rival.items():
        speedups = [judged["speedup"] for judged in every]
        lines.append(
            f"Beside {rival}: {sum(judged['met'] for judged in every)} of {len(every)} shapes ran "
            f"at {LEAST_SPEEDUP}x its speed or within {ALLOWED_SECONDS * 1e6:.0f} µs of it. "
            f"The median is {statistics.median(speedups):.2f}x, and the worst {min(speedups):.2f}x."
        )
    return "\n".join(lines)
