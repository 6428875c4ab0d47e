"""Puts a run's levels on the scale of the results that are already stored."""

import dataclasses
import math
import statistics
import uuid
from collections.abc import Mapping

from ..model.arms import Arm
from ..model.results import UNPAIRED, Record, Result
from ..stats.block_model import Fit
from ..stats.design import Design
from ..stats.estimates import variance_between

# In standard errors. A control and an anchor that disagree by more count as disagreeing by this
# much, so that an odd reading of the anchor cannot look like a step.
LARGEST_DISAGREEMENT = 2.0


def new_name() -> str:
    return uuid.uuid4().hex[:10]


def with_record(result: Result, **changes: object) -> Result:
    record = result.record and dataclasses.replace(result.record, **changes)  # type: ignore[arg-type]
    return dataclasses.replace(result, record=record)


def anchor_weight(control: float, stored: float, anchor: float) -> float:
    """The anchor's share in a run's scale. The control has the rest.

    The arguments are variances: of this run's reading of the control, of the ratio that is stored
    between the two, and of this run's reading of the anchor.

    Inverse-variance weights would give the best scale. But a weight w changes the variance of a
    new result's ratio to the control from `control` to (1 - w)² control + w² (stored + anchor).
    So w is capped where the two are equal: the anchor adds no variance between neighbours.
    With equal errors it settles at a half.
    """
    total = control + stored + anchor
    return min(control + stored, 2 * control) / total if total else 0.0


def _anchored(
    base: Record, scale: float, fit: Fit[Arm], control: Record, arm: Arm, anchor: Result
) -> tuple[Record, float]:
    """Moves the scale that the control gave towards the one that the anchor, at `arm`, gives."""
    old = anchor.record or control
    near, stored, far = base.control_error**2, variance_between(old, control), fit.errors[arm] ** 2
    weight = anchor_weight(near, stored, far)
    limit = LARGEST_DISAGREEMENT * math.sqrt(near + stored + far)
    disagreement = math.log(anchor.value) - fit.levels[arm] - scale
    transient = (1 - weight) ** 2 * (near + stored) + weight**2 * far
    carried = old.carried + old.error**2 + transient
    return (
        dataclasses.replace(base, carried=carried, transient=transient),
        scale + weight * max(-limit, min(limit, disagreement)),
    )


def joined(
    fit: Fit[Arm],
    controls: Mapping[Arm, Result],
    run: int,
    paired: bool,
    design: Design,
    anchor: tuple[Arm, Result] | None = None,
) -> dict[Arm, Result]:
    """A result for each arm of `fit`, scaled to what is stored for the controls and the anchor."""
    alone = len(fit.levels) == 1  # Then its level is the scale, and has no error on it.
    errors, freedom = (dict.fromkeys(fit.errors, 0.0), 0) if alone else (fit.errors, fit.df)
    base, scale = Record(run, "", new_name(), freedom=freedom), 0.0
    if not (paired and (fit.df or (alone and controls))):
        base = dataclasses.replace(base, origin=UNPAIRED)
    elif controls:
        scale = statistics.fmean(math.log(x.value) - fit.levels[at] for at, x in controls.items())
        control = next(iter(controls))
        old = controls[control].record or base
        base = dataclasses.replace(
            base,
            origin=old.origin,
            control=old.group,
            control_error=errors[control],
            carried=old.carried + old.error**2 + errors[control] ** 2,
            carried_freedom=old.carried_freedom + freedom,
            anchor=old.anchor,
            links=old.links + 1,
        )
        if anchor and anchor[0] not in controls:
            base, scale = _anchored(base, scale, fit, old, *anchor)
    order, found = list(fit.levels), {}
    for arm, neighbour in zip(order, [*order[:2][-1:], *order], strict=False):
        detectable = design.minimum_detectable_effect(fit.compare(neighbour, arm))
        record = dataclasses.replace(
            base,
            group=new_name(),
            raw=math.exp(fit.levels[arm]),
            resolution=detectable if base.is_paired else None,
            error=errors[arm],
        )
        samples = [math.exp(x + scale) for x in fit.samples[arm]]
        found[arm] = Result(math.exp(fit.levels[arm] + scale), samples, record=record)
    return found


def appended(old: Result, new: Result) -> Result:
    """For `--append-samples`. The new result is on the old one's scale."""
    if not (old.samples and new.samples and old.record and new.record):
        return new
    samples = old.samples + new.samples
    weight = len(old.samples) / len(samples)
    record = dataclasses.replace(
        old.record,
        **{key: getattr(new.record, key) for key in ("run", "raw", "group", "resolution", "calls")},
        error=math.hypot(weight * old.record.error, (1 - weight) * new.record.error),
        freedom=old.record.freedom + new.record.freedom,
    )
    if not record.origin:
        return Result(statistics.median_low(samples), samples, record=record)
    return Result(old.value**weight * new.value ** (1 - weight), samples, record=record)
