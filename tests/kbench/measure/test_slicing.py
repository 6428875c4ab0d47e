import contextlib
import json
import select
import subprocess
import sys

import pytest

from kbench.measure import slicing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="slices need /proc")

SPINS = "while time.process_time() < cpu + 0.1: sum(range(5000)); marks.append(time.monotonic())"
SLEEPS = "time.sleep(0.3); marks.append(time.monotonic())"
PROGRAM = """
import time
print(flush=True)
input()
cpu, marks = time.process_time(), [time.monotonic()]
{}
print(marks, flush=True)
input()
"""


def in_slices(*works):
    with contextlib.ExitStack() as stack:
        children = []
        for work in works:
            command = [sys.executable, "-Sc", PROGRAM.format(work)]
            child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
            )
            stack.enter_context(child)
            stack.callback(child.kill)
            child.stdout.readline()
            children.append(child)
        spans = slicing.take_slices(
            [child.pid for child in children],
            lambda i: children[i].stdin.write(b"\n"),
            lambda i: bool(select.select([children[i].stdout], [], [], 0)[0]),
            timeout=60,
        )
        return spans, [json.loads(child.stdout.readline()) for child in children]


def test_both_calls_are_under_way_and_each_runs_in_its_own_slices():
    spans, marks = in_slices(SPINS, SPINS)
    assert marks[0][0] < marks[1][-1]
    assert marks[1][0] < marks[0][-1]
    for own, times in zip(spans, marks, strict=True):
        inside = [any(start <= time <= end for start, end in own) for time in times]
        assert sum(inside) > 0.75 * len(inside)  # It would be a half, were neither stopped.


def test_a_sleep_is_charged_in_full():
    (spans, _), ((start, end), _) = in_slices(SLEEPS, SPINS)
    assert slicing.seconds_running(spans, start, end) > 0.75 * 0.3


def test_only_the_timed_region_counts():
    assert slicing.seconds_running([(0, 2), (4, 6), (8, 10), (12, 14)], 1, 9) == 4
