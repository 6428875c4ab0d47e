"""Numbers and names as people read them, in every table and page.

The report's page runs the functions in FOR_THE_PAGE too, as JavaScript that is made from their
source. So those keep to the little Python that report/page/translation.py knows.
"""

import decimal
import math

# A unit, the least value that takes a scale, that scale, and its name. 999.5 ms rounds to 1.00 s.
SCALES = (
    ("seconds", 0.9995, 1, "s"),
    ("seconds", 0.9995 * 1e-3, 1e-3, "ms"),
    ("seconds", 0.9995 * 1e-6, 1e-6, "µs"),
    ("seconds", 0, 1e-9, "ns"),
    ("bytes", 0.9995 * 1e9, 1e9, "GB"),
    ("bytes", 0.9995 * 1e6, 1e6, "MB"),
    ("bytes", 0.9995 * 1e3, 1e3, "kB"),
    ("bytes", 0, 1, "B"),
    ("ratio", 0, 1, ""),
)


def exponent(value: float) -> int:
    """Returns the power of ten of a value that is rounded to three digits."""
    return math.floor(math.log10(abs(float(f"{value:.3g}"))))


def fixed(value: float, decimals: int) -> str:
    """A tie rounds away from zero, as in JavaScript."""
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        return f"{decimal.Decimal(value):,.{decimals}f}"


def every_digit(value: float) -> str:
    return f"{value:,.15g}"


def decimals_of(value: float) -> int:
    return max(0, 2 - exponent(value))


def number(value: float | None) -> str:
    """Returns three significant digits, and no exponent."""
    if value is None:
        return ""
    if value == 0 or math.isinf(value):
        return "∞" if value else "0"
    return fixed(value, decimals_of(value))


def ratios(ratio: float, *ends: float) -> list[str]:
    """Returns a ratio and its interval's ends, to the same decimals. Near 1 they get three."""
    decimals = max(decimals_of(ratio or 1), 3 if ratio < 1.1 else 0)
    return [fixed(value, decimals) for value in (ratio, *ends)]


def scale_of(value: float, unit: str) -> tuple[float, str]:
    for its_unit, least, scale, name in SCALES:
        if its_unit == unit and abs(value) >= least:
            return scale, name
    return 1, unit


def quantity(value: float | None, unit: str, exact: bool = False) -> str:
    """`exact` keeps every digit: rounding could make the two sides of a step look alike."""
    if value is None:
        return ""
    scale, name = scale_of(value, unit)
    is_countable = unit not in ("seconds", "ratio") and "/" not in unit
    if exact or (scale == 1 and is_countable and value % 1 == 0):
        return f"{every_digit(value)} {'B' if unit == 'bytes' else unit}"
    return f"{number(value / scale)} {name}".strip()


def ratio_or_difference(before: float, after: float, ratio: float, unit: str) -> str:
    """Returns the ratio, or the difference of two counts where the ratio would read 1.000."""
    if math.isinf(ratio):
        return "from 0"
    (rounded,) = ratios(ratio)
    if unit not in ("seconds", "ratio") and rounded == "1.000" and abs(after - before):
        return f"{'+' if before < after else '-'}{quantity(abs(after - before), unit)}"
    return rounded


def counted(count: int, noun: str) -> str:
    return f"{fixed(count, 0)} {noun}{'' if count == 1 else 's'}"


FOR_THE_PAGE = decimals_of, number, ratios, scale_of, quantity, ratio_or_difference, counted


def one_line(text: str, longest: int | None = None) -> str:
    """Returns the text without the control characters by which it could rewrite a terminal."""
    return "".join(c if c.isprintable() else " " for c in text).strip()[:longest]
