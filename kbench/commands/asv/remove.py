"""`asv rm`. asv's own would drop the records, and crash on a key that some file lacks."""

import fnmatch
from collections.abc import Sequence
from typing import Any

from asv import util
from asv.console import log
from asv.results import Results, iter_results
from asv_runner.console import get_answer_default

from ...history.store import writing


def _matches(results: Results, key: str, pattern: str) -> bool:
    if key == "commit_hash":
        return util.hash_equal(results.commit_hash, pattern)
    value = results._python if key == "python" else results.params.get(key)
    return value is not None and fnmatch.fnmatchcase(str(value), pattern)


def run(conf: Any, patterns: Sequence[str], confirmed: bool = True) -> None:
    wanted: dict[str, str] = {}
    for key, equals, pattern in (each.partition("=") for each in patterns):
        if not equals:
            raise util.UserError(f"Invalid pattern '{key}'")
        if key in wanted:
            raise util.UserError(f"'{key}' appears more than once")
        wanted[key] = pattern
    benchmark = wanted.pop("benchmark", None)
    files = [
        x for x in iter_results(conf.results_dir) if all(_matches(x, *w) for w in wanted.items())
    ]
    names = {x: fnmatch.filter(x.get_all_result_keys(), benchmark or "") for x in files}
    if benchmark is None:
        log.info(f"Removing {len(files)} files")
    else:
        files = [results for results in files if names[results]]
        log.info(f"Removing {sum(map(len, names.values()))} benchmarks in {len(files)} files")
    if not (confirmed or get_answer_default("Perform operations", "n").lower().startswith("y")):
        return
    for results in files:
        for name in names[results]:
            results.remove_result(name)
        if benchmark is None:
            results.rm(conf.results_dir)
        else:
            writing.save(results, conf.results_dir)
