"""The speed targets on a CPU, and the yardsticks that some of them are set against."""

import dataclasses
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ..harness import Sampler
from .contenders import JAX, OURS, PREPARED, Contenders, timed
from .sampling import paired_ratio

DISPATCH = "one jitted dispatch"
MAX = "jnp.max"
DOUBLE = "NumPy's x * 2"
SCATTER = "the float32 scatter"
TENFOLD_POOL = "kernellib, prepared, ten times the pool"
BFLOAT16 = "kernellib, bfloat16"


@dataclasses.dataclass(frozen=True)
class Target:
    """`ours` is to be `least` times as fast as `rival`, in the fastest of the rival's forms."""

    rival: str
    least: float
    ours: str = OURS


_NARROW_ARGMAX = Target(JAX, 25), Target("PyTorch", 10)
_ROPE = Target(JAX, 4), Target(DOUBLE, 1 / 1.3)
_ONE_TOKEN = Target(SCATTER, 1.2, PREPARED), Target(PREPARED, 1 / 1.2, TENFOLD_POOL)
TARGETS = {
    "rope.bhsd_f32": _ROPE,
    "rope.bhds_f32": _ROPE,
    "argmax.rows_bf16": _NARROW_ARGMAX,
    "argmax.rows_f16": _NARROW_ARGMAX,
    "argmax.vocabulary_bf16": _NARROW_ARGMAX,
    "argmax.vocabulary_f16": _NARROW_ARGMAX,
    "argmax.rows_f32": (Target("NumPy", 1.2), Target(MAX, 1 / 1.3)),
    "segmented_matmul.1024_f32": (
        Target(f"{JAX}, ragged_dot", 20),
        Target(JAX, 1.5),
        Target("NumPy", 1),
        Target(OURS, 1, BFLOAT16),
    ),
    "paged_write.token_f32": _ONE_TOKEN,
    "paged_write.token_bf16": _ONE_TOKEN,
    "fromdense.2000_f32": (Target(JAX, 50), Target("PyTorch", 4)),
    "todense.2000_f32": (Target("SciPy", 1),),
    "matvec.100000_bcoo_f32": (Target(JAX, 2),),
    "matvec.100000_bcsr_f32": (Target("SciPy", 1.2),),
}


def yardsticks(contenders: Contenders) -> Iterator[tuple[str, Sampler]]:
    """What this workload's targets name, other than its contenders."""
    workload: Any = contenders.workload

    def variant(**changes: Any) -> Contenders:
        return Contenders(
            dataclasses.replace(workload, label=f"{workload.label}_variant", **changes)
        )

    makers = {
        DISPATCH: lambda: timed(jax.jit(lambda x: x + 1), jnp.zeros(())),
        MAX: lambda: timed(jax.jit(lambda x: x.max(workload.axis)), contenders.args[0]),
        DOUBLE: lambda: timed(lambda: contenders.host[0] * 2),
        SCATTER: lambda: variant(dtype="float32").jitted("baseline"),
        TENFOLD_POOL: lambda: variant(pages=10 * workload.pages).prepared(),
        BFLOAT16: lambda: variant(dtype="bfloat16").jitted(None),
    }
    targets = TARGETS.get(workload.name, ())
    named = {name for target in targets for name in (target.rival, target.ours)} or {DISPATCH}
    return ((name, make()) for name, make in makers.items() if name in named)


def judge(name: str, samples: Mapping[str, list[float]], peers: list[str]) -> list[dict[str, Any]]:
    """A row for each target whose rival ran. Without one of its own, a workload is to be as fast as
    its fastest peer, or within one jitted dispatch of it.
    """

    def fastest(names: list[str]) -> str:
        return min(names, key=lambda name: statistics.median(samples[name]))

    def row(target: Target, rival: str) -> dict[str, Any]:
        ratio = paired_ratio(samples[rival], samples[target.ours])
        names = {"ours": target.ours, "rival": rival}
        return names | {"speedup": ratio, "target": target.least, "met": ratio >= target.least}

    if name not in TARGETS:
        rival = fastest(peers)
        allowance = paired_ratio(samples[DISPATCH], samples[rival])
        return [row(Target(rival, 1 / (1 + allowance)), rival)]
    rows = []
    for target in TARGETS[name]:
        # JAX's forms have targets of their own.
        forms = [x for x in peers if x.startswith(f"{target.rival},")]
        forms = [] if target.rival == JAX else forms
        if target.rival in samples:
            rows.append(row(target, fastest([target.rival, *forms])))
    return rows
