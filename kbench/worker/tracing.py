"""What JAX traces and compiles during the timed calls, where a warm call should do neither."""

import contextlib
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from ..model.evidence import Traced
from ..model.sampling import CallSampler

TRACE_EVENT = "/jax/core/compile/jaxpr_trace_duration"
COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
# asv runs `setup` around each sample, and the adapters wait for the device. Neither is timed.
UNTIMED = {"do_setup", "redo_setup", "run_setups", "do_teardown", "_wait_for_jax", "_untimed"}


@contextlib.contextmanager
def _listening(listen: Callable[[str, str, float], None]) -> Iterator[None]:
    """Calls `listen` for each trace and compile, with the event, the name and the seconds."""
    is_on = True

    def listener(event: str, duration_secs: float, fun_name: Any = "", **_: Any) -> None:
        if is_on and event in (TRACE_EVENT, COMPILE_EVENT):
            listen(event, re.sub(r"^jit\((.*)\)$", r"\1", str(fun_name)), duration_secs)

    if monitoring := sys.modules.get("jax.monitoring"):
        monitoring.register_event_duration_secs_listener(listener)
    try:
        yield
    finally:
        is_on = False  # Older releases cannot remove a listener.


@contextlib.contextmanager
def compiled_names() -> Iterator[set[str]]:
    names = set[str]()
    with _listening(lambda event, name, _: names.add(name) if event == COMPILE_EVENT else None):
        yield names


def in_a_call(sampler: CallSampler, own_name: Callable[[str], str | None]) -> dict[str, Traced]:
    """Returns what one sample traces, by name.

    `own_name` shortens the path of a file, if it is the project's or the suite's.
    """
    by_name: dict[str, Traced] = {}

    def note(event: str, name: str, seconds: float) -> None:
        stack = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe())]
        if any(code.co_name in UNTIMED for code, _ in stack):
            return
        places = ((own_name(code.co_filename), line) for code, line in stack)
        sources = (f"{file}:{line}" for file, line in places if file)
        callers = frozenset(code.co_qualname for code, _ in stack)
        traced = by_name.setdefault(name, Traced(next(sources, ""), callers))
        traced.traces += (event == TRACE_EVENT) / calls
        traced.compilations += (event == COMPILE_EVENT) / calls
        traced.seconds += seconds / calls

    calls = sampler.calls or 1
    with _listening(note):
        sampler.sample()
    return by_name
