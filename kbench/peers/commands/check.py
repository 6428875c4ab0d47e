"""`kbench check`: is every kernel right on this device, and how fast is it? It needs only JAX."""

import argparse
import itertools
import json
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any

from ...commands.arguments import positive, writable_file
from ...errors import cause_in
from ...model.endings import Ending
from ...model.verdicts import Status
from ...project.settings import Settings
from ...report.table import Column, Table, as_code
from ...system import safeguards
from ...units import counted, number, quantity
from .. import session
from ..protocol import WorkloadFacts, WorkloadRequests
from ..session import Session
from ..tables import about

FORMAT_VERSION = 1
SECONDS, SECONDS_OF_A_STEP, SECONDS_OF_TIMING = 450, 90, 0.3
# Past the caches, where a kernel's speed shows.
TELLING_BYTES = 256_000_000
FIGURES = [Column(title, is_numeric=True) for title in ("time", "TFLOP/s", "GB/s")]
TABLE = Table([*map(Column, ("workload", "kernel", "result")), *FIGURES, Column("beside")])
RIGHT, DECLINED, FAILED = "right", "declined", "FAILED"
UNCHECKED = {
    "not_reached": "Time ran out before",
    "declined_workloads": "Every kernel declined",
    "declining_kernels": "These kernels declined every workload",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Prints Markdown for a bug report. Exits 0 if all was right, 1 if a kernel was wrong, "
        "crashed or hung, 2 if the device was not reached, and 3 if a workload or an "
        "implementation went unchecked."
    )
    session.add_arguments(parser)
    add = parser.add_argument
    add("--json", metavar="FILE", type=writable_file, help="keep the results here, as they come")
    add("--budget", metavar="SECONDS", type=positive, default=SECONDS, help=f"default: {SECONDS}")
    add(
        "--timeout",
        metavar="SECONDS",
        type=positive,
        default=SECONDS_OF_A_STEP,
        help=f"after which one kernel counts as hung (default: {SECONDS_OF_A_STEP})",
    )


def by_importance(facts: Mapping[str, WorkloadFacts]) -> list[str]:
    """Returns every op's smallest workload, then its smallest large one, and then the rest."""
    by_op: dict[str, list[str]] = {}
    for name in sorted(facts, key=lambda name: facts[name].bytes_moved + facts[name].flops / 100):
        by_op.setdefault(facts[name].op, []).append(name)
    for names in by_op.values():
        telling = [name for name in names[1:] if facts[name].bytes_moved >= TELLING_BYTES]
        names[1:] = dict.fromkeys([*telling[:1], *names[1:]])
    return [name for turn in itertools.zip_longest(*by_op.values()) for name in turn if name]


def _check(
    asking: Session, name: str, facts: WorkloadFacts, timeout: float, end: float
) -> dict[str, Any] | None:
    """Returns the workload's entry in the JSON, or None if time ran out."""
    is_out_of_time = False

    def ask(request: Callable[..., Any], *args: Any) -> tuple[str, Any]:
        nonlocal is_out_of_time
        if is_out_of_time:
            return FAILED, ""
        answer = asking.ask(max(0, min(timeout, end - monotonic())), request, *args)
        if not isinstance(answer, Ending):
            return RIGHT, answer
        is_out_of_time = monotonic() >= end
        return FAILED if answer.is_a_failure else DECLINED, answer.cause

    def admit(implementation: str) -> tuple[str, Any]:
        return ask(WorkloadRequests.admit, implementation, {"implementation": implementation})

    seconds, troubles = {}, {}
    status, cause = ask(WorkloadRequests.load, name)
    if status != RIGHT:
        kernels = {"inputs": (status, cause)}
    else:
        kernels = {
            implementation: admit(implementation) for implementation in facts.implementations
        }
        beside = {"baseline": admit("baseline"), "peers": ask(WorkloadRequests.admit_peers)}
        troubles = {step: cause for step, (status, cause) in beside.items() if status == FAILED}
        status, answer = ask(WorkloadRequests.times, SECONDS_OF_TIMING)
        if status == RIGHT:
            seconds = answer
        else:
            kernels["timing"] = status, answer
    if is_out_of_time:
        return None
    work = {"workload": name, "flops": facts.flops, "bytes": facts.bytes_moved}
    return work | {"seconds": seconds, "kernels": kernels, "troubles": troubles}


def _rows(result: dict[str, Any]) -> list[str]:
    seconds, rows = result["seconds"], []
    peers = sorted((name for name in seconds if name not in result["kernels"]), key=seconds.get)
    beside = [f"{name} {quantity(seconds[name], 'seconds')}" for name in peers]
    for peer, trouble in result["troubles"].items():
        beside.append(as_code(f"{peer} failed: {cause_in(trouble)[:200]}"))
    for kernel, (status, cause) in result["kernels"].items():
        figures, note = ["", "", ""], as_code(cause_in(cause)[:200]) if cause else ""
        if time := seconds.get(kernel):
            rates = result["flops"] / time / 1e12, result["bytes"] / time / 1e9
            figures, note = [quantity(time, "seconds"), *map(number, rates)], "; ".join(beside)
            beside = []
        rows.append(TABLE.markdown_row([result["workload"], kernel, status, *figures, note]))
    return rows


def _failures(results: list[dict[str, Any]]) -> list[tuple[str, str]]:
    return [
        (f"{result['workload']}, {kernel}", cause)
        for result in results
        for kernel, (status, cause) in result["kernels"].items()
        if status == FAILED
    ]


def _unchecked(
    facts: Mapping[str, WorkloadFacts], results: list[dict[str, Any]]
) -> dict[str, list[str]]:
    """Returns the workloads and the implementations of which nothing was shown, by the reason."""
    by_workload = {result["workload"]: set[str]() for result in results}
    by_implementation: dict[str, set[str]] = {}
    for result in results:
        for kernel, (status, _) in result["kernels"].items():
            by_workload[result["workload"]].add(status)
            if kernel in facts[result["workload"]].implementations:
                by_implementation.setdefault(kernel, set()).add(status)
    return {
        "not_reached": sorted(facts.keys() - by_workload.keys()),
        "declined_workloads": [name for name, seen in by_workload.items() if seen <= {DECLINED}],
        "declining_kernels": [
            name for name, seen in by_implementation.items() if seen == {DECLINED}
        ],
    }


def _status(facts: Mapping[str, WorkloadFacts], results: list[dict[str, Any]]) -> Status:
    is_judged = bool(results) and not any(_unchecked(facts, results).values())
    return Status.of(bool(_failures(results)), is_judged)


def _summary(
    facts: Mapping[str, WorkloadFacts],
    results: list[dict[str, Any]],
    suite_size: int,
    seconds: float,
) -> str:
    failures = counted(len(_failures(results)), "failure")
    sentences = [f"{failures} in {counted(len(results), 'workload')}, in {seconds:.0f} s."]
    for reason, names in _unchecked(facts, results).items():
        if names:
            sentences.append(f"{UNCHECKED[reason]}: {', '.join(names)}.")
    status = _status(facts, results)
    if status is Status.CLEAR:
        checked = f"{len(results)} of the suite's {counted(suite_size, 'workload')}"
        sentences.append(f"Clear: every kernel that ran was right, in {checked}.")
    elif status is Status.NOT_JUDGED:
        sentences.append("Not judged.")
    return " ".join(sentences)


def _run(asking: Session, args: argparse.Namespace, started: float) -> Status:
    facts, results = asking.need(WorkloadRequests.facts), list[dict[str, Any]]()
    suite_size = asking.need(WorkloadRequests.suite_size)
    report = {
        "version": FORMAT_VERSION,
        **asking.need(WorkloadRequests.setting),
        "results": results,
    }

    def save() -> None:
        if args.json:
            verdict = {"verdict": _status(facts, results).word, **_unchecked(facts, results)}
            safeguards.write_text(args.json, json.dumps(report | verdict, indent=1))

    print(about(report), "", *TABLE.markdown(), sep="\n")
    save()  # Or an earlier run's file would stand, if time ran out at once.
    for name in by_importance(facts):
        result = _check(asking, name, facts[name], args.timeout, started + args.budget)
        if result is None:
            break
        results.append(result)
        print(*_rows(result), sep="\n", flush=True)
        save()
    for title, cause in _failures(results):
        print(f"\n{title}:\n", *(f"    {line}" for line in cause.splitlines()[-30:]), sep="\n")
    print("", _summary(facts, results, suite_size, monotonic() - started), sep="\n")
    return _status(facts, results)


def main(args: argparse.Namespace, settings: Settings) -> int:
    with session.opened(args, settings) as asking:
        return _run(asking, args, monotonic())
