"""Child processes: asv's fork for each case, and our own for work that may crash."""

import ctypes
import gc
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


class ChildEndedError(RuntimeError):
    """A child ended without a result. The message says how."""


def _end_with_parent() -> None:
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def in_child(work: Callable[[], Result]) -> Result:
    """`work()` in a fork of this process, which must not have started JAX."""
    sys.stdout.flush()
    with tempfile.TemporaryFile() as results:
        if (child := os.fork()) == 0:
            code = 1
            try:
                _end_with_parent()
                pickle.dump(work(), results)
                results.flush()
                code = 0
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code == -signal.SIGALRM:
            raise ChildEndedError("timed out")
        if code < 0:
            raise ChildEndedError(f"died of {signal.Signals(-code).name}")
        if code:
            raise ChildEndedError(f"exited with status {code}")
        results.seek(0)
        return pickle.load(results)


if sys.argv[1:2] == ["run_server"]:
    # If asv is killed, its server and a case must not run on beside the next run's timings.
    _end_with_parent()
    # A collection in a fork would touch, and so copy, the page of every imported object.
    os.register_at_fork(before=gc.freeze, after_in_child=_end_with_parent)
