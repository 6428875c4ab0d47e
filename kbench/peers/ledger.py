"""What `kbench check` has found so far: printed and saved at once, so a cut-off visit keeps it."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import cause_in
from ..model.verdicts import Status
from ..report.table import Column, Table, as_code
from ..system import safeguards
from ..units import counted, number, quantity
from .protocol import WorkloadFacts

FORMAT_VERSION = 1
FIGURES = [Column(title, is_numeric=True) for title in ("time", "TFLOP/s", "GB/s")]
TABLE = Table([*map(Column, ("workload", "kernel", "result")), *FIGURES, Column("beside")])
RIGHT, DECLINED, FAILED = "right", "declined", "FAILED"
UNCHECKED = {
    "not_reached": "Time ran out before",
    "declined_workloads": "Every kernel declined",
    "declining_kernels": "These kernels declined every workload",
}

# A workload's entry in the JSON.
Entry = dict[str, Any]


def _rows(entry: Entry) -> Iterable[str]:
    seconds = entry["seconds"]
    peers = sorted((name for name in seconds if name not in entry["kernels"]), key=seconds.get)
    beside = [f"{name} {quantity(seconds[name], 'seconds')}" for name in peers]
    for peer, trouble in entry["troubles"].items():
        beside.append(as_code(f"{peer} failed: {cause_in(trouble)[:200]}"))
    for kernel, (status, cause) in entry["kernels"].items():
        figures, note = ["", "", ""], as_code(cause_in(cause)[:200]) if cause else ""
        if time := seconds.get(kernel):
            rates = entry["flops"] / time / 1e12, entry["bytes"] / time / 1e9
            figures, note = [quantity(time, "seconds"), *map(number, rates)], "; ".join(beside)
            beside = []
        yield TABLE.markdown_row([entry["workload"], kernel, status, *figures, note])


@dataclasses.dataclass
class Ledger:
    json_files: list[Path] = dataclasses.field(default_factory=list)
    markdown_file: Path | None = None
    facts: Mapping[str, WorkloadFacts] = dataclasses.field(default_factory=dict)
    about: dict[str, Any] = dataclasses.field(default_factory=dict)  # The rest of the JSON.
    entries: dict[str, Entry] = dataclasses.field(default_factory=dict)
    _lines: list[str] = dataclasses.field(default_factory=list)
    _is_in_a_table: bool = False

    def say(self, *lines: str) -> None:
        """Writes a paragraph."""
        self._write([*([""] if self._lines else []), *lines])
        self._is_in_a_table = False

    def add(self, entry: Entry) -> None:
        self.entries[entry["workload"]] = entry
        heading = [] if self._is_in_a_table else ["", *TABLE.markdown()]
        self._write([*heading, *_rows(entry)])
        self._is_in_a_table = True

    def note(self, section: str, name: str, text: str) -> None:
        self.about.setdefault(section, {})[name] = text
        self.say(f"{name}: {text}")

    def _write(self, lines: list[str]) -> None:
        self._lines += lines
        verdict = {"verdict": self.status.word, **self._unchecked()}
        document = {"version": FORMAT_VERSION, **self.about, "results": [*self.entries.values()]}
        for path in self.json_files:
            safeguards.write_text(path, json.dumps(document | verdict, indent=1))
        if self.markdown_file:
            safeguards.write_text(self.markdown_file, "\n".join([*self._lines, ""]))
        print(*lines, sep="\n", flush=True)

    def right_kernels(self, name: str) -> list[str]:
        kernels = self.entries[name]["kernels"] if name in self.entries else {}
        return [kernel for kernel, (status, _) in kernels.items() if status == RIGHT]

    def _failures(self) -> list[tuple[str, str]]:
        return [
            (f"{name}, {kernel}", cause)
            for name, entry in self.entries.items()
            for kernel, (status, cause) in entry["kernels"].items()
            if status == FAILED
        ]

    def _unchecked(self) -> dict[str, list[str]]:
        """Returns the workloads and the implementations of which nothing was shown, by reason."""
        by_workload = {name: set[str]() for name in self.entries}
        by_kernel: dict[str, set[str]] = {}
        for name, entry in self.entries.items():
            for kernel, (status, _) in entry["kernels"].items():
                by_workload[name].add(status)
                if kernel in self.facts[name].implementations:
                    by_kernel.setdefault(kernel, set()).add(status)
        return {
            "not_reached": sorted(self.facts.keys() - self.entries.keys()),
            "declined_workloads": [x for x, seen in by_workload.items() if seen <= {DECLINED}],
            "declining_kernels": [x for x, seen in by_kernel.items() if seen == {DECLINED}],
        }

    def _has_run_no_device_kernel(self) -> bool:
        return any(facts.wants_a_device_kernel for facts in self.facts.values()) and not any(
            set(facts.device_kernels) & set(self.right_kernels(name))
            for name, facts in self.facts.items()
        )

    @property
    def status(self) -> Status:
        is_open = any(self._unchecked().values()) or self._has_run_no_device_kernel()
        return Status.of(bool(self._failures()), bool(self.entries) and not is_open)

    def conclude(self, suite_size: int, seconds: float) -> None:
        for title, cause in self._failures():
            self.say(f"{title}:", "", *(f"    {line}" for line in cause.splitlines()[-30:]))
        failures, checked = counted(len(self._failures()), "failure"), len(self.entries)
        sentences = [f"{failures} in {counted(checked, 'workload')}, in {seconds:.0f} s."]
        for reason, names in self._unchecked().items():
            if names:
                sentences.append(f"{UNCHECKED[reason]}: {', '.join(names)}.")
        if self._has_run_no_device_kernel():
            sentences.append("No kernel that is written for this device gave a right result.")
        if self.status is Status.CLEAR:
            share = f"{checked} of the suite's {counted(suite_size, 'workload')}"
            sentences.append(f"Clear: every kernel that ran was right, in {share}.")
        elif self.status is Status.NOT_JUDGED:
            sentences.append("Not judged.")
        self.say(" ".join(sentences))
