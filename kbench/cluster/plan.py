"""`kbench plan`: how long the last run on a cluster would take with other numbers of workers."""

import argparse

from ..commands import entry
from ..commands.arguments import whole_number
from ..errors import KbenchError
from ..project.settings import Settings
from ..report.table import Column, Table
from ..units import counted, one_line
from . import joining, replay

TITLES = "workers", "seconds", "speed-up", "busy"
TABLE = Table([Column(title, is_numeric=True) for title in TITLES])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("workers", nargs="*", type=whole_number, default=[8, 64, 512], help="(default: 8 64 512)")
    add("--config", metavar="FILE", help="asv's configuration (default: the nearest)")


def main(args: argparse.Namespace, settings: Settings) -> int:
    with entry.opened(entry.find_config(None, args.config), settings) as project:
        waves = replay.read(joining.log_path(project))
    tasks = sorted((task for wave in waves for task in wave.tasks), key=lambda task: task[1])
    if not tasks:
        raise KbenchError("the last run on a cluster recorded no task")
    work, (name, longest) = sum(seconds for _, seconds in tasks), tasks[-1]
    total = {count: sum(x.seconds_on(count) for x in waves) for count in sorted({1, *args.workers})}
    rows = [
        [str(count), f"{x:.0f}", f"{total[1] / x:.1f}", f"{work / count / x:.0%}"]
        for count, x in total.items()
    ]
    print(
        f"A simulation, from the last run's {counted(len(tasks), 'task')} of {work:.0f} s in all."
    )
    print("", *TABLE.text(rows), "", sep="\n")
    print(f"No worker shortens the client's own {sum(x.client_seconds for x in waves):.0f} s,")
    print(f"or the longest task: {longest:.0f} s for {one_line(name)}.")
    return 0
