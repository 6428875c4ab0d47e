"""Adds the verdict to asv's front page, so that it shows before any script has loaded."""

import re
import shutil
from pathlib import Path

LABEL_SCRIPT = Path(__file__).with_name("labels.js")
# Each of these holds up all that follows it, and most come from CDNs.
BLOCKING = re.compile(r"<script[^>]*\bsrc=[^>]*>\s*</script>|<link[^>]*\bstylesheet[^>]*>")
# Without their styles, asv's panels would cover the verdict. LABEL_SCRIPT removes this.
WAITING = (
    '<style class="waiting">body > :not(#summarygrid-display) { display: none }'
    " body { font: 15px/1.45 system-ui, sans-serif }</style>"
    '<meta name="viewport" content="width=device-width, initial-scale=1" class="waiting">'
)


def _insert(page: str, markup: str, after: str) -> str:
    end = next(re.finditer(after, page)).end()
    return f"{page[:end]}\n{markup}{page[end:]}"


def open_with(folder: Path, report: str, verdict: str, without_scripts: str) -> None:
    """`without_scripts` is the page that asv opens when a script cannot be loaded."""
    shutil.copyfile(LABEL_SCRIPT, folder / LABEL_SCRIPT.name)
    page = (folder / "index.html").read_text("utf-8")
    last = [*BLOCKING.findall(page), f'<script src="{LABEL_SCRIPT.name}"></script>']
    page = _insert(BLOCKING.sub("", page), "\n".join(last), after="(?=</body>)")
    page = _insert(page, WAITING, after="</title>")
    item = f'<li id="nav-li-report"><a href="{report}">Report</a></li>'
    page = _insert(page, item, after='<a href="#/regressions">Regressions</a></li>')
    page = _insert(page, verdict, after='<div id="summarygrid-display"[^>]*>')
    (folder / "index.html").write_text(page, "utf-8", errors="replace")
    (folder / "error.html").write_text(without_scripts, "utf-8", errors="replace")
