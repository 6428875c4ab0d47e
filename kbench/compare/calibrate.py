"""Measures how often `kbench compare` and `asv continuous` are wrong on this machine.

Run it as `python -m kbench.compare.calibrate`, with the machine otherwise idle. It works in a clone
of the working tree, saves each run as it ends, and resumes where it stopped.
"""

import argparse
import collections
import contextlib
import dataclasses
import json
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from .. import history, run, safeguards
from ..errors import KbenchError
from . import sides

# Dispatch, sharding, tracing, compiling, and kernels bound by memory, arithmetic or overhead.
PLANTED = (
    r"^dispatch\.JitCall\..*'add'",
    r"^kernels\.argreduce\.Argmax\.time_to_completion\('vocabulary_f32.*(native|xla|baseline)",
    r"^kernels\.rope\.Rope\.time_to_completion\('decode_bf16.*(native|xla|baseline)",
    r"^kernels\.argreduce\.Argmax\.time_to_completion\('rows_f32.*'native'",
    r"^tracing\.CompileIndexing\..*'slice'",
)
MIXED = (
    *PLANTED,
    r"^dispatch\.(EagerOp|DevicePut|JitMatmul)\.",
    r"^dispatch\.ManyArguments\..*\(100, 'one'",
    r"^sharding\.(ShardingCheck|TilingEquality)\.",
    r"^sharding\.ShardedJit\..*\(10, 4\)",
    r"^tracing\.AbstractValue\.",
    r"^kernels\.paged_kv\.PreparedWrite\..*'token_f32",
    r"^kernels\.segmented_matmul\.SegmentedMatmul\.time_to_completion\('256_f32.*'native'",
    r"^sparse\.(Todense|Fromdense|Matvec)\.time_to_completion\('2000_f32.*'native'",
)
ONE_OP = ("rope",)

# Appended to kernellib in the planted commit. No change to a kernel costs the same 15% on every
# machine, so this one spins at the end of each timed region, for 15% of that region's time.
SLOWDOWN = """

def _plant(timing):
    def slowed(work):
        def run(*args):
            start = timing.perf_counter()
            result = work(*args)
            end = timing.perf_counter()
            steady = isinstance(result, float)
            while timing.perf_counter() < end + 0.15 * (result if steady else end - start):
                pass
            return result + timing.perf_counter() - end if steady else result

        return run

    for sampler in (timing.SteadyState, timing.Compilation):
        def start(self, work, *args, start=sampler.__init__, **options):
            start(self, slowed(work), *args, **options)

        sampler.__init__ = start


if _timing := __import__("sys").modules.get("benchmarks.harness.timing"):
    _plant(_timing)
"""
# It also stops by itself, should this script be killed.
SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**6))"

KBENCH, ASV = "kbench compare", "asv continuous"


@dataclasses.dataclass(frozen=True)
class Trial:
    """One command, `runs` times. B is the tag `identical` or `planted`, and A is `base`."""

    phase: str
    tool: str
    busy: bool
    b: str
    benchmarks: Sequence[str]
    runs: int
    budget: int | None = None

    @property
    def key(self) -> str:
        return f"{self.phase}-{'busy' if self.busy else 'quiet'}-{self.b}"


TRIALS = (
    Trial("quiet", KBENCH, False, "identical", MIXED, 5, 105),
    Trial("quiet", KBENCH, False, "planted", PLANTED, 1),
    Trial("busy", KBENCH, True, "identical", MIXED, 5, 105),
    Trial("busy", KBENCH, True, "planted", PLANTED, 1),
    Trial("op", KBENCH, False, "identical", ONE_OP, 3),
    *(
        Trial("asv", ASV, busy, b, benchmarks, 1)
        for busy in (False, True)
        for b, benchmarks in (("identical", MIXED), ("planted", PLANTED))
    ),
)
PHASES = ("setup", *dict.fromkeys(trial.phase for trial in TRIALS))


def plant(source: Path, clone: Path) -> None:
    """Makes the three commits from the working tree of `source`. Environments are kept."""
    commit = sides.working_tree(source)
    if not clone.exists():
        history.git(source, "init", "--quiet", str(clone))
    history.git(clone, "fetch", "--quiet", "--depth=1", str(source), commit)
    history.git(clone, "checkout", "--quiet", "--force", "--detach", commit)
    with sides.variables(**sides.SNAPSHOT_IDENTITY):
        for tag, addition in (("base", ""), ("identical", ""), ("planted", SLOWDOWN)):
            with (clone / "kernellib/__init__.py").open("a") as file:
                file.write(addition)
            history.git(clone, "commit", "--no-gpg-sign", "--allow-empty", "-qanm", tag)
            history.git(clone, "update-ref", f"refs/tags/{tag}", "HEAD")
    history.git(clone, "checkout", "--quiet", "base")


@contextlib.contextmanager
def _one_busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", SPIN]) as spinner:
        try:
            yield
        finally:
            spinner.kill()


def asv_verdicts(table: str) -> list[str]:
    """From the marks in asv's table. It has no `unsure`: its `~` is reported as no change."""
    marks = {"+": "slower", "-": "faster", "!": "failed", "*": "failed"}
    verdicts = []
    for mark, *values in re.findall(r"^\| ([-+!*x ]) +\|([^|]*)\|([^|]*)\|", table, re.MULTILINE):
        gaps = {value.strip() for value in values} & {"n/a", "failed"}
        unmeasured = "failed" if "failed" in gaps else "skipped"
        verdicts.append(unmeasured if gaps else marks.get(mark, "same"))
    return verdicts


def _run(trial: Trial, clone: Path, output: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", *trial.tool.split(), "base", trial.b]
    command += [f"--bench={regex}" for regex in trial.benchmarks]
    details, log = output.with_suffix(".details"), output.with_suffix(".log")
    details.unlink(missing_ok=True)
    if trial.tool == ASV:
        command.append("--no-only-changed")
    else:
        command += [f"--json={details}", *([f"--budget={trial.budget}"] if trial.budget else [])]
    with _one_busy_core() if trial.busy else contextlib.nullcontext(), log.open("w") as file:
        started = monotonic()
        subprocess.run(command, cwd=clone, stdout=file, stderr=file)
        seconds = monotonic() - started
    verdicts = asv_verdicts(log.read_text()) if trial.tool == ASV else []
    if details.exists():
        verdicts = [result["verdict"] for result in json.loads(details.read_text())["results"]]
    if not set(verdicts) - {"skipped", "failed"}:
        raise KbenchError(f"`{trial.tool}` measured nothing; see {log}")
    return {"seconds": seconds, "verdicts": collections.Counter(verdicts)}


def table(folder: Path) -> str:
    shown = ("slower", "faster", "same", "unsure", "failed")
    headings = ["command", "machine", "B", "runs", "comparisons", *shown, "seconds a run"]
    lines = [f"| {' | '.join(headings)} |", "|---|---|---|" + "--:|" * (len(headings) - 3)]
    for trial in sorted(TRIALS, key=lambda t: (t.phase == "op", t.b, t.busy)):
        runs = [json.loads(path.read_text()) for path in folder.glob(f"runs/{trial.key}-*.json")]
        if not runs:
            continue
        counts = [sum(each["verdicts"].get(verdict, 0) for each in runs) for verdict in shown]
        cells = [
            f"`{trial.tool}{f' -b {ONE_OP[0]}' if trial.phase == 'op' else ''}`",
            "one core busy" if trial.busy else "quiet",
            "15% slower" if trial.b == "planted" else "identical",
            *map(str, [len(runs), sum(counts), *counts]),
            f"{sum(each['seconds'] for each in runs) / len(runs):.0f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _set_up(folder: Path) -> None:
    """Builds the environment and all three commits, and checks that the cases run."""
    (folder / "ready").unlink(missing_ok=True)
    (folder / "runs").mkdir(parents=True, exist_ok=True)
    for path in (folder / "runs").iterdir():
        path.unlink()
    plant(run.find_config(None, None).parent, folder / "repo")
    for b, benchmarks in (("planted", PLANTED[:1]), ("identical", MIXED)):
        _run(Trial("setup", KBENCH, False, b, benchmarks, 1, 15), folder / "repo", folder / "setup")
    (folder / "ready").touch()


def calibrate(folder: Path, phases: Sequence[str] | None, runs: int | None) -> None:
    if "setup" in (phases or ()) or not (folder / "ready").exists():
        print("Setting up", file=sys.stderr)
        _set_up(folder)
    for trial in TRIALS:
        count = runs if runs and trial.benchmarks == MIXED else trial.runs
        for number in range(count if trial.phase in (phases or PHASES) else 0):
            path = folder / "runs" / f"{trial.key}-{number}.json"
            if not path.exists():
                text = json.dumps(_run(trial, folder / "repo", path))
                safeguards.write_atomically(lambda name, x: Path(name).write_text(x), path, text)
                print(f"{path.stem}: {text}", file=sys.stderr)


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
    parser.add_argument("--runs", type=int, help="how often to compare the mixed, identical cases")
    args = parser.parse_args(argv)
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
