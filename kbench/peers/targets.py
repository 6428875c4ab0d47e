"""Judges a workload's speed targets, and makes the yardsticks that some are set against."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..harness import Sampler, limits
from ..harness.peers import DENSE, JAX, READ, Target
from . import machine
from .contenders import Contenders, is_peer, timed
from .sampling import paired_ratio

DISPATCH = "one jitted dispatch"


def yardsticks(contenders: Contenders) -> Iterator[tuple[str, Sampler]]:
    """What this workload's targets name, other than its contenders."""
    workload: Any = contenders.workload
    targets = workload.targets.get(workload.label, ())
    named = {name for target in targets for name in (target.rival, target.ours)}
    if not named:
        yield DISPATCH, timed(jax.jit(lambda x: x + 1), jnp.zeros(()))
    for name in named & {READ, DENSE}:
        forms = machine.reads() if name == READ else machine.dense_products(workload.arithmetic)
        work = workload.bytes_moved() / 1e9 if name == READ else workload.flops() / 1e12
        for number, form in enumerate(forms):
            yield f"{name}, form {number + 1}" if number else name, limits.per(work, 1, form)
    for name, make in workload.yardsticks(contenders).items():
        if name in named:
            yield name, make()


def judge(
    targets: Sequence[Target], samples: Mapping[str, list[float]], peers: list[str], project: str
) -> list[dict[str, Any]]:
    """A row for each target whose rival ran. Without one of its own, a workload is to be as fast as
    its fastest peer, or within one jitted dispatch of it.
    """

    def fastest(names: list[str]) -> str:
        return min(names, key=lambda name: statistics.median(samples[name]))

    def row(target: Target, rival: str) -> dict[str, Any]:
        names = {"ours": target.ours or project, "rival": rival}
        ratio = paired_ratio(samples[rival], samples[names["ours"]])
        return names | {"speedup": ratio, "target": target.least, "met": ratio >= target.least}

    if not targets:
        rival = fastest(peers)
        allowance = paired_ratio(samples[DISPATCH], samples[rival])
        return [row(Target(rival, 1 / (1 + allowance)), rival)]
    rows = []
    for target in targets:
        # JAX's forms have targets of their own.
        forms = [x for x in samples if is_peer(x, project) and x.startswith(f"{target.rival},")]
        forms = [] if target.rival == JAX else forms
        if target.rival in samples:
            rows.append(row(target, fastest([target.rival, *forms])))
    return rows
