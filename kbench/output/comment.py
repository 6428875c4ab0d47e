"""A pull request's comment, from files that the pull request's own code may have written."""

import dataclasses
import math
from typing import Any

from ..model.cases import Case
from ..model.changes import Change
from ..model.results import Cause
from .compare import JSON_VERSION, CompareReport
from .table import as_code

LONGEST_TEXT, LONGEST_LINE, MOST_ERRORS = 2000, 200, 4
MALFORMED = ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError
WITHOUT_A_REPORT = {"cancelled": "was cancelled", "timed_out": "ran out of time"}


def _text(value: Any, longest: int = LONGEST_TEXT) -> str:
    return str(value or "")[:longest]


def _number(value: Any, otherwise: Any = None) -> Any:
    return otherwise if value is None else float(value)


def _change(result: dict[str, Any]) -> Change:
    """The inverse of `changes.document`."""
    name, unit = _text(result["benchmark"]), _text(result["unit"], LONGEST_LINE)
    about = {
        "unit": unit,
        "type": "peakmemory" if "peakmem_" in name else "track",
    }
    params = {key: _text(repr(value)) for key, value in result["params"].items()}
    before, after = _number(result["a"]), _number(result["b"])
    # JSON has no infinity, so a rise from 0 has values and no ratio.
    unbounded = math.inf if before is not None else None
    ratio = _number(result["ratio"], unbounded)
    return Change(
        case=Case(name, params=params, about=about),
        verdict=result["verdict"],
        before=before,
        after=after,
        ratio=ratio,
        low=_number(result["low"], unbounded or 0.0),
        high=_number(result["high"], math.inf),
        pairs=[_number(x, math.inf) for x in result["pairs"]],
        is_shared=bool(result["shared"]),
        ended_at=_text(result["at"]),
        reason=_text(result["cause"]),
        causes=[Cause(_text(x["kind"]), _text(x["text"])) for x in result["causes"]],
    )


@dataclasses.dataclass(frozen=True)
class Outcome:
    conclusion: str  # Of the run, as GitHub gives it.
    report: dict[str, Any]  # What `kbench compare --json` wrote, if anything.
    errors: Any

    def _table(self) -> tuple[str, bool]:
        """With whether it shows a regression. A report that is not sound gives none."""
        found = self.report
        try:
            if found["version"] != JSON_VERSION:
                return "", False
            titles = _text(found["a"], LONGEST_LINE), _text(found["b"], LONGEST_LINE)
            changes = list(map(_change, found["results"]))
            threshold, seconds = float(found["threshold"]), float(found["seconds"])
            table = CompareReport(*titles, threshold, seconds, changes).markdown()
        except MALFORMED:
            return "", False
        return table, any(change.is_regression for change in changes)

    def markdown(self, commit: str, run_address: str) -> str:
        table, has_regression = self._table()
        if not table:
            ending = WITHOUT_A_REPORT.get(self.conclusion, "ended with no readable results")
            errors = self.errors[-MOST_ERRORS:] if isinstance(self.errors, list) else []
            lines = [f"- {as_code(_text(error, LONGEST_LINE))}" for error in errors]
            verdict, details = "not judged", "\n".join([f"The run {ending}.", "", *lines])
        elif self.conclusion == "success":
            verdict, details = "passed", table
        else:
            verdict, details = "failed" if has_regression else "not judged", table
        about = f"{commit} against its merge base ([log]({run_address}))."
        return f"### Benchmarks: {verdict}\n\n{about}\n\n{details}"
