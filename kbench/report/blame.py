"""What the search found, as text, JSON and Markdown."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

from ..history.blame import findings
from ..history.blame.findings import Finding
from ..history.blame.search import Search
from ..measure.clearance import Evidence, slowdown_ruled_out
from ..model.verdicts import Status
from ..units import counted, one_line
from . import changes, evidence
from .table import Column, Quoted, Row, Table, as_code, that_fit

JSON_VERSION = 1
HEADINGS = {
    "slower": "Slower",
    "faster": "Faster",
    "unsure": "Unsure",
    "failed": "Fails",
    "lost": "Lost",
}
MOST_NAMED = 8  # Of the commits that went unmeasured.
MOST_RATIOS = 12
OF_A_CHANGE = "ratio", "low", "high", "pairs", "causes"
RATIOS = Table(
    [*(Column(title, is_numeric=True) for title in ("B/A", "A", "B")), Column("benchmark")]
)


def _rows(finding: Finding) -> list[Row]:
    """Returns a row for each case. A cause that several cases share is given once."""
    rows = []
    said: set[str] = set()
    for change in finding.changes:
        causes = changes.causes(change)
        rows.append(changes.row(change, [cause for cause in causes if cause not in said]))
        said.update(causes)
    return rows


def _heading(finding: Finding) -> str:
    timeline, (before, last) = finding.search.timeline, finding.span
    where = timeline.title(last)
    if finding.candidates[1:]:
        many = counted(len(finding.candidates), timeline.noun)
        unbuilt = len(timeline.unbuilt.intersection(range(before, last)))
        where = f"among the {many} from {timeline.title(before + 1)} to {where}"
        where += f" ({unbuilt} did not build)" if unbuilt else ""
    return one_line(f"{HEADINGS[finding.verdict]}: {where}")


@dataclasses.dataclass
class BlameReport:
    searches: Sequence[Search]  # They are over the same commits or releases.
    suite_cases: int | None = None

    def __post_init__(self) -> None:
        self.findings = [finding for search in self.searches for finding in findings.of(search)]
        self.speed_ups = [
            faster for search in self.searches for faster in findings.speed_ups(search)
        ]
        overall = (change for search in self.searches for change in findings.end_to_end(search))
        self.end_to_end = sorted(overall, key=lambda change: -change.factor if change.before else 0)
        self.unjudged = {
            case: reason
            for search in self.searches
            for case, reason in findings.unjudged_cases(search).items()
        }
        self.unmeasured = sorted(set().union(*map(findings.unmeasured_places, self.searches)))

    @property
    def status(self) -> Status:
        is_judged = self.evidence.judged_cases > 0 and not (self.unjudged or self.unmeasured)
        return Status.of(any(finding.is_sure for finding in self.findings), is_judged)

    @property
    def evidence(self) -> Evidence:
        judged, bounds = set(), []
        for search in self.searches:
            judged |= {case for case, places in search.ran.items() if len(places) > 1}
            judged |= {case for (_, case), change in search.changes.items() if change.is_regression}
            bounds += search.screened_bounds
            bounds.append(slowdown_ruled_out(search.changes.values(), search.threshold))
        return Evidence(len(judged - self.unjudged.keys()), self.suite_cases, max(bounds))

    @property
    def seconds(self) -> float:
        return round(sum(search.seconds for search in self.searches), 1)

    def _notes(self) -> Iterator[str]:
        for search in self.searches:
            for place in sorted(search.timeline.unbuilt):
                yield f"Stepped over {search.timeline.title(place)}, which does not build."
        unfinished = [case for case, why in self.unjudged.items() if why == findings.OUT_OF_TIME]
        for case, reason in self.unjudged.items():
            if case not in unfinished:
                yield f"{case.name} is not judged: {reason}"
        if unfinished:
            series = sorted({case.benchmark.rpartition(".")[2] for case in unfinished})
            yield (
                f"Time ran out in the search of {counted(len(unfinished), 'case')} "
                f"({', '.join(series)}). Name them alone with -b, or raise --budget."
            )
        if self.unmeasured:
            yield self._about_the_unmeasured()

    def _about_the_unmeasured(self) -> str:
        timeline = self.searches[0].timeline
        named = "; ".join(map(timeline.title, self.unmeasured[:MOST_NAMED]))
        if unnamed := self.unmeasured[MOST_NAMED:]:
            named += f"; and {len(unnamed)} more"
        note = (
            f"{counted(len(self.unmeasured), timeline.noun)} of {len(timeline.names)} went "
            f"unmeasured in some case, so a slowdown could be missed: {named}."
        )
        if len(timeline.names) > timeline.most_built:
            return f"{note} Only a range of up to {timeline.most_built} is measured whole."
        all_are_unbuilt = timeline.unbuilt.issuperset(self.unmeasured)
        return note if all_are_unbuilt else f"{note} A larger --budget measures more."

    def _summary(self) -> str:
        first = self.searches[0]
        named = {finding.span for finding in self.findings if finding.has_a_culprit}
        counts = [counted(len(named), "culprit")]
        if ranges := {finding.span for finding in self.findings} - named:
            counts.append(counted(len(ranges), "unsettled range"))
        searched = counted(len(first.timeline.names), first.timeline.noun)
        cases = self.evidence.judged_cases + len(self.unjudged)
        summary = (
            f"{' and '.join(counts)} among {searched} and {counted(cases, 'case')} "
            f"(threshold {100 * first.threshold:g}%, {self.seconds:.0f} s of measuring)."
        )
        if self.status is Status.CLEAR:
            return f"{summary} {evidence.clear_sentence(self.evidence)}"
        return f"Not judged: {summary}" if self.status is Status.NOT_JUDGED else summary

    def _tables(self) -> Iterator[tuple[str, Table, list[Row]]]:
        """Yields each table under its heading. With no finding, the ratios show what was seen."""
        for finding in (*self.findings, *self.speed_ups):
            yield _heading(finding), changes.TABLE, _rows(finding)
        if self.findings or not self.end_to_end:
            return
        timeline, shown = self.searches[0].timeline, self.end_to_end[:MOST_RATIOS]
        ends = f"A is {timeline.title(0)}, and B is {timeline.title(len(timeline.names) - 1)}"
        some = f", the {len(shown)} largest" if self.end_to_end[MOST_RATIOS:] else ""
        rows: list[Row] = []
        for change in shown:
            _, ratio, _, before, after = changes.cells(change)
            rows.append([ratio, before, after, Quoted([change.case.name])])
        yield one_line(f"Unconfirmed ratios{some}: {ends}"), RATIOS, rows

    def text(self, in_colour: bool = False) -> str:
        lines = []
        for heading, table, rows in self._tables():
            lines += [heading, *table.text(rows, indent="  ", in_colour=in_colour), ""]
        return "\n".join([*lines, *map(one_line, self._notes()), self._summary()])

    def markdown(self) -> str:
        lines = [self._summary(), ""]
        for heading, table, rows in self._tables():
            lines += [as_code(heading), "", *table.markdown(rows), ""]
        return (
            "\n".join(that_fit([*lines, *(f"- {as_code(note)}" for note in self._notes())])) + "\n"
        )

    def _findings_as_json(self) -> dict[str, list[dict[str, Any]]]:
        culprits, ranges, broken = [], [], []
        for finding in self.findings:
            for change in finding.changes:
                entry = changes.document(change, *OF_A_CHANGE)
                if change.ended_at:
                    failure = changes.document(change, "verdict", "cause")
                    broken.append({"among": finding.candidates, **failure})
                elif finding.has_a_culprit:
                    culprits.append({"at": finding.candidates[0], **entry})
                else:
                    ranges.append({"among": finding.candidates, "verdict": change.verdict, **entry})
        speed_ups = [
            {"among": finding.candidates, **changes.document(change, *OF_A_CHANGE)}
            for finding in self.speed_ups
            for change in finding.changes
        ]
        ends = [changes.document(change, "ratio", "a", "b", "unit") for change in self.end_to_end]
        found = {"culprits": culprits, "ranges": ranges, "broken": broken}
        return found | {"speed_ups": speed_ups, "end_to_end": ends}

    def json(self) -> str:
        names = self.searches[0].timeline.names
        document = {
            "version": JSON_VERSION,
            **evidence.document(self.status, self.evidence),
            **self._findings_as_json(),
            "not_judged": [
                {"benchmark": case.benchmark, "params": case.plain_params(), "reason": reason}
                for case, reason in self.unjudged.items()
            ],
            "unmeasured": [names[place] for place in self.unmeasured],
            "seconds": self.seconds,
        }
        return json.dumps(document, indent=1, allow_nan=False) + "\n"
