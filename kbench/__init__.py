"""The `kbench` command and the asv plugin: what asv lacks for benchmarking JAX."""

import os


def results(path: str | os.PathLike[str] = ".") -> list[dict[str, object]]:
    """Returns stored results, or a command's JSON, as flat records: one for each block.

    `path` is a project's folder, its asv.conf.json, a folder of results, or a `--json` file.
    """
    from .commands import records  # Workers import this package, and lack what that needs.

    return records.at(path)
