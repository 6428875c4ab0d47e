"""Puts a run's levels on the scale of the results that are already stored.

A run reads each arm's level L, in logarithms, with the machine's drift of that day in it. The
control has a stored value S as well, so log S - L(control) is the drift to take off all the arms:

    value(arm) = exp(L(arm) + scale),  where scale = log S - L(control).

The scale has the errors of both readings of the control, and whatever S had inherited itself. So a
record carries the sum of those variances, which grows with each link of a chain of controls. Two
results differ in it by the variance of the links between them (`estimates.variance_between`).

An anchor is an older commit that gives a second estimate of the same scale, by a shorter chain.
The scale is then a weighted mean of the two (`anchor_weight`), whose error does not pass on to
later runs, since those time the anchor again. That part of the variance is `transient`.
"""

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


def anchor_weight(control: float, stored: float, anchor: float) -> float:
    """Returns the anchor's share in a run's scale. The control has the rest.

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
    of_the_anchor = anchor.record or control
    control_variance = base.control_error**2
    stored_variance = variance_between(of_the_anchor, control)
    anchor_variance = fit.errors[arm] ** 2
    weight = anchor_weight(control_variance, stored_variance, anchor_variance)

    disagreement = math.log(anchor.value) - fit.levels[arm] - scale
    limit = LARGEST_DISAGREEMENT * math.sqrt(control_variance + stored_variance + anchor_variance)
    scale += weight * max(-limit, min(limit, disagreement))

    # Seen from the anchor, the control's scale has the errors of the chain between the two.
    by_the_control = control_variance + stored_variance
    transient = (1 - weight) ** 2 * by_the_control + weight**2 * anchor_variance
    carried = of_the_anchor.carried + of_the_anchor.error**2 + transient
    return dataclasses.replace(base, carried=carried, transient=transient), scale


def _linked(base: Record, control: Record, control_error: float) -> Record:
    """Returns `base` as one more link of the control's chain."""
    return dataclasses.replace(
        base,
        origin=control.origin,
        control=control.group,
        control_error=control_error,
        carried=control.carried + control.error**2 + control_error**2,
        carried_freedom=control.carried_freedom + base.freedom,
        anchor=control.anchor,
        links=control.links + 1,
    )


def joined(
    fit: Fit[Arm],
    controls: Mapping[Arm, Result],
    run: int,
    paired: bool,
    design: Design,
    anchor: tuple[Arm, Result] | None = None,
) -> dict[Arm, Result]:
    """Returns a result for each arm of `fit`, on the scale of the controls and the anchor."""
    is_alone = len(fit.levels) == 1  # Then its level is the scale, and has no error on it.
    errors = dict.fromkeys(fit.errors, 0.0) if is_alone else fit.errors
    base = Record(run, group="", origin=new_name(), freedom=0 if is_alone else fit.df)
    scale = 0.0
    has_known_errors = fit.df or (is_alone and controls)
    if not (paired and has_known_errors):
        base = dataclasses.replace(base, origin=UNPAIRED)
    elif controls:
        drifts = [math.log(stored.value) - fit.levels[arm] for arm, stored in controls.items()]
        scale = statistics.fmean(drifts)
        control, stored = next(iter(controls.items()))
        of_the_control = stored.record or base
        base = _linked(base, of_the_control, errors[control])
        if anchor and anchor[0] not in controls:
            base, scale = _anchored(base, scale, fit, of_the_control, *anchor)

    arms, results = list(fit.levels), {}
    for place, arm in enumerate(arms):
        # The first arm has no earlier neighbour, and is compared with the next.
        neighbour = arms[place - 1] if place else arms[min(1, len(arms) - 1)]
        detectable = design.minimum_detectable_effect(fit.compare(neighbour, arm))
        record = dataclasses.replace(
            base,
            group=new_name(),
            raw=math.exp(fit.levels[arm]),
            resolution=detectable if base.is_paired else None,
            error=errors[arm],
        )
        samples = [math.exp(sample + scale) for sample in fit.samples[arm]]
        results[arm] = Result(math.exp(fit.levels[arm] + scale), samples, record=record)
    return results


def appended(old: Result, new: Result) -> Result:
    """Returns the two as one, for `--append-samples`. The new one is on the old one's scale."""
    if not (old.samples and new.samples and old.record and new.record):
        return new
    samples = old.samples + new.samples
    weight = len(old.samples) / len(samples)
    record = dataclasses.replace(
        old.record,
        run=new.record.run,
        raw=new.record.raw,
        group=new.record.group,
        resolution=new.record.resolution,
        calls=new.record.calls,
        error=math.hypot(weight * old.record.error, (1 - weight) * new.record.error),
        freedom=old.record.freedom + new.record.freedom,
    )
    if not record.origin:
        return Result(statistics.median_low(samples), samples, record=record)
    return Result(old.value**weight * new.value ** (1 - weight), samples, record=record)
