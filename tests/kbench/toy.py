"""A project without JAX for real asv: a commit installs in a moment, and its clock is made up.

A call of `time_work` takes the commit's COST, times the machine's LOAD, times a noise of NOISE.
"""

import json
import os
import re
import sys
from pathlib import Path

from tests.kbench.scratch import ROOT, Scratch, git, record_in

WORK, SIZE = "suite.Work.time_work", "suite.track_size"
INSTALL = """
import pathlib, shutil, sysconfig
assert not pathlib.Path("broken").exists()
site = pathlib.Path(sysconfig.get_path("platlib"))
shutil.rmtree(site / "toy", ignore_errors=True)
shutil.copytree("toy", site / "toy")
(about := site / "toy-1.dist-info").mkdir(exist_ok=True)
(about / "METADATA").write_text("Name: toy\\nVersion: 1\\n\\n" + pathlib.Path("README").read_text())
files = [*(site / "toy").iterdir(), about / "METADATA"]
(about / "RECORD").write_text("".join(f"{x.relative_to(site)},,\\n" for x in files))
"""
SUITE = """
import os, random, time, traceback
import toy

def note(*words):
    commit = os.environ.get("_".join(["ASV", "COMMIT"]), "-")  # Spelt out, it would end sharing.
    with open(os.environ["EVENTS"], "a") as file:
        print(*words, commit, os.getpid(), file=file)

class Work:
    params, param_names = [["a", "b"]], ["kind"]
    clock, repeat = 0.0, (3, 3, 9.0)

    def setup(self, kind):
        if not self.clock:
            self.bias = random.Random().lognormvariate(0, float(os.environ.get("NOISE", 0.002)))

    def timer(self):
        return self.clock

    def time_work(self, kind):
        is_timed = all(x.f_code.co_name != "inputs" for x, _ in traceback.walk_stack(None))
        note("call" if is_timed else "watched", kind)
        if is_timed and os.environ.get("HANG") == kind:
            time.sleep(600)
        self.clock += toy.COST[kind] * self.bias * float(os.environ.get("LOAD", 1))

def track_size():
    return toy.SIZE
track_size.unit = "bytes"
"""


class Toy(Scratch):
    def __init__(self, path, shared):
        self.path, self.shared = Path(path), Path(shared)
        self._calls_read = 0
        self.append("benchmarks/__init__.py", "")
        self.append("benchmarks/suite.py", SUITE)
        self.append("install.py", INSTALL)
        self.append(".gitignore", "__pycache__\n/.asv\n/kbench\n")
        (self.path / "kbench").symlink_to(ROOT / "kbench")
        config = json.loads((ROOT / "asv.conf.json").read_text())
        config |= {"project": "toy", "matrix": {}, "exclude": [], "build_command": []}
        config |= {"install_command": ["python install.py"], "env_dir": str(self.shared / "env")}
        self.append("asv.conf.json", json.dumps(config))
        git(self.path, "init", "--quiet", "--initial-branch=trunk")

    def step(self, a=1.0, b=1.0, size=8, broken=False):
        """A commit. Its README is always new."""
        self.append("README", "More.\n")
        self.append("toy/__init__.py", "")
        (self.path / "toy/__init__.py").write_text(f"COST = dict(a={a}, b={b})\nSIZE = {size}\n")
        (self.path / "broken").touch() if broken else (self.path / "broken").unlink(missing_ok=True)
        return self.commit(f"a={a} b={b}")

    def environ(self, **variables):
        # As after activating: asv would take a version manager's shim for this Python.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        return super().environ(PATH=path, EVENTS=self.path.parent / "events", **variables)

    def calls(self):
        """(kind, commit, process) for each call since this was last asked.

        Calls that are only watched for the files that they open are left out.
        """
        (events := self.path.parent / "events").touch()
        lines = events.read_text().split("\n")[self._calls_read : -1]
        self._calls_read += len(lines)
        return [tuple(line.split()[1:]) for line in lines if not line.startswith("watched")]

    def stored(self, commit, kind="a"):
        """The value, the samples and the record."""
        (results,), params = self.results(commit), [[repr(kind)]]
        getters = results.get_result_value, results.get_result_samples, results.get_result_stats
        value, samples, stats = (get(WORK, params)[0] for get in getters)
        return value, samples, record_in(stats)

    def marks(self, a, b):
        table = self.run("asv", "compare", a, b)
        return {name: mark for mark, name in re.findall(r"^\| (\S) .*\| (\S+) +\|$", table, re.M)}

    def regressions(self):
        self.run("asv", "publish")
        site = self.path / ".asv/html"
        hashes = json.loads((site / "index.json").read_text())["revision_to_hash"]
        listed = json.loads((site / "regressions.json").read_text())["regressions"]
        return {(name, hashes[str(jump[1])]) for name, *_, jumps in listed for jump in jumps}
