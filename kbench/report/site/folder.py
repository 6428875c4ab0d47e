"""The site's folder, in which publishing replaces only what publishing made."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...errors import KbenchError
from ...system import safeguards

LISTING, STAGING = ".published", ".publishing-"
# What a site has besides the files that every publishing writes.
OPTIONAL = ("graphs", "report.html", "results.csv")


def _files(folder: Path) -> set[str]:
    return {
        os.path.relpath(os.path.join(parent, name), folder)
        for parent, _, names in os.walk(folder)
        for name in names
    }


def _published_before(folder: Path, new: set[str]) -> set[str]:
    present = _files(folder)
    with contextlib.suppress(OSError, ValueError, TypeError):
        return present & set(json.loads((folder / LISTING).read_bytes()))
    if "asv.js" not in present:
        return set()
    # A site that plain asv, or a kbench from before the listing, has written.
    return {name for name in present if name in new or Path(name).parts[0] in OPTIONAL}


def _move_in(staging: Path, folder: Path) -> None:
    new = _files(staging)
    old = _published_before(folder, new)
    if foreign := sorted(name for name in new - old if os.path.lexists(folder / name)):
        raise KbenchError(
            f"publishing would overwrite {folder / foreign[0]}, which it did not make"
        )
    safeguards.write_text(folder / LISTING, json.dumps(sorted(old | new)))
    for name in new:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)
    for name in old - new:
        (folder / name).unlink()
        with contextlib.suppress(OSError):
            os.removedirs((folder / name).parent)
    safeguards.write_text(folder / LISTING, json.dumps(sorted(new)))


@contextlib.contextmanager
def staged(html_dir: Path) -> Iterator[Path]:
    """Yields an empty place, whose files move into the site's folder if all goes well."""
    folder = html_dir.absolute()
    if folder.exists() and not folder.is_dir():
        raise KbenchError(f"{folder} is not a folder, so the site cannot go there")
    folder.mkdir(parents=True, exist_ok=True)
    for killed in folder.glob(f"{STAGING}*"):
        shutil.rmtree(killed)
    with tempfile.TemporaryDirectory(prefix=STAGING, dir=folder) as scratch:
        staging = Path(scratch, "site")
        yield staging
        _move_in(staging, folder)
