"""Values as asv's own commands print them, with the machine's limits as rates."""

from collections.abc import Callable
from typing import Any

from asv import util

from ..model.roofline import GBPS, TFLOPS, rate_unit
from ..units import number


def human_value(asvs: Callable[..., str], value: Any, unit: str, err: float | None = None) -> str:
    """asv would print every digit of a unit that it does not know, and an error of 0."""
    if unit in (GBPS, TFLOPS) and isinstance(value, float) and value > 0:
        return f"{number(value)}{f'±{err:.2g}' if err else ''}{unit}"
    if unit == "ratio" and isinstance(value, float):
        value = float(f"{value:.3g}")
    return asvs(value, unit, err=err or None)


def readable(benchmark: str, value: Any, unit: str, err: float | None = None) -> str:
    if (rate := rate_unit(benchmark)) and value and value > 0:
        value, unit, err = 1 / value, rate, err and err / value**2
    return str(util.human_value(value, unit, err=err))
