"""Saves what `--profile` has recorded, in a folder for each changed case."""

import difflib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..measure.causes.inquiry import Findings
from ..model.causes import Cause
from ..model.evidence import Evidence
from ..system.digests import digest
from ..units import one_line, quantity
from .causes import NOTHING_FOUND

LONGEST_NAME, CONTEXT_LINES = 150, 3
Lines = Sequence[tuple[str, str]]


def _folder_name(text: str) -> str:
    """The digest keeps apart two names that differ only in what a folder's name cannot hold."""
    readable = re.sub(r"[^\w.@=-]+", "_", text, flags=re.ASCII).strip("_.-")
    return f"{readable[:LONGEST_NAME]}-{digest([text])[:4]}"


def _diff(a: Lines, b: Lines) -> Iterator[str]:
    """The sources are shown and not compared, since an edit moves all the lines below it."""

    def shown(sign: str, lines: Lines) -> Iterator[str]:
        for text, source in lines:
            yield f"{sign}{text}  // {source}" if source else f"{sign}{text}"

    matcher = difflib.SequenceMatcher(None, [text for text, _ in a], [text for text, _ in b])
    for hunk in matcher.get_grouped_opcodes(CONTEXT_LINES):
        yield "@@"
        for kind, start_of_a, end_of_a, start_of_b, end_of_b in hunk:
            if kind != "equal":
                yield from shown("-", a[start_of_a:end_of_a])
            yield from shown(" " if kind == "equal" else "+", b[start_of_b:end_of_b])


def _functions(evidence: Evidence) -> Iterator[str]:
    yield f"{'own time':>10} {'calls':>8}  function, in one call of the case"
    by_time = sorted(evidence.functions.items(), key=lambda item: -item[1].seconds)
    for (path, name), function in by_time:
        seconds = quantity(function.seconds, "seconds")
        yield f"{seconds:>10} {function.calls:8.3g}  {name} ({path}:{function.line})"


def _text(lines: Sequence[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode(errors="replace")


def _files(findings: Findings, causes: Sequence[Cause]) -> dict[str, bytes]:
    arms = [one_line(f"A: {findings.a.title}"), one_line(f"B: {findings.b.title}")]
    said = [one_line(f"{cause.kind}: {cause.text}") for cause in causes] or [NOTHING_FOUND]
    of_a, of_b = findings.recordings
    diff = list(_diff(of_a.instructions, of_b.instructions)) or ["The programs are the same."]
    files = {
        "causes.txt": _text([one_line(findings.case.name), *arms, "", *said]),
        "hlo.diff": _text([f"--- {arms[0]}", f"+++ {arms[1]}", *diff]),
    }
    for arm, evidence, recorded in (("a", findings.before, of_a), ("b", findings.now, of_b)):
        files[f"{arm}.hlo.txt"] = recorded.hlo.encode(errors="replace")
        files[f"{arm}.prof"] = recorded.profile
        files[f"{arm}.functions.txt"] = _text([*_functions(evidence)] if evidence.functions else [])
        files[f"{arm}.trace.json.gz"] = recorded.trace
    return files


def save(
    folder: Path, recorded: Sequence[tuple[Findings, Sequence[Cause]]], by_arm: bool = False
) -> str:
    """Returns a line that says what was saved. `by_arm` adds a level for the commit or release."""
    for findings, causes in recorded:
        above = folder / _folder_name(findings.b.title) if by_arm else folder
        place = above / _folder_name(findings.case.name)
        place.mkdir(parents=True, exist_ok=True)
        for name, content in _files(findings, causes).items():
            if content:
                (place / name).write_bytes(content)
            else:  # It would be an earlier run's.
                (place / name).unlink(missing_ok=True)
    if not recorded:
        return "No case has changed, so no profile is saved."
    return f"The profiles are in {folder}. Open a trace at https://ui.perfetto.dev"
