"""`kbench report`: `asv publish`, and the report page beside it."""

import argparse
import contextlib
import shlex
from pathlib import Path

from asv import util
from asv.config import Config
from asv.console import log

from ..errors import KbenchError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "range", metavar="RANGE", nargs="?", help="publish only this git range; by default, all"
    )
    parser.add_argument(
        "--config", metavar="FILE", help="by default the asv.conf.json here or above"
    )
    parser.add_argument(
        "-o", "--html-dir", metavar="DIR", help="replace this folder, not the configured html_dir"
    )


def publish(conf: Config, range_spec: str | None = None) -> Path:
    """Writes the site and the report, says how to open them, and returns the report's path."""
    # The asv plugin imports this package, and should not pay for matplotlib.
    from . import page, site

    stored = site.build(conf, range_spec, pull=False)
    report = page.write(conf, stored).resolve()
    site.link_to_report(report)
    log.flush()
    print(f"\nThe report is {report.as_uri()}")
    print("To see the site, run this and open http://127.0.0.1:8000:")
    print(
        f"  python3 -m http.server --bind 127.0.0.1 --directory {shlex.quote(str(report.parent))}"
    )
    return report


def main(args: argparse.Namespace) -> int:
    from .. import history, plugin
    from ..run import find_config

    history.require_git()
    config = find_config(None, args.config)
    html_dir = args.html_dir and str(Path(args.html_dir).resolve())
    if not config.is_file():
        raise KbenchError(f"there is no file {config}")
    log.enable()
    plugin.setup()
    try:
        with contextlib.chdir(config.parent):
            conf = Config.load(str(config))
            conf.html_dir = html_dir or conf.html_dir
            publish(conf, args.range)
    except util.UserError as error:
        raise KbenchError(str(error)) from None
    finally:
        log.flush()
    return 0
