"""A pull request's comment, from files that the pull request's own code may have written."""

import dataclasses
import math
from typing import Any

from ..model.cases import Case
from ..model.changes import Change
from ..model.verdicts import Status
from ..model.worded_causes import Worded
from ..report.compare import JSON_VERSION, CompareReport
from ..report.table import as_code

LONGEST_TEXT, LONGEST_LINE, MOST_ERRORS = 2000, 200, 4
MALFORMED = ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError
WITHOUT_A_REPORT = {"cancelled": "was cancelled", "timed_out": "ran out of time"}
HEADINGS = {Status.CLEAR: "passed", Status.SLOWER: "failed", Status.NOT_JUDGED: "not judged"}


def _text(value: Any, longest: int = LONGEST_TEXT) -> str:
    return str(value or "")[:longest]


def _number(value: Any, otherwise: Any = None) -> Any:
    return otherwise if value is None else float(value)


def _change(result: dict[str, Any]) -> Change:
    """Returns the change that `changes.document` has written as this."""
    name, unit = _text(result["benchmark"]), _text(result["unit"], LONGEST_LINE)
    benchmark = {
        "unit": unit,
        "type": "peakmemory" if "peakmem_" in name else "track",
    }
    params = {key: _text(repr(value)) for key, value in result["params"].items()}
    before, after = _number(result["a"]), _number(result["b"])
    # JSON has no infinity, so a rise from 0 has values and no ratio.
    unbounded = math.inf if before is not None else None
    ratio = _number(result["ratio"], unbounded)
    high = _number(result["high"], math.inf)
    # Earlier releases wrote only the interval, whose end is the stricter bound.
    largest_slowdown = _number(result.get("largest_slowdown", high - 1), math.inf)
    return Change(
        case=Case(name, params=params, about=benchmark),
        verdict=result["verdict"],
        before=before,
        after=after,
        ratio=ratio,
        low=_number(result["low"], unbounded or 0.0),
        high=high,
        largest_slowdown=largest_slowdown,
        pairs=[_number(pair, math.inf) for pair in result["pairs"]],
        is_shared=bool(result["shared"]),
        ended_at=_text(result["at"]),
        reason=_text(result["cause"]),
        causes=[Worded(_text(cause["kind"]), _text(cause["text"])) for cause in result["causes"]],
    )


@dataclasses.dataclass(frozen=True)
class Outcome:
    conclusion: str  # Of the run, as GitHub gives it.
    report: dict[str, Any]  # What `kbench compare --json` wrote, if anything.
    errors: Any

    def _read(self) -> CompareReport:
        """Returns the report. It raises one of MALFORMED for a document that is not sound."""
        document = self.report
        if document["version"] != JSON_VERSION:
            raise ValueError("a report of another version")
        suite_cases, edits = document.get("suite_cases"), document.get("suite_differs", {})
        return CompareReport(
            a=_text(document["a"], LONGEST_LINE),
            b=_text(document["b"], LONGEST_LINE),
            threshold=float(document["threshold"]),
            seconds=float(document["seconds"]),
            changes=list(map(_change, document["results"])),
            suite_cases=None if suite_cases is None else int(suite_cases),
            # Of an earlier release's run, only its success shows that it allowed lost cases.
            allow_lost=bool(document.get("allow_lost", self.conclusion == "success")),
            suite_edits={
                arm: [_text(name, LONGEST_LINE) for name in edits.get(arm, ())] for arm in "AB"
            },
        )

    def _without_a_report(self) -> str:
        ending = WITHOUT_A_REPORT.get(self.conclusion, "ended with no readable results")
        errors = self.errors[-MOST_ERRORS:] if isinstance(self.errors, list) else []
        lines = [f"- {as_code(_text(error, LONGEST_LINE))}" for error in errors]
        return "\n".join([f"The run {ending}.", "", *lines])

    def markdown(self, commit: str, run_address: str) -> str:
        try:
            report = self._read()
            status, details = report.status, report.markdown()
        except MALFORMED:
            status, details = Status.NOT_JUDGED, self._without_a_report()
        if status is Status.CLEAR and self.conclusion != "success":
            status = Status.NOT_JUDGED
        scope = f"{commit} against its merge base ([log]({run_address}))."
        return f"### Benchmarks: {HEADINGS[status]}\n\n{scope}\n\n{details}"
