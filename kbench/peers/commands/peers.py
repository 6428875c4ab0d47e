"""`kbench peers`: the installed kernels beside their peers and the machine's limits."""

import argparse
import json
import os
import shutil
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...errors import KbenchError, cause_in
from ...measure.loop import BlockBegins, take_blocks
from ...model.endings import Ending
from ...model.roofline import Roofs
from ...model.verdicts import Status
from ...project.settings import DATA_CACHE, Settings
from ...stats.design import TARGETS
from ...system.safeguards import say, write_text
from .. import session, targets
from .. import tables as output
from ..protocol import Samples, WorkloadBlock, WorkloadFacts, WorkloadRequests, is_peer
from ..session import Session
from ..targets import UntilDecided

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits 0 if all is well, 1 if a workload fails or a target is missed, 2 on wrong use, and "
        "3 if a target is not judged, as when its peer is not installed."
    )
    add = parser.add_argument
    session.add_arguments(parser)
    add("--json", metavar="F", type=Path, help="write the results to this file too")
    add("--targets", action="store_true", help="judge the CPU speed targets; exit 1 on a miss")
    add("--growth", action="store_true", help="also measure each workload at ten times its size")
    add("--sweep", action="store_true", help="time seeded shapes beside JAX; exit 1 on a miss")
    add("--seconds", type=float, default=2.0, help="time to sample each workload for (default 2)")


class _OneWorkload:
    """A `Batch` of one workload. Each block is a fresh worker that samples all its contenders."""

    def __init__(self, asking: Session, name: str, ours: str, args: argparse.Namespace) -> None:
        self._asking, self._name, self._ours, self._args = asking, name, ours, args
        self.blocks: list[WorkloadBlock] = []
        self.judged: dict[str, list[dict[str, Any]]] = {name: []}
        self.ending: Ending | None = None

    @property
    def samples(self) -> list[Samples]:
        return [block.samples for block in self.blocks]

    @property
    def peers(self) -> list[str]:
        return [name for name in self.blocks[-1].contenders if is_peer(name, self._ours)]

    def has(self, member: str) -> bool:
        return member == self._name

    def take_block(self, wanted: dict[str, None], number: int) -> float:
        self._asking.renew(number)
        seconds, with_targets = self._args.seconds / TARGETS.least_blocks, self._args.targets
        block = self._asking.ask(None, WorkloadRequests.block, self._name, seconds, with_targets)
        if isinstance(block, Ending):
            self.ending = block
            return 0.0
        self.blocks.append(block)
        if with_targets and len(self.blocks) >= TARGETS.least_blocks:
            verdicts = targets.judge_all(block.targets, self.samples, self.peers, self._ours)
            self.judged[self._name] = list(verdicts)
        return 0.0


def _measure(
    asking: Session, name: str, facts: WorkloadFacts, roofs: Roofs, args: argparse.Namespace
) -> dict[str, Any] | Ending:
    """Returns the workload's entry in the JSON, or why it has none."""
    ours = facts.project
    workload = _OneWorkload(asking, name, ours, args)
    for _ in take_blocks([workload], UntilDecided(workload.judged)):
        if workload.ending:
            return workload.ending
    growth = asking.ask(None, WorkloadRequests.growth, name, args.seconds) if args.growth else None
    if isinstance(growth, Ending):
        return growth

    blocks, last = workload.samples, workload.blocks[-1]
    samples, fastest = targets.pooled(blocks), targets.fastest(blocks, workload.peers)
    seconds = {contender: statistics.median(samples[contender]) for contender in last.contenders}
    least_seconds, _ = roofs.least_seconds(facts.flops, facts.bytes_moved, facts.arithmetic)
    return {
        "workload": name,
        "implementation": last.implementation,
        "ours": ours,
        "flops": facts.flops,
        "bytes": facts.bytes_moved,
        "seconds": seconds,
        "samples": samples,
        "blocks": len(blocks),
        "fastest_peer": fastest,
        **targets.speedup(blocks, fastest, ours),
        "roofline_share": least_seconds / seconds[ours],
        "targets": workload.judged[name],
        "missing_rivals": targets.missing_rivals(last.targets if args.targets else (), blocks[0]),
        "growth": growth,
    }


def _status(report: Mapping[str, Any], with_targets: bool) -> Status:
    if report["failed"]:
        return Status.SLOWER
    if not with_targets:  # Then it only measures, and claims nothing.
        return Status.CLEAR
    judged = [target for result in report["results"] for target in result["targets"]]
    missing = [rival for result in report["results"] for rival in result["missing_rivals"]]
    return targets.status(judged, missing)


class _Shapes:
    """A `Batch` of the swept shapes. Each block is one worker, which samples those wanted."""

    def __init__(self, asking: Session, results: Sequence[dict[str, Any]]) -> None:
        self._asking, self._results = asking, results
        self.judged: dict[int, list[Mapping[str, Any]]] = {i: [] for i in range(len(results))}
        self._blocks: list[list[Samples]] = [[] for _ in results]

    def has(self, member: int) -> bool:
        return True

    def take_block(self, wanted: dict[int, None], number: int) -> float:
        self._asking.renew(number)
        for index in wanted:
            self._blocks[index].append(self._asking.need(WorkloadRequests.sample_swept, index))
            self._results[index].update(targets.judge_swept(self._blocks[index]))
            self.judged[index] = targets.of_a_shape(self._results[index])
        return 0.0


def _sweep(asking: Session, report: dict[str, Any], args: argparse.Namespace) -> int:
    results = asking.need(WorkloadRequests.swept)
    if not results:
        ops = {facts.op for facts in asking.need(WorkloadRequests.facts).values()}
        raise KbenchError(f"the sweep has no shapes for {', '.join(sorted(ops))}")
    shapes, blocks = _Shapes(asking, results), 0
    for event in take_blocks([shapes], UntilDecided(shapes.judged)):
        if isinstance(event, BlockBegins):
            blocks = event.number + 1
            say(f"Block {blocks}: {event.waiting} shapes")
        elif args.json and blocks >= TARGETS.least_blocks:
            write_text(args.json, json.dumps(report | {"sweep": results}))
    print(output.sweep(results))
    return targets.status([each for judged in shapes.judged.values() for each in judged])


def _run(asking: Session, report: dict[str, Any], args: argparse.Namespace, cache: Path) -> int:
    facts = asking.need(WorkloadRequests.facts)
    if args.targets and next(iter(facts.values())).platform != "cpu":
        raise KbenchError("the speed targets are for CPUs; KBENCH_DEVICE=cpu measures this one")
    print(output.heading(report), flush=True)
    roofs, buffer_bytes = asking.need(WorkloadRequests.roofs)
    limits = {
        "bytes_per_second": {buffer_bytes: 1e9 * roofs.gbps},
        "flops_per_second": {
            dtype: 1e12 * roofs.tflops(dtype) for dtype in ("float32", "bfloat16", "float16")
        },
    }
    report |= {"results": [], "failed": {}, "limits": limits}
    for name, its_facts in facts.items():
        result = _measure(asking, name, its_facts, roofs, args)
        if isinstance(result, Ending):
            report["failed"][name] = cause_in(result.cause)
            say(f"kbench: {name} failed: {cause_in(result.cause)}")
        else:
            report["results"].append(result)
            print(output.row(result), flush=True)
        shutil.rmtree(cache, ignore_errors=True)
        if args.json:
            write_text(args.json, json.dumps(report))
    print(output.footing(report))
    status = _status(report, args.targets)
    if args.targets:
        if args.json:
            write_text(args.json, json.dumps(report | {"verdict": status.word}))
        print(
            "", output.verdict(report, status, asking.need(WorkloadRequests.suite_size)), sep="\n"
        )
    return status


def main(args: argparse.Namespace, settings: Settings) -> int:
    if args.json and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
        raise KbenchError(f"cannot write {args.json}: it must be a file in a writable folder")
    with session.opened(args, settings) as asking, tempfile.TemporaryDirectory() as folder:
        # The blocks of a workload share its inputs and its reference, which take seconds to make.
        cache = Path(folder, "data")
        if not args.sweep:
            asking.variables.setdefault(DATA_CACHE, str(cache))
        report = {"version": FORMAT_VERSION, **asking.need(WorkloadRequests.setting)}
        return _sweep(asking, report, args) if args.sweep else _run(asking, report, args, cache)
