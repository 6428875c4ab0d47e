"""A project's life, in any order of events. After each, the results keep their promises."""

import csv
import json
import math
import random
import tempfile

import pytest
from hypothesis import HealthCheck, Phase, example, given, note, settings, strategies

from kbench.errors import KbenchError
from kbench.model.verdicts import Status
from kbench.report import entries
from kbench.report.page import spreadsheet
from tests.kbench.life.world import COUNT, DRIFTS, SECRET, TIME, World

# How often each event comes. Hypothesis's own choice of rules would mostly repeat one or two.
EVENTS = {
    "commit_a_change": 7,
    "commit_a_fault": 1,
    "edit_the_suite": 4,
    "run": 3,
    "run_quickly": 2,
    "run_on_a_failing_machine": 1,
    "get_killed": 2,
    "damage_a_file": 1,
    "accept": 3,
    "publish": 1,
}
# Factors on the time and on the count.
LIBRARY_CHANGES = [(1, 1), (1, 1), (1, 1), (2, 1), (0.5, 1), (1, 2), (1, 0.5)]
TOLERANCE = 1.06  # For the processes' noise.


class Life:
    def __init__(self, folder, seed):
        self.world, self.chance = World(folder, seed), random.Random(seed)
        self.world.commit(seconds=1.0, items=1024)
        # By commit and benchmark: its row of the file, the suite that gave it, and if it is full.
        self.rows, self.suites, self.full = {}, {}, set()
        self.damaged, self.cut_short, self.accepted = set(), set(), set()
        self.last_checked = None
        self._run(self.world.commits)

    def _some_range(self):
        """Most runs are of the newest commit."""
        commits, back = self.world.commits, self.chance.choice([0, 0, 0, 1, 2])
        return commits[: max(1, len(commits) - back)][-self.chance.choice([1, 1, 2, 4]) :]

    def _rows_of(self, commit):
        path = self.world.result_file(commit)
        if commit in self.damaged or not path.exists():
            return {}
        stored = json.loads(path.read_text())
        columns = stored["result_columns"]
        return {name: dict(zip(columns, x, strict=True)) for name, x in stored["results"].items()}

    def _run(self, commits, **how):
        world = self.world
        note(f"  asv run {[world.commits.index(commit) for commit in commits]} {how}")
        ended = world.run(commits, drift=self.chance.choice(DRIFTS), **how)
        self.damaged -= set(commits)
        if not how.get("quick"):
            self.cut_short = self.cut_short - set(commits) if ended else self.cut_short | {*commits}
        for commit in world.commits:
            rows = self._rows_of(commit)
            for name in (TIME, COUNT):
                self._note(commit, name, rows.get(name), is_quick=how.get("quick", False))

    def _note(self, commit, name, row, is_quick):
        key, before = (commit, name), self.rows.get((commit, name))
        if row == before:
            return
        has_value = row is not None and row["result"] != [None]
        assert has_value or not before or before["result"] == [None], "a value was lost"
        assert not (is_quick and key in self.full), "a quick result replaced a full one"
        self.rows[key], self.suites[key] = row, self.world.suite
        if has_value and not is_quick:
            self.full.add(key)

    def commit_a_change(self):
        """As under CI, a run mostly follows at once."""
        last, factors = (
            self.world.libraries[self.world.commits[-1]],
            self.chance.choice(LIBRARY_CHANGES),
        )
        self.world.commit(last.seconds * factors[0], max(1, int(last.items * factors[1])))
        note(f"  {self.world.libraries[self.world.commits[-1]]}")
        if self.chance.random() < 0.7:
            self._run_in_full(self.world.commits[-1:], skip_existing=False)

    def commit_a_fault(self):
        last = self.world.libraries[self.world.commits[-1]]
        self.world.commit(last.seconds, last.items, raises=True)

    def edit_the_suite(self):
        part = self.chance.choice(["size", "rows", "outside", "factor", "remark"])
        self.world.edit_suite(**{part: {1: 3, 3: 9}.get(self.world.suite[part], 1)})
        note(f"  {self.world.suite}")

    def run(self):
        self._run_in_full(self._some_range(), skip_existing=self.chance.random() < 0.4)

    def _run_in_full(self, commits, skip_existing):
        world = self.world
        self._run(commits, skip_successful=skip_existing)
        for commit in (x for x in commits if not world.libraries[x].raises):
            assert {(commit, TIME), (commit, COUNT)} <= self.full
        earlier = world.commits[: world.commits.index(commits[0])]
        has_a_parent = earlier and {(earlier[-1], TIME), (earlier[-1], COUNT)} <= self.full
        if has_a_parent and not skip_existing:
            unjudged = {doubt.commit.hash for doubt in world.verdict().doubts}
            assert unjudged.isdisjoint(commits), "a commit was not judged against its parent"

    def run_quickly(self):
        self._run(self._some_range(), quick=True)

    def run_on_a_failing_machine(self):
        self._run(self._some_range(), fails=True)

    def get_killed(self):
        self._run(self._some_range(), killed_after=self.chance.randrange(10))

    def damage_a_file(self):
        commit = self._some_range()[0]
        note(f"  {self.world.commits.index(commit)}")
        if (path := self.world.result_file(commit)).exists():
            path.write_bytes(path.read_bytes()[:100])
            self.damaged.add(commit)
            for key in ((commit, TIME), (commit, COUNT)):
                self.rows.pop(key, None)
                self.full.discard(key)

    def _has_results(self):
        return any(map(self._rows_of, self.world.commits))

    def accept(self):
        for entry in self.world.verdict().slowdowns[:1] if self._has_results() else ():
            self.world.accept(entry.commit.hash)
            self.accepted |= {(entry.commit.hash, step.series.name) for step in entry.steps}
            assert entry.commit not in [x.commit for x in self.world.verdict().slowdowns]

    def publish(self):
        if not self._has_results():
            return
        verdict, site = self.world.publish(), self.world.path / "html"
        self._check_values(site / "results.csv")
        is_said_to_be_clear = "Nothing is slower" in (site / "index.html").read_text()
        assert is_said_to_be_clear == (verdict.status == Status.CLEAR)
        assert not any(SECRET in x.read_text() for x in site.glob("re*.*"))

    def _cost(self, commit, name):
        library = self.world.libraries[commit]
        return library.seconds if name == TIME else library.items

    def _check_values(self, path):
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [row for row in csv.DictReader(file) if row["status"] == "ok"]
        for row in rows:
            commit, name, value = row["commit"], row["benchmark"], float(row["value"])
            suite = self.suites[commit, name]
            if name == COUNT:
                assert value == self._cost(commit, name) * suite["size"] * suite["outside"]
                continue
            true = self._cost(commit, name) * suite["size"] * suite["rows"] * suite["factor"]
            assert min(DRIFTS) / TOLERANCE < value / true < max(DRIFTS) * TOLERANCE

    def _check_that_it_is_clear(self, verdict):
        assert not self.damaged
        measured = [x for x in self.world.commits if self.world.result_file(x).exists()]
        assert measured[-1] not in self.cut_short
        for series in verdict.series:
            commits = [point.commit.hash for point in series.measured]
            assert commits[-1] == measured[-1]
            costs = [math.inf, *(self._cost(commit, series.name) for commit in commits)]
            for place, commit in enumerate(commits[1:], 2):
                lasts = min(costs[place:]) > costs[place - 1]
                ends_a_dip = place > 2 and costs[place] <= costs[place - 2]
                is_accepted = any((x, series.name) in self.accepted for x in commits[place - 1 :])
                assert not lasts or ends_a_dip or is_accepted, f"{commit} is slower"

    def _had_a_control(self, step):
        """A quick run has none, so it can know only of the edits that the suite's text shows."""
        ends = [(commit.hash, step.series.name) for commit in (step.last_before, step.commit)]
        unseen = "rows" if step.series.name == TIME else "outside"
        quick = [key for key in ends if key not in self.full]
        return not quick or len({self.suites.get(key, {}).get(unseen) for key in ends}) == 1

    def check_the_promises(self):
        files = [*self.world.path.glob("results/**/*.*"), *self.world.path.glob("*.toml")]
        stored = [path.read_text() for path in files]
        if stored == self.last_checked:
            return
        self.last_checked = stored
        assert not any(SECRET in text for text in stored)
        try:
            verdict = self.world.verdict()
        except KbenchError:
            assert not self._has_results()
            return
        (name,) = spreadsheet.write(self.world.path / "env", verdict.environments)
        path = self.world.path / "env" / name
        self._check_values(path)
        for step in filter(self._had_a_control, verdict.steps):
            before, after = (
                self._cost(x.hash, step.series.name) for x in (step.last_before, step.commit)
            )
            assert after != before, "a step is false"
            assert (after > before) == step.is_slower
        if verdict.status == Status.CLEAR:
            self._check_that_it_is_clear(verdict)
        else:
            assert "Nothing is slower" not in entries.headline(verdict)


def live(seed, events=24):
    with tempfile.TemporaryDirectory() as folder:
        life = Life(folder, seed)
        for event in life.chance.choices(list(EVENTS), EVENTS.values(), k=events):
            note(event)
            getattr(life, event)()
            life.check_the_promises()


@pytest.mark.slow
@settings(
    max_examples=15,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # A smaller seed is no simpler a life.
    suppress_health_check=list(HealthCheck),
)
@example(seed=103)  # A commit is measured again, after an edit, in the middle of a dip.
@given(seed=strategies.integers(0, 2**32))
def test_a_projects_life(seed):
    live(seed)
