"""One side's fork server. It runs as a script in asv's environment, which has no kbench.

The server imports the suite, and forks on request. The child then answers on the same connection
until it is told to leave, and the server reports how it ended.
"""

import contextlib
import ctypes
import gc
import importlib
import io
import json
import math
import os
import re
import signal
import statistics
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from asv_runner._aux import update_sys_path
from asv_runner.benchmarks.mark import SkipNotImplemented
from asv_runner.discovery import get_benchmark_from_name, list_benchmarks

ONE_SHORT_SAMPLE = {"repeat": 1, "warmup_time": 0, "sample_time": 0.003, "min_run_count": 1}
LONGEST_BATCH_SECONDS = 0.012

_current_core = ctypes.CDLL(None).sched_getcpu if sys.platform == "linux" else lambda: None


class Skipped(Exception):
    pass


def _move_to(core: int | None) -> None:
    """Moves this thread without binding it: the scheduler and new threads stay as free as ever."""
    if (
        core is not None
        and core != _current_core()
        and core in (allowed := os.sched_getaffinity(0))
    ):
        os.sched_setaffinity(0, {core})
        os.sched_setaffinity(0, allowed)


class Cases:
    """What a child can be asked. It has one case open at a time."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._prepared: dict[tuple[type, str], Any] = {}
        self._to_tear_down: list[Any] = []
        self._output = io.StringIO()
        self._sampler: Any = None

    def open(self, name: str, index: int | None) -> None:
        self._sampler = None
        case = name if index is None else f"{name}-{index}"
        self._benchmark = benchmark = get_benchmark_from_name(self._root, case, ONE_SHORT_SAMPLE)
        params = tuple(benchmark._current_params)
        if params in benchmark._skip_tuples:
            raise Skipped("it is in skip_params")
        instance: Any = getattr(benchmark.func, "__self__", None)
        if benchmark.type == "time" and hasattr(instance, "sampler"):
            series = name.rpartition(".")[2]
            key = type(instance), repr(params)
            shared = (
                self._prepared.setdefault(key, instance) if series in instance.together else None
            )
            try:
                self._sampler = (shared or instance).sampler(series, *params)
            except NotImplementedError as skip:
                raise Skipped(str(skip)) from None
            if shared in (None, instance):
                self._to_tear_down.append(benchmark)
            return
        with contextlib.redirect_stdout(self._output):
            benchmark.set_cache(benchmark.do_setup_cache())
            if benchmark.do_setup():
                raise self._skip_in_output()
        self._to_tear_down.append(benchmark)

    def _skip_in_output(self) -> Skipped:
        """asv only prints the reason."""
        reasons = re.findall(r"asv: skipped: \w+\(['\"](.*)['\"]\)", self._output.getvalue())
        return Skipped(reasons[-1] if reasons else "it gave no reason")

    def sample(self) -> float:
        if self._sampler is not None:
            return float(self._sampler.sample())
        with contextlib.redirect_stdout(self._output):
            result = self._benchmark.do_run()
        value = float(statistics.median(result["samples"]) if isinstance(result, dict) else result)
        if math.isnan(value):
            raise Skipped("its value is NaN")
        return value

    def take_turn(self, core: int | None) -> dict[str, Any]:
        """A sample that starts on `core`."""
        _move_to(core)
        return {
            "seconds": self.sample(),
            "ended": time.monotonic(),
            "core": _current_core(),
            "calls": getattr(self._sampler, "calls", 0),
            "pid": os.getpid(),
            "is_one_call": getattr(self._sampler, "calls", 0) == 1
            or type(self._sampler).__name__ == "Compilation",
        }

    def match(self, seconds: float, calls: int) -> None:
        """Spans as many calls as the other side, so that a cold start weighs the same in both."""
        if getattr(self._sampler, "calls", 0) and seconds > 0:
            affordable = min(calls, int(LONGEST_BATCH_SECONDS / seconds))
            self._sampler.calls = max(self._sampler.calls, affordable)
            self._sampler.may_grow = False

    def tear_down(self) -> None:
        while self._to_tear_down:
            self._to_tear_down.pop().do_teardown()


def _answer(connection: Connection, root: str) -> None:
    cases = Cases(root)
    try:
        while (request := connection.recv())[0] != "leave":
            try:
                reply = "ok", getattr(cases, request[0])(*request[1:])
            except (Skipped, SkipNotImplemented) as skip:
                reply = "skipped", str(skip)
            except Exception:
                reply = "failed", traceback.format_exc()
            connection.send(reply)
    finally:
        cases.tear_down()


def _be_the_child(connection: Connection, root: str) -> NoReturn:
    try:
        _answer(connection, root)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _import(root: str, modules: list[str]) -> Any:
    """Imports those modules of the suite. Given none, it imports all and describes them."""
    if not modules:
        text = io.StringIO()
        list_benchmarks(root, text)
        return json.loads(text.getvalue())
    update_sys_path(root)
    for module in modules:
        importlib.import_module(f"{os.path.basename(root)}.{module}")
    return None


def serve(connection: Connection, root: str, modules: list[str]) -> None:
    try:
        connection.send(("ok", _import(root, modules)))
    except Exception:
        connection.send(("failed", traceback.format_exc()))
        return
    gc.freeze()  # Or a child's collections would copy every page that it shares with the server.
    while True:
        # Any other request was meant for a child that has died, which is already reported.
        if connection.recv() == ("fork",):
            if (child := os.fork()) == 0:
                _be_the_child(connection, root)
            connection.send(("ended", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))


if __name__ == "__main__":
    try:
        serve(Connection(int(sys.argv[1])), sys.argv[2], sys.argv[3:])
    except (EOFError, ConnectionError):
        os.killpg(0, signal.SIGKILL)  # kbench is gone, and this group is all ours.
