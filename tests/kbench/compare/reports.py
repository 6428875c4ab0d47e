"""Made-up findings of `kbench compare`."""

from kbench.measure.comparison import judge
from kbench.model.cases import Case
from kbench.model.changes import Change
from kbench.report.compare import CompareReport
from kbench.stats.design import gate


def case(name, params=(), type="time", unit="seconds"):
    return Case(name, 0, dict(params), {"type": type, "unit": unit})


def ended(name, verdict, at, reason):
    return Change(case=case(name), verdict=verdict, ended_at=at, reason=reason)


def measured(name, a, b, **options):
    return judge(case(name, **options), [(a, b)] * 4, gate(0.05, 1))


def report(*changes, title="old", **options):
    return CompareReport(title, "new", 0.05, 1.0, changes, **options)


def noisy(name, ratio, spread, blocks=6):
    """The blocks' ratios are in turn above and below `ratio`, by the factor `spread`."""
    pairs = [(1, ratio * spread), (1, ratio / spread)] * (blocks // 2)
    return judge(case(name), pairs, gate(0.05, 1))
