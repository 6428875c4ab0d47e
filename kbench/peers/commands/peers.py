"""`kbench peers`: the installed kernels beside their peers and the machine's limits."""

import argparse
import json
import os
import shutil
import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import KbenchError
from ...model.cases import cause_in
from ...model.roofline import Roofs
from ...model.verdicts import Status
from ...stats.design import TARGETS
from ...system.safeguards import say, write_text
from .. import session, targets
from .. import tables as output
from ..session import Session
from ..worker import selection, sweep
from ..worker.contenders import is_peer

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits 0 if all is well, 1 if a workload fails or a target is missed, 2 on wrong use, and "
        "3 if a target is not judged, as when its peer is not installed."
    )
    add = parser.add_argument
    selection.add_arguments(parser)
    add("--json", metavar="F", type=Path, help="write the results to this file too")
    add("--targets", action="store_true", help="judge the CPU speed targets; exit 1 on a miss")
    add("--growth", action="store_true", help="also measure each workload at ten times its size")
    add("--sweep", action="store_true", help="time 200 seeded shapes beside JAX; exit 1 on a miss")
    add("--seconds", type=float, default=2.0, help="time to sample each workload for (default 2)")


class _Failure(Exception):
    """Of one workload. The others go on."""


def _ask(asking: Session, *request: Any) -> Any:
    if not (reply := asking.ask(None, *request)).ok:
        raise _Failure(cause_in(reply.value))
    return reply.value


def _measure(
    asking: Session, name: str, facts: Mapping[str, Any], roofs: Roofs, args: argparse.Namespace
) -> dict[str, Any]:
    ours, blocks, judged = facts["project"], list[targets.Samples](), list[dict[str, Any]]()
    while targets.need_another_block(len(blocks), judged):
        asking.renew(len(blocks))
        block = _ask(asking, "block", name, args.seconds / TARGETS.least_blocks, args.targets)
        blocks.append(block["samples"])
        peers = [each for each in block["contenders"] if is_peer(each, ours)]
        if args.targets and len(blocks) >= TARGETS.least_blocks:
            judged = list(targets.judge_all(block["targets"], blocks, peers, ours))
    samples, fastest = targets.pooled(blocks), targets.fastest(blocks, peers)
    seconds = {each: statistics.median(samples[each]) for each in block["contenders"]}
    wanted_targets = block["targets"] if args.targets else ()
    least_seconds, _ = roofs.least_seconds(facts["flops"], facts["bytes"], facts["arithmetic"])
    return {
        "workload": name,
        "implementation": block["implementation"],
        "ours": ours,
        "flops": facts["flops"],
        "bytes": facts["bytes"],
        "seconds": seconds,
        "samples": samples,
        "blocks": len(blocks),
        "fastest_peer": fastest,
        **targets.speedup(blocks, fastest, ours),
        "roofline_share": least_seconds / seconds[ours],
        "targets": judged,
        "missing_rivals": targets.missing_rivals(wanted_targets, blocks[0]),
        "growth": _ask(asking, "growth", name, args.seconds) if args.growth else None,
    }


def _status(report: Mapping[str, Any], with_targets: bool) -> Status:
    if report["failed"]:
        return Status.SLOWER
    if not with_targets:  # Then it only measures, and claims nothing.
        return Status.CLEAR
    judged = [target for result in report["results"] for target in result["targets"]]
    missing = [rival for result in report["results"] for rival in result["missing_rivals"]]
    return targets.status(judged, missing)


def _sweep(asking: Session, report: dict[str, Any], args: argparse.Namespace) -> int:
    """Each block is one worker, which samples every shape that is still undecided."""
    if not (results := asking.need("swept")):
        ops = {each["op"] for each in asking.need("facts").values()}
        raise KbenchError(f"the sweep has no shapes for {', '.join(sorted(ops))}")
    blocks: list[list[targets.Samples]] = [[] for _ in results]
    waiting = list(range(len(results)))
    while waiting:
        asking.renew(number := len(blocks[waiting[0]]))
        say(f"Block {number + 1}: {len(waiting)} shapes")
        for index in waiting:
            blocks[index].append(asking.need("sample_swept", index))
            results[index] |= sweep.judge(blocks[index])
        waiting = [x for x in waiting if targets.need_another_block(number + 1, [results[x]])]
        if args.json and number + 1 >= TARGETS.least_blocks:
            write_text(args.json, json.dumps(report | {"sweep": results}))
    print(output.sweep(results))
    return targets.status(results)


def _run(asking: Session, report: dict[str, Any], args: argparse.Namespace, cache: Path) -> int:
    facts = asking.need("facts")
    if args.targets and next(iter(facts.values()))["platform"] != "cpu":
        raise KbenchError("the speed targets are for CPUs; KBENCH_DEVICE=cpu measures this one")
    print(output.heading(report), flush=True)
    roofs, buffer_bytes = asking.need("roofs")
    limits = {
        "bytes_per_second": {buffer_bytes: 1e9 * roofs.gbps},
        "flops_per_second": {x: 1e12 * roofs.tflops(x) for x in ("float32", "bfloat16", "float16")},
    }
    report |= {"results": [], "failed": {}, "limits": limits}
    for name, own in facts.items():
        try:
            report["results"].append(_measure(asking, name, own, roofs, args))
            print(output.row(report["results"][-1]), flush=True)
        except _Failure as failure:
            report["failed"][name] = str(failure)
            say(f"kbench: {name} failed: {failure}")
        shutil.rmtree(cache, ignore_errors=True)
        if args.json:
            write_text(args.json, json.dumps(report))
    print(output.footing(report))
    status = _status(report, args.targets)
    if args.targets:
        if args.json:
            write_text(args.json, json.dumps(report | {"verdict": status.word}))
        print("", output.verdict(report, status, asking.need("suite_size")), sep="\n")
    return status


def main(args: argparse.Namespace) -> int:
    if args.json and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
        raise KbenchError(f"cannot write {args.json}: it must be a file in a writable folder")
    with session.opened(args) as asking, tempfile.TemporaryDirectory() as folder:
        # The blocks of a workload share its inputs and its reference, which take seconds to make.
        cache = Path(folder, "data")
        if not args.sweep:
            asking.variables.setdefault("KBENCH_DATA_CACHE", str(cache))
        report = {"version": FORMAT_VERSION, **asking.need("setting")}
        return _sweep(asking, report, args) if args.sweep else _run(asking, report, args, cache)
