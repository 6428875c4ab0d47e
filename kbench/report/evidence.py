"""A fresh measurement's verdict with its evidence, as a sentence and as JSON."""

import math
from typing import Any

from ..measure.clearance import Evidence
from ..model.verdicts import Status
from ..units import counted


def clear_sentence(evidence: Evidence) -> str:
    cases = counted(evidence.judged_cases, "case")
    if evidence.suite_cases is not None:
        cases = f"{evidence.judged_cases:,} of the suite's {counted(evidence.suite_cases, 'case')}"
    # It is rounded up, so that it claims no more than was shown.
    percent = math.ceil(round(1000 * evidence.ruled_out, 6)) / 10
    return f"Clear: a slowdown of more than {percent:g}% is ruled out in {cases}."


def document(status: Status, evidence: Evidence) -> dict[str, Any]:
    return {
        "verdict": status.word,
        "judged_cases": evidence.judged_cases,
        "suite_cases": evidence.suite_cases,
        "ruled_out": evidence.ruled_out if status is Status.CLEAR else None,
    }
