"""Makes a long history out of this repository's stored results, to time `asv publish` on.

The measured commits repeat in a cycle. What a run measured anew is a new measurement at each turn,
and what it carried over stays as it is.
"""

import argparse
import itertools
import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

START = 1_700_000_000


def make_commits(folder: Path, count: int) -> list[str]:
    stream = "".join(
        f"commit refs/heads/main\ncommitter T <t@example.com> {START + 3600 * number} +0000\n"
        f"data <<END\nChange one op, for the time number {number} in this history\nEND\n"
        for number in range(count)
    )
    git = "git", "-C", str(folder)
    subprocess.run([*git, "init", "--quiet", "--initial-branch=main"], check=True)
    subprocess.run([*git, "fast-import", "--quiet"], input=stream.encode(), check=True)
    return subprocess.check_output([*git, "rev-list", "--reverse", "main"], text=True).split()


def records(file: dict[str, Any]) -> list[dict[str, Any]]:
    rows = (
        dict(zip(file["result_columns"], row, strict=False)) for row in file["results"].values()
    )
    return [record for row in rows for record in row.get("stats_record") or () if record]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="of one machine, such as .asv/results/NAME")
    parser.add_argument("folder", type=Path, help="a new one, in which to run `asv publish`")
    parser.add_argument("--commits", type=int, default=2000)
    parser.add_argument("--cycle", type=int, default=10, help="how many commits to repeat")
    args = parser.parse_args()

    (target := args.folder / ".asv/results" / args.results.name).mkdir(parents=True)
    shutil.copy(args.results / "machine.json", target)
    shutil.copy(args.results.parent / "benchmarks.json", target.parent)
    shutil.copy("asv.conf.json", args.folder)
    for name in ("benchmarks", "kbench"):
        (args.folder / name).symlink_to(Path(name).resolve())
    every = (json.loads(path.read_bytes()) for path in args.results.glob("*-*.json"))
    files = sorted(every, key=lambda file: file["date"])[: args.cycle]
    constant = set.intersection(*({record["group"] for record in records(x)} for x in files))
    commits = make_commits(args.folder, args.commits)
    for number, (commit, file) in enumerate(zip(commits, itertools.cycle(files))):
        for record in records(file):
            if (group := record["group"][:10]) not in constant:
                record["group"] = f"{group}{number // len(files)}"
        file |= {"commit_hash": commit, "date": 1000 * (START + 3600 * number)}
        (target / f"{commit[:8]}-{file['env_name']}.json").write_text(json.dumps(file))


if __name__ == "__main__":
    main()
