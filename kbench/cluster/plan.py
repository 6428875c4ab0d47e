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
    work = sum(seconds for _, seconds in tasks)
    alone = sum(wave.seconds_on(1) for wave in waves)
    rows = []
    for workers in sorted({1, *args.workers}):
        seconds = sum(wave.seconds_on(workers) for wave in waves)
        busy = work / workers / seconds
        rows.append([str(workers), f"{seconds:.0f}", f"{alone / seconds:.1f}", f"{busy:.0%}"])
    print(
        f"A simulation, from the last run's {counted(len(tasks), 'task')} of {work:.0f} s in all."
    )
    print("", *TABLE.text(rows), "", sep="\n")
    client_seconds = sum(wave.client_seconds for wave in waves)
    name, longest = tasks[-1]
    print(f"No worker shortens the client's own {client_seconds:.0f} s,")
    print(f"or the longest task: {longest:.0f} s for {one_line(name)}.")
    return 0
