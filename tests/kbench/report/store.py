"""A repository and asv results with chosen values, for the real suite's benchmarks."""

import functools
import itertools
import json
import math
import random
import subprocess
import sys
from types import SimpleNamespace

from asv.machine import Machine
from asv.results import Results
from asv.runner import BenchmarkResult

from kbench.history.series import readable
from kbench.history.store.writing import ResultFile
from kbench.model.cases import Case
from kbench.model.results import Record, Result
from tests.kbench.scratch import ROOT, git
from tests.kbench.stand_in import project_of

ARGMAX = "kernels.argreduce.Argmax"
TIME, BYTES = f"{ARGMAX}.time_to_completion", f"{ARGMAX}.track_call_bytes"
RATIO = f"{ARGMAX}.track_ratio_to_baseline"
NATIVE, BASELINE = ("rows_f32", "native"), ("rows_f32", "baseline")
MARKUP = "<img src=x onerror=alert(1)> $x^$ & #1 50% a\\b"
DISCOVER = "import asv_runner.discovery as d, sys; d.list_benchmarks(sys.argv[1], sys.stdout)"


@functools.cache
def discover():
    command = [sys.executable, "-c", DISCOVER, str(ROOT / "benchmarks")]
    listed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    return {benchmark["name"]: benchmark for benchmark in json.loads(listed)}


def _make_history(folder, subjects):
    stream = b"".join(
        b"commit refs/heads/main\ncommitter T <t@example.com> %d +0000\ndata %d\n%s\n"
        % (1_700_000_000 + 3600 * i, len(subject.encode()), subject.encode())
        for i, subject in enumerate(subjects)
    )
    git(folder, "init", "--quiet", "--initial-branch=main")
    subprocess.run(["git", "fast-import", "--quiet"], input=stream, cwd=folder, check=True)
    return git(folder, "rev-list", "--reverse", "main").split()


def paired(value, group=None, causes=None, **record):
    """Results of one value are one measurement, unless they name their groups."""
    record = {"origin": "one", "raw": value, "error": 0.01, "freedom": 20} | record
    samples = [value * 0.99, value * 1.01]
    return Result(value, samples, record=Record(1, group or str(value), **record), causes=causes)


class Store:
    def __init__(self, folder, subjects=("First", "Second", "Third")):
        self.benchmarks = json.loads(json.dumps(discover()))
        folder.mkdir(exist_ok=True)
        self.commits = _make_history(folder, subjects)
        self.results, self.html = folder / "results", folder / "html"
        self.results.mkdir()
        self.config = folder / "asv.conf.json"
        places = {"repo": folder, "results_dir": self.results, "html_dir": self.html}
        places |= {"benchmark_dir": ROOT / "benchmarks", "env_dir": folder / "env"}
        settings = json.loads((ROOT / "asv.conf.json").read_text())
        self.config.write_text(json.dumps(settings | places, default=str))
        self.save_benchmarks()

    @property
    def project(self):
        return project_of(**json.loads(self.config.read_text()))

    def save_benchmarks(self):
        (self.results / "benchmarks.json").write_text(json.dumps(self.benchmarks | {"version": 2}))

    def add(
        self, index, values, machine="desk", jax="0.10.2", cpu="Fast 9", built=True, **variables
    ):
        """`values[name, *params]`, with workloads by their labels. None fails; others skip."""
        details = Machine()
        vars(details).update(machine=machine, cpu=cpu)
        details.save(str(self.results))
        variables = {"KBENCH_DEVICE": "cpu"} | variables
        environment = f"jax{jax}-{variables['KBENCH_DEVICE']}-{len(variables)}"
        params = {"machine": machine, "cpu": cpu, "jax": jax}
        date = 1_700_000_000_000 + 3_600_000 * index
        results = Results(params, {}, self.commits[index], date, "3.11", environment, variables)
        for name in {key[0] for key in values}:
            benchmark = self.benchmarks[name]
            cases = itertools.product(*benchmark["params"])
            keys = ((name, *(p.strip("'").partition("@")[0] for p in case)) for case in cases)
            row = [values.get(key, math.nan) for key in keys]
            nothing = [None] * len(row)
            result = BenchmarkResult(row, nothing, nothing, 0, "", None)
            results.add_result(benchmark, result, duration=1.0 if built else None)
        results.save(str(self.results))
        return self.results / machine / f"{self.commits[index][:8]}-{environment}.json"

    def case(self, name, *labels):
        """With workloads by their labels, as in `add`."""
        every = Case.all_of(self.benchmarks[name])
        return next(x for x in every if tuple(map(readable, x.params.values())) == labels)

    def add_results(self, index, results, details=None, **variables):
        """As the engine stores them. `results` maps a case to its `Result`."""
        machine = Machine()
        vars(machine).update(machine="desk", **details or {})
        machine.save(str(self.results))
        name = "-".join(["cpu", *variables])
        env = SimpleNamespace(python="3.11", requirements={}, name=name, env_vars=variables)
        file = ResultFile(self.project, vars(machine), env, self.commits[index])
        for case, result in results.items():
            file.put(case, result, 1, 1.0)
        file.save(1_700_000_000_000 + 3_600_000 * index, finished=True)

    def add_paired_history(self, counts, factors=None):
        """So many CPU cases of each benchmark, all new at every commit.

        They take `factors` of a millisecond, or else are noisy and slower from halfway.
        """
        rng, cases = random.Random(0), []
        for name, count in counts.items():
            every = Case.all_of(self.benchmarks[name])
            cases += [x for x in every if not x.missing_hardware("cpu")][:count]
        for index, commit in enumerate(self.commits):
            level = 2e-3 if 2 * index > len(self.commits) else 1e-3
            values = (
                1e-3 * factors[index] if factors else rng.gauss(1, 0.01) * level for _ in cases
            )
            results = (paired(value, commit[:10]) for value in values)
            self.add_results(index, dict(zip(cases, results, strict=True)))

    def published(self, name):
        return json.loads((self.html / name).read_text())
