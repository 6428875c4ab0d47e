"""Writes report.html, which needs no other file, the CSV, and the verdict on the front page."""

import base64
import collections
import hashlib
import math
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2

from ... import units
from ...history import kernels as latest
from ...history.regressions import Verdict
from ...history.series import Commit, Environment
from ...model.roofline import Shapes
from ...project.project import Project
from .. import causes, entries
from . import data, lines, spreadsheet, tables, translation, trends, words

PAGE = "report.html"
# Where the repository has no forge, a commit's link opens its comparison with the one before.
COMMIT_VIEW = f"{PAGE}#view=compare&b="
MOST_DOUBTS = 20  # The commits that are listed as not judged, and the cases of each.
HERE = Path(__file__).parent
SCRIPTS = (
    *("figures", "elements", "results", "plots", "roofline", "history"),
    *("search", "workload", "compare", "report"),
)


def _label(key: str, value: str) -> str:
    """Returns a label in words. asv stores `ram` in bytes, and its early releases in kilobytes."""
    is_bytes = key == "ram" and str(value).isdecimal() and int(value) >= 2**30
    return f"{key}: {units.quantity(int(value), 'bytes') if is_bytes else value}"


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"counted": units.counted, "log10": math.log10}
    templates.globals |= {
        "link": tables.link,
        "tables": tables,
        "entries": entries,
        "causes": causes,
        "trends": trends,
        "INTERVAL": words.INTERVAL,
        "label": _label,
        "MOST_DOUBTS": MOST_DOUBTS,
    }
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates


def _digest(script: str) -> str:
    """Returns the hash by which the page's content security policy admits a script."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def _breaks(environment: Environment) -> collections.Counter[Commit]:
    """Returns how many series have a break at each commit."""
    every = environment.series.values()
    return collections.Counter(commit for series in every for commit in series.breaks())


def write(
    project: Project, verdict: Verdict, shapes: Shapes, notes: Sequence[str]
) -> tuple[str, str]:
    """Returns the verdict as HTML for asv's front page, and as a page that stands alone."""
    kernels = list(map(latest.kernels, verdict.environments))
    templates, folder = _templates(), project.html_dir
    first, *others = ((HERE / f"scripts/{name}.js").read_text("utf-8") for name in SCRIPTS)
    script = "\n".join([first, translation.shared_rules(), *others])
    plotly = (resources.files("plotly") / "package_data/plotly.min.js").read_text("utf-8")
    common = {"project": project.name, "verdict": verdict, "report": PAGE}
    text = templates.get_template(PAGE).render(
        **common,
        csv_files=spreadsheet.write(folder, verdict.environments),
        notes=notes,
        kernels=kernels,
        breaks=list(map(_breaks, verdict.environments)),
        diffs="" if project.asv.show_commit_url == COMMIT_VIEW else project.asv.show_commit_url,
        data=data.of(verdict, kernels, shapes),
        script=script,
        plotly=lines.packed(plotly),
        digests=[_digest(script), _digest(plotly)],
    )
    (folder / PAGE).write_text(text, "utf-8", errors="replace")
    front = templates.get_template("front.html")
    return front.render(common, alone=False), front.render(common, alone=True)
