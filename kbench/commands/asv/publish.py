"""`asv publish`, and `kbench report`: asv's site, with the report beside it."""

import dataclasses
import shlex
from pathlib import Path
from typing import Any

from ...errors import KbenchError
from ...history import counts, regressions, series
from ...history.store.reading import Stored
from ...report.page import page
from ...report.progress import notify
from ...report.site import front_page
from ...report.site import index as site
from ...report.site.folder import staged
from ...system import git


@dataclasses.dataclass(frozen=True)
class Published:
    report: Path
    verdict: regressions.Verdict

    def directions(self) -> list[str]:
        folder = shlex.quote(str(self.report.parent))
        return [
            f"The report is {self.report.as_uri()}",
            "To see the site, run this and open http://127.0.0.1:8000:",
            f"  python3 -m http.server --bind 127.0.0.1 --directory {folder}",
        ]


def _read_facts(conf: Any, stored: Stored) -> tuple[counts.Facts, list[str]]:
    """With a line on each workload that gets no rates."""
    if not any(x["param_names"] == series.KERNEL_AXES for x in stored.benchmarks.values()):
        return counts.Facts({}, {}), []
    try:
        known, _ = facts = counts.read(Path(conf.benchmark_dir))
    except KbenchError as error:
        return counts.Facts({}, {}), [f"There are no rates, because {error}"]
    rated = {count.benchmark for count in known.values()} & stored.benchmarks.keys()
    changed = {
        f"{name.rpartition('.')[0]} {series.readable(workload)}"
        for name in rated
        for workload in stored.benchmarks[name]["params"][0]
        if (name, stored.benchmarks[name]["version"], workload) not in known
    }
    return facts, [f"{name} has no rates: it has changed since it ran" for name in sorted(changed)]


def write(conf: Any, range_spec: str | None = None, pull: bool = False) -> Published:
    repo, branch = site.first_branch(conf)
    if conf.show_commit_url in (None, "", "#"):  # "#" is asv's default.
        conf.show_commit_url = git.commit_address(repo) or page.COMMIT_VIEW
    with staged(conf):
        stored = site.build(conf, range_spec, pull)
        facts, without_rates = _read_facts(conf, stored)
        verdict, left_out = regressions.judge(conf, stored, repo, branch, facts.counts)
        for line in (*left_out, *without_rates):
            notify(line)
        front = page.write(
            conf, verdict, facts.shapes, [*stored.problems, *left_out, *without_rates]
        )
        front_page.open_with(Path(conf.html_dir), page.PAGE, *front)
    return Published(Path(conf.html_dir, page.PAGE).resolve(), verdict)


def run(conf: Any, range_spec: str | None = None, pull: bool = True) -> None:
    write(conf, range_spec, pull)
