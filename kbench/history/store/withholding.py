"""Takes out of a result file, as it is read, what an earlier release should not have stored."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from asv import util
from asv.environment import get_env_name
from asv.results import Results

from ...system import privacy, settings

LONG_VALUE_PIECE = re.compile(r"KBENCH_(\w+)_\d+")


def _stored_settings(labels: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that the labels hold, with each long value in one piece again."""
    found: dict[str, str] = {}
    for label, value in labels.items():
        if label.startswith(settings.DIGEST):
            continue
        piece = LONG_VALUE_PIECE.fullmatch(label)
        name = piece[1] if piece else label
        found[name] = found.get(name, "") + str(value)
    return found


def _is_to_withhold(name: str) -> bool:
    """A name that no run records by itself came from asv's matrix, as that was then."""
    is_unknown = settings.may_move_a_number(name, os.environ) and not settings.is_public(name)
    return is_unknown or privacy.says_secret(name)


def _relabel(results: Results, private: Mapping[str, str]) -> None:
    """Gives it the labels and the name that a run with its variables has today."""
    labels = results.env_vars
    for label in list(labels):
        piece = LONG_VALUE_PIECE.fullmatch(label)
        if (piece[1] if piece else label) in private:
            del labels[label]
    declared = settings.declared()
    labels |= settings.masked({name: x for name, x in private.items() if name in declared})
    labels.pop(settings.ALL_SETTINGS, None)
    of_the_shell = {
        name: value
        for name, value in (_stored_settings(labels) | dict(private)).items()
        if name not in declared and settings.is_recorded(name, os.environ)
    }
    labels |= settings.as_labels(of_the_shell)
    tool = results.env_name.partition("-")[0]
    tagged = {("nobuild", name): value for name, value in labels.items()}
    results._env_name = get_env_name(tool, results._python, results._requirements, tagged)


def load(asvs: Callable[..., Results], path: str, machine_name: str | None = None) -> Results:
    """In the place of `Results.load`. `withheld` has the variables that were taken out."""
    results: Any = asvs(path, machine_name)
    stored = _stored_settings(results.env_vars)
    results.withheld = {
        name: value
        for name, value in stored.items()
        if _is_to_withhold(name) and not value.startswith(settings.MASK)
    }
    if results.withheld:
        _relabel(results, results.withheld)
    known_values = {**os.environ, **results.withheld}
    for stats in results._stats.values():
        for of_a_case in stats or ():
            if isinstance(of_a_case.get("cause"), str):
                of_a_case["cause"] = privacy.publishable(of_a_case["cause"], known_values)
    return results


def file_pattern(path: Path, withheld: Mapping[str, str] | None = None) -> str:
    """Returns a glob for a result file. It leaves out the variables that the name holds."""
    name = path.name
    starts = [name.find(util.sanitize_filename(variable)) for variable in withheld or ()]
    for part in re.finditer(r"(?<=-)[A-Z][A-Z0-9]*_[A-Z0-9_]*", name):
        if not part[0].startswith("KBENCH_DEVICE"):
            starts.append(part.start())
    cut = min((start for start in starts if start >= 0), default=None)
    return f"{path.parent.name}/{name if cut is None else f'{name[:cut]}*.json'}"
