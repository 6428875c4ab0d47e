"""What `kbench compare` found, as text, Markdown and JSON."""

import collections
import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence

from ..measure.clearance import Evidence, slowdown_ruled_out, why_not_judged
from ..model.changes import Change
from ..model.verdicts import Status
from ..units import counted, one_line
from . import changes, evidence
from .table import Column, Quoted, Row, Table, as_code, that_fit

JSON_VERSION = 1
ORDER = ("failed", "lost", "slower", "unsure", "faster", "same", "skipped")
# A table is filled up to this many rows with cases that did not change.
SHORT_TABLE = 12
MOST_FILES_NAMED = 5


def _worst_first(change: Change) -> tuple[int, bool, bool, float]:
    is_new_failure = change.verdict == "failed" and change.is_regression
    ratio = 1.0 if change.ratio is None else change.ratio
    return ORDER.index(change.verdict), not is_new_failure, change.ended_at == "both", -ratio


def _is_news(change: Change) -> bool:
    return change.verdict not in ("same", "skipped") or change.ended_at in ("A", "B")


@dataclasses.dataclass
class CompareReport:
    a: str
    b: str
    threshold: float
    seconds: float
    changes: Sequence[Change]
    suite_cases: int | None = None  # In the whole suite, whichever were selected.
    allow_lost: bool = False
    # For A and B, the suite's files that the commit has otherwise than the working tree.
    suite_edits: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.changes = sorted(self.changes, key=_worst_first)

    @property
    def unjudged(self) -> list[Change]:
        return [change for change in self.changes if why_not_judged(change, self.threshold)]

    @property
    def evidence(self) -> Evidence:
        measured = [change for change in self.changes if not change.ended_at]
        judged = [change for change in measured if not why_not_judged(change, self.threshold)]
        return Evidence(len(judged), self.suite_cases, slowdown_ruled_out(judged, self.threshold))

    @property
    def status(self) -> Status:
        worse = [change for change in self.changes if change.is_regression]
        if self.allow_lost:
            worse = [change for change in worse if change.verdict != "lost"]
        is_judged = self.evidence.judged_cases > 0 and not self.unjudged
        return Status.of(is_slower=bool(worse), is_judged=is_judged)

    def _row(self, change: Change) -> Row:
        doubt = why_not_judged(change, self.threshold)
        is_unexplained = doubt and not changes.reason(change)
        return changes.row(change, [doubt] if is_unexplained else changes.causes(change))

    def _rows(self) -> list[Row]:
        room = max(0, SHORT_TABLE - sum(map(_is_news, self.changes)))
        same = [change for change in self.changes if change.verdict == "same"]
        filling = (same or [change for change in self.changes if not _is_news(change)])[:room]
        shown = (change for change in self.changes if _is_news(change) or change in filling)
        return list(map(self._row, shown))

    def _summary(self, rows: int) -> str:
        counts = collections.Counter(change.verdict for change in self.changes)
        words = collections.Counter(map(changes.word, self.changes))
        text = ", ".join(f"{count} {word}" for word, count in words.items())
        hidden = f"; {len(self.changes) - rows} not shown" if rows < len(self.changes) else ""
        text += f" (threshold {100 * self.threshold:g}%, {self.seconds:.0f} s{hidden})."
        sentences = [text]
        if self.status is Status.CLEAR:
            sentences.append(evidence.clear_sentence(self.evidence))
        elif self.unjudged:
            sentences.append(f"{counted(len(self.unjudged), 'case')} could not be judged.")
        elif self.status is Status.NOT_JUDGED:
            sentences.append("Nothing was judged.")
        if counts["unsure"]:
            sentences.append("To settle more, raise `--budget` or narrow `-b`.")
        return " ".join(sentences)

    def _about_the_suite(self, quoted: Callable[[str], str]) -> list[str]:
        """Returns a paragraph if a commit has another suite than the one that ran, or else none."""
        sentences = []
        for arm, files in self.suite_edits.items():
            named = ", ".join(map(quoted, files[:MOST_FILES_NAMED]))
            if unnamed := files[MOST_FILES_NAMED:]:
                named += f" and {counted(len(unnamed), 'more file')}"
            if files:
                sentences.append(f"The suite differs from {arm}'s in {named}.")
        if not sentences:
            return []
        sentences.append("Both arms use the working tree's, so those edits are not compared.")
        return [" ".join(sentences), ""]

    def text(self, in_colour: bool = False) -> str:
        arms, rows = [f"A: {one_line(self.a)}", f"B: {one_line(self.b)}"], self._rows()
        lines = [
            *arms,
            "",
            *changes.TABLE.text(rows, in_colour=in_colour),
            "",
            *self._about_the_suite(one_line),
        ]
        return "\n".join([*lines, self._summary(len(rows))])

    def markdown(self) -> str:
        arms = Table([Column("A"), Column("B")]).markdown([[Quoted([self.a]), Quoted([self.b])]])
        rows = that_fit(list(map(changes.TABLE.markdown_row, self._rows())))
        lines = [*arms, "", self._summary(len(rows)), "", *self._about_the_suite(as_code)]
        return "\n".join([*lines, *changes.TABLE.markdown(), *rows]) + "\n"

    def json(self) -> str:
        results = [
            changes.document(change)
            | {"not_judged": why_not_judged(change, self.threshold) or None}
            for change in self.changes
        ]
        document = {
            "version": JSON_VERSION,
            "a": self.a,
            "b": self.b,
            "threshold": self.threshold,
            "seconds": self.seconds,
            **evidence.document(self.status, self.evidence),
            "allow_lost": self.allow_lost,
            "suite_differs": {arm: self.suite_edits.get(arm, []) for arm in "AB"},
            "results": results,
        }
        return json.dumps(document, indent=1, allow_nan=False) + "\n"
