"""Measures how often plain asv, the site and `kbench compare` are wrong on this machine.

Run it as `python -m tools.calibrate`, with the machine otherwise idle. It works in a clone
of the working tree. It saves each scenario as it ends, and can resume.
"""

import argparse
import collections
import contextlib
import dataclasses
import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from kbench.commands import environ
from kbench.commands.entry import find_config
from kbench.errors import KbenchError
from kbench.report.table import Column, Table
from kbench.system import git, safeguards

from .planting import COMMITS, Planting

# It also stops by itself, should this script be killed.
SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**6))"


@dataclasses.dataclass(frozen=True)
class Scenario:
    key: str
    phase: str
    title: str
    busy: bool = False
    deduplicates: bool = False
    after: str = ""  # The scenario whose older commits' results it builds on.


SCENARIOS = (
    Scenario("quiet", "quiet", "together, quiet"),
    Scenario("busy", "busy", "together, one core busy", busy=True),
    Scenario("deduplicated", "deduplicated", "together, deduplicated", deduplicates=True),
    Scenario("later-busy", "asv", "one at a time, busy after quiet", busy=True, after="quiet"),
    Scenario("later-quiet", "asv", "one at a time, quiet after busy", after="busy"),
    Scenario("compare", "op", "`kbench compare`"),
)
PHASES = ("setup", *dict.fromkeys(scenario.phase for scenario in SCENARIOS))


@contextlib.contextmanager
def _one_busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", SPIN]) as spinner:
        try:
            yield
        finally:
            spinner.kill()


def _command(
    folder: Path, *words: str, statuses: Sequence[int] = (0,), deduplicates: bool = False
) -> str:
    done = subprocess.run(
        [sys.executable, "-m", *words],
        cwd=folder / "repo",
        env=os.environ | {"KBENCH_REMEASURE": "0" if deduplicates else "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    with (folder / "commands.log").open("a", encoding="utf-8") as log:
        log.write(done.stdout)
    if done.returncode not in statuses:
        raise KbenchError(f"`{' '.join(words[:3])}` failed; see {log.name}")
    return done.stdout


def asv_rows(table: str) -> dict[str, tuple[str, float]]:
    """Each case's mark and ratio in the table of `asv compare`."""
    rows = re.findall(r"^\| (.) +\|[^|]*\|[^|]*\| +~?([\d.]+) +\| (.*?) +\|$", table, re.MULTILINE)
    return {name: (mark, float(ratio)) for mark, ratio, name in rows}


def _listed(folder: Path) -> set[tuple[str, int]]:
    """The site's regressions, by case and commit. A range of commits counts as the wrong one."""
    _command(folder, "asv", "publish")
    site, clone = folder / "repo/.asv/html", folder / "repo"
    numbers = {git.resolve(clone, f"c{number}"): number for number in range(COMMITS)}
    hashes = json.loads((site / "index.json").read_text())["revision_to_hash"]
    return {
        (name, numbers[hashes[str(last)]] if first is None else -1)
        for name, *_, jumps in json.loads((site / "regressions.json").read_text())["regressions"]
        for first, last, *_ in jumps
    }


def score(
    plan: Planting,
    tables: dict[tuple[int, int], dict[str, tuple[str, float]]],
    listed: set[tuple[str, int]],
) -> dict[str, Any]:
    """From `asv compare` of pairs of commits, and the site. A break counts as a false flag."""
    equal, planted = [], {}
    for (a, b), rows in tables.items():
        for name, (mark, ratio) in rows.items():
            at = plan.planted_at(name)
            if at is None or not a < at <= b:
                equal.append((mark, ratio, f"{name} c{a} c{b}"))
            elif b - a == 1:
                planted[name, at] = mark, ratio
    missed = [key for key, (mark, _) in planted.items() if mark != "+" or key not in listed]
    return {
        "cases": len({name for rows in tables.values() for name in rows}),
        "comparisons": len(equal),
        "flagged": [where for mark, _, where in equal if mark != " "],
        "within 5%": sum(0.95 <= ratio <= 1.05 for _, ratio, _ in equal),
        "falsely listed": sorted(listed - planted.keys()),
        "planted": sorted(ratio for _, ratio in planted.values()),
        "missed": missed,
    }


def _history(scenario: Scenario, folder: Path) -> dict[str, Any]:
    results, kept = folder / "repo/.asv/results", folder / "runs" / scenario.key
    shutil.rmtree(results, ignore_errors=True)
    plan = Planting.of(folder / "repo")
    ranges, first = [f"c0^..c{COMMITS - 1}"], 0
    if scenario.after:
        if not (folder / "runs" / scenario.after).exists():
            raise KbenchError(f"the phase {scenario.phase} builds on the phase {scenario.after}")
        first = min(map(int, plan.plants))
        later = [git.resolve(folder / "repo", f"c{n}") for n in range(first, COMMITS)]
        ignore = shutil.ignore_patterns(*(f"{commit[:8]}-*" for commit in later))
        shutil.copytree(folder / "runs" / scenario.after, results, ignore=ignore)
        ranges = [f"{commit}^!" for commit in later]
    started = monotonic()
    with _one_busy_core() if scenario.busy else contextlib.nullcontext():
        for commits in ranges:
            patterns = (f"--bench={pattern}" for pattern in plan.patterns())
            _command(folder, "asv", "run", commits, *patterns, deduplicates=scenario.deduplicates)
    seconds = monotonic() - started
    shutil.copytree(results, kept, dirs_exist_ok=True)
    pairs = [(a, b) for a, b in itertools.combinations(range(COMMITS), 2) if b >= first]
    tables = {
        (a, b): asv_rows(_command(folder, "asv", "compare", f"c{a}", f"c{b}")) for a, b in pairs
    }
    return score(plan, tables, _listed(folder)) | {"seconds": seconds}


def _compare(folder: Path) -> dict[str, Any]:
    details = folder / "compare.json"
    _command(
        folder,
        "kbench",
        "compare",
        "c0",
        "c1",
        "-b",
        Planting.of(folder / "repo").compared,
        f"--json={details}",
        statuses=(0, 1, 3),
    )
    document = json.loads(details.read_text())
    verdicts = collections.Counter(result["verdict"] for result in document["results"])
    return {"verdicts": verdicts, "seconds": document["seconds"]}


def table(folder: Path) -> str:
    headings = ["Commits measured", "Cases", "Equivalent comparisons", "Flagged", "Within 5%"]
    headings += ["Falsely listed", "Slowdowns found", "Their median", "Seconds"]
    layout = Table([Column(x, is_numeric=x != headings[0]) for x in headings])
    lines = layout.markdown()
    for scenario in SCENARIOS:
        for path in sorted(folder.glob(f"runs/{scenario.key}-[0-9]*.json")):
            run = json.loads(path.read_text())
            if "verdicts" in run:
                counts = ", ".join(f"{n} {verdict}" for verdict, n in run["verdicts"].items())
                lines += ["", f"{scenario.title}: {counts}, in {run['seconds']:.0f} s"]
                continue
            cells = [scenario.title, run["cases"], run["comparisons"], len(run["flagged"])]
            cells += [f"{run['within 5%'] / run['comparisons']:.1%}", len(run["falsely listed"])]
            cells += [f"{len(run['planted']) - len(run['missed'])} of {len(run['planted'])}"]
            cells += [f"{statistics.median(run['planted']):.2f}", f"{run['seconds']:.0f}"]
            lines.append(layout.markdown_row(list(map(str, cells))))
    return "\n".join(lines)


def _set_up(folder: Path) -> None:
    """Builds the environment and all the commits."""
    log = folder / "commands.log"
    if not log.exists() and any((folder / name).exists() for name in ("repo", "runs")):
        raise KbenchError(f"{folder} holds files that the calibration would replace")
    folder.mkdir(parents=True, exist_ok=True)
    log.touch()
    (folder / "ready").unlink(missing_ok=True)
    shutil.rmtree(folder / "runs", ignore_errors=True)
    (folder / "runs").mkdir(parents=True)
    Planting.of(source := find_config(None, None).parent).plant(source, folder / "repo")
    one_case = f"--bench={Planting.of(source).untouched[0]}"
    _command(folder, "asv", "run", f"c0^..c{COMMITS - 1}", "--quick", "--dry-run", one_case)
    (folder / "ready").touch()


def _run(scenario: Scenario, folder: Path) -> dict[str, Any]:
    return _compare(folder) if scenario.phase == "op" else _history(scenario, folder)


def calibrate(folder: Path, phases: Sequence[str] | None, runs: int | None) -> None:
    if "setup" in (phases or ()) or not (folder / "ready").exists():
        print("Setting up", file=sys.stderr)
        _set_up(folder)
    for number, scenario in itertools.product(range(runs or 1), SCENARIOS):
        path = folder / "runs" / f"{scenario.key}-{number}.json"
        if scenario.phase in (phases or PHASES) and not path.exists():
            text = json.dumps(_run(scenario, folder))
            safeguards.write_text(path, text)
            print(f"{path.stem}: {text}", file=sys.stderr)


@safeguards.ending_with_the_reader()
def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path(".kbench/calibration"),
        help="for the clone and the runs",
    )
    parser.add_argument(
        "--phase",
        choices=PHASES,
        action="append",
        help="run only this; `setup` takes the working tree anew, and drops the saved runs",
    )
    parser.add_argument("--runs", type=int, help="how often to run each scenario (default: once)")
    args = parser.parse_args(argv)
    safeguards.prepare_process()
    environ.read()
    try:
        calibrate(args.folder.resolve(), args.phase, args.runs)
    except KeyboardInterrupt:
        return 130
    except KbenchError as error:
        print(f"kbench: {error}", file=sys.stderr)
        return 2
    finally:
        print(table(args.folder))
    return 0


if __name__ == "__main__":
    sys.exit(main())
