"""`asv publish`, and `kbench report`: asv's site, with the report beside it."""

import dataclasses
import gc
import shlex
from pathlib import Path

from ...errors import KbenchError
from ...history import counts, regressions, series
from ...history.store.reading import Stored
from ...model.roofline import Facts
from ...project.log import notify
from ...project.project import Project
from ...report.page import page
from ...report.site import front_page, index
from ...report.site.folder import staged
from ...system import garbage, git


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


def _read_facts(project: Project, stored: Stored) -> tuple[Facts, list[str]]:
    """Returns the workloads' facts, and a line on each workload that gets no rates."""
    if not any(
        benchmark["param_names"] == series.KERNEL_AXES for benchmark in stored.benchmarks.values()
    ):
        return Facts({}, {}), []
    try:
        facts = counts.read(project)
    except KbenchError as error:
        return Facts({}, {}), [f"There are no rates, because {error}"]
    rated = {count.benchmark for count in facts.counts.values()} & stored.benchmarks.keys()
    changed = {
        f"{name.rpartition('.')[0]} {series.readable(workload)}"
        for name in rated
        for workload in stored.benchmarks[name]["params"][0]
        if (name, stored.benchmarks[name]["version"], workload) not in facts.counts
    }
    return facts, [f"{name} has no rates: it has changed since it ran" for name in sorted(changed)]


def write(project: Project, range_spec: str | None = None, pull: bool = False) -> Published:
    project.first_branch()  # It is refused here, before the site's folder is made.
    address = project.asv.show_commit_url
    if address in (None, "", "#"):  # "#" is asv's default.
        address = git.commit_address(project.checkout) or page.COMMIT_VIEW
    # Python's collector would walk a long history's millions of objects again and again.
    with staged(project.html_dir) as folder, garbage.uncollected():
        staging = project.configured(html_dir=str(folder), show_commit_url=address)
        stored = index.build(staging, range_spec, pull)
        gc.collect()  # The series of asv's pages refer to each other.
        facts, without_rates = _read_facts(project, stored)
        verdict, left_out = regressions.judge(project, stored, facts.counts)
        for line in (*left_out, *without_rates):
            notify(line)
        notes = [*stored.problems, *left_out, *without_rates]
        front_page.open_with(folder, page.PAGE, *page.write(staging, verdict, facts.shapes, notes))
    return Published((project.html_dir / page.PAGE).resolve(), verdict)


def main(project: Project, range_spec: str | None = None, pull: bool = True) -> None:
    write(project, range_spec, pull)
