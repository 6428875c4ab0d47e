"""Takes out of a result file, as it is read, what an earlier release should not have stored."""

import re
from collections.abc import Mapping
from pathlib import Path

from asv import util
from asv.environment import get_env_name
from asv.results import Results

from ...project.project import Project
from ...system import privacy
from ...system.labels import ALL_SETTINGS, DIGEST, MASK, LabelRules, masked

LONG_VALUE_PIECE = re.compile(r"KBENCH_(\w+)_\d+")


def _stored_settings(labels: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that the labels hold, with each long value in one piece again."""
    variables: dict[str, str] = {}
    for label, value in labels.items():
        if label.startswith(DIGEST):
            continue
        piece = LONG_VALUE_PIECE.fullmatch(label)
        name = piece[1] if piece else label
        variables[name] = variables.get(name, "") + str(value)
    return variables


def _is_to_withhold(name: str, rules: LabelRules) -> bool:
    """A name that no run records by itself came from asv's matrix, as that was then."""
    is_unknown = rules.may_move_a_number(name) and not rules.is_public(name)
    return is_unknown or privacy.says_secret(name)


def _relabel(results: Results, private: Mapping[str, str], rules: LabelRules) -> None:
    """Gives it the labels and the name that a run with its variables has today."""
    labels = results.env_vars
    for label in list(labels):
        piece = LONG_VALUE_PIECE.fullmatch(label)
        if (piece[1] if piece else label) in private:
            del labels[label]
    labels |= masked({name: private[name] for name in private if name in rules.declared})
    labels.pop(ALL_SETTINGS, None)
    of_the_shell = {
        name: value
        for name, value in (_stored_settings(labels) | dict(private)).items()
        if name not in rules.declared and rules.is_recorded(name)
    }
    labels |= rules.as_labels(of_the_shell)
    tool = results.env_name.partition("-")[0]
    tagged = {("nobuild", name): value for name, value in labels.items()}
    results._env_name = get_env_name(tool, results._python, results._requirements, tagged)


def withhold(results: Results, project: Project) -> dict[str, str]:
    """Cleans the labels and the causes, and returns the variables that it has taken out."""
    withheld = {
        name: value
        for name, value in _stored_settings(results.env_vars).items()
        if _is_to_withhold(name, project.rules) and not value.startswith(MASK)
    }
    if withheld:
        _relabel(results, withheld, project.rules)
    knowing_them = project.settings.with_variables(withheld)
    for stats in results._stats.values():
        for of_a_case in stats or ():
            if isinstance(of_a_case.get("cause"), str):
                of_a_case["cause"] = knowing_them.publishable(of_a_case["cause"])
    return withheld


def file_pattern(path: Path, withheld: Mapping[str, str] | None = None) -> str:
    """Returns a glob for a result file. It leaves out the variables that the name holds."""
    name = path.name
    starts = [name.find(util.sanitize_filename(variable)) for variable in withheld or ()]
    for part in re.finditer(r"(?<=-)[A-Z][A-Z0-9]*_[A-Z0-9_]*", name):
        if not part[0].startswith("KBENCH_DEVICE"):
            starts.append(part.start())
    cut = min((start for start in starts if start >= 0), default=None)
    return f"{path.parent.name}/{name if cut is None else f'{name[:cut]}*.json'}"
