"""`asv rm`. asv's own would drop the records, and crash on a key that some file lacks."""

import fnmatch
from collections.abc import Sequence

from asv import util
from asv.console import log
from asv.results import Results, iter_results
from asv_runner.console import get_answer_default

from ...history.store import withholding, writing
from ...project.project import Project


def _matches(results: Results, key: str, pattern: str) -> bool:
    if key == "commit_hash":
        return bool(util.hash_equal(results.commit_hash, pattern))
    value = results._python if key == "python" else results.params.get(key)
    return value is not None and fnmatch.fnmatchcase(str(value), pattern)


def main(project: Project, patterns: Sequence[str], confirmed: bool = True) -> None:
    wanted: dict[str, str] = {}
    for key, equals, pattern in (word.partition("=") for word in patterns):
        if not equals:
            raise util.UserError(f"Invalid pattern '{key}'")
        if key in wanted:
            raise util.UserError(f"'{key}' appears more than once")
        wanted[key] = pattern
    benchmark = wanted.pop("benchmark", None)
    files = []
    for results in iter_results(project.asv.results_dir):
        withholding.withhold(results, project)
        if all(_matches(results, key, pattern) for key, pattern in wanted.items()):
            files.append(results)
    names = {file: fnmatch.filter(file.get_all_result_keys(), benchmark or "") for file in files}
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
            results.rm(project.asv.results_dir)
        else:
            writing.save(results, project.results_dir)
