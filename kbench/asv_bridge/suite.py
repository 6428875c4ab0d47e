"""The suite's cases, and the processes that run them."""

import functools
import random
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from asv.benchmarks import Benchmarks

from ..measure.builds import Side
from ..measure.cases import Case
from ..measure.processes import SERVER_SECONDS, Child, Server
from . import environment, worker

# The children of a server share its layout, which may suit one build, so sets rotate over several.
SERVERS = 4


def selected(benchmarks: Benchmarks) -> list[Case]:
    """Each peak would start an accelerator anew, so there it needs a pattern with `peak`."""
    patterns, on_cpu = getattr(benchmarks, "patterns", ()), environment.device().platform == "cpu"
    return [
        case
        for name, about in sorted(benchmarks.items())
        for case in Case.all_of(about)
        if case.index in (benchmarks.benchmark_selection[name] or [0])
        if on_cpu or not (case.harness and case.is_a_peak) or any("peak" in x for x in patterns)
    ]


def selects_exact_names(
    select: Callable[..., None], benchmarks: Benchmarks, conf: Any, found: Any, regex: Any = None
) -> None:
    """A case's name, as `kbench list` prints it, selects that case, though it has parentheses."""
    found, patterns = list(found), [regex] if isinstance(regex, str) else regex or []
    names = {case.name for about in found for case in Case.all_of(about) if case.params}
    exact = [f"^{re.escape(name)}$" for x in patterns if (name := x.strip("^$")) in names]
    select(benchmarks, conf, found, [*patterns, *exact])
    benchmarks.patterns = patterns


class Workers:
    """Forks workers from servers that have imported the suite, unless asv is told to spawn."""

    def __init__(
        self, conf: Any, attributes: Mapping[str, Any], launch_method: str | None = None
    ) -> None:
        self._root, self._attributes = str(Path(conf.benchmark_dir).absolute()), attributes
        self._preimports = (launch_method or conf.launch_method) != "spawn"
        self._servers: dict[tuple[str, int], Server] = {}
        self._importing: set[Server] = set()
        self._seed = random.randrange(1, 2**31)
        self._caches = Path(conf.env_dir).resolve() / "setup_cache"
        shutil.rmtree(self._caches, ignore_errors=True)

    def launch(self, side: Side, number: int) -> Server:
        """Lets the server of that set begin to import, so that several can do so at once."""
        key = side.runtime, number % SERVERS
        if key not in self._servers or self._servers[key].connection.closed:
            seed = {"PYTHONHASHSEED": str(self._seed + number)}
            server = self._servers[key] = Server(side.python, seed | dict(side.variables))
            withheld = side.withheld or side.without_project().withheld
            if self._preimports:
                server.send("call", worker.import_suite, self._root, withheld)
                self._importing.add(server)
        return self._servers[key]

    def wait_for_imports(self) -> None:
        """All of them: none may be at work beside a timing."""
        while self._importing:
            self._importing.pop().receive(SERVER_SECONDS)

    def prepare(self, sides: Sequence[Side], number: int) -> None:
        """Before a set. Two servers' layouts do not cancel, so then each set gets its own."""
        if len({side.runtime for side in sides}) > 1:
            self.close()
        for side in sides:
            self.launch(side, number)
        self.wait_for_imports()

    def start(self, side: Side, number: int) -> Child:
        server = self.launch(side, number)
        self.wait_for_imports()
        places = self._root, server.folder, self._caches
        if server.connection.closed:  # The suite crashed it. A fork will show which case does.
            self._preimports = False
            return self.start(side, number)
        # Which time this is that a set forks from that server.
        lap = number // SERVERS
        return server.fork(functools.partial(worker.Worker, side, self._attributes, *places, lap))

    def close(self) -> None:
        self._importing.clear()
        while self._servers:
            self._servers.popitem()[1].close()
        shutil.rmtree(self._caches, ignore_errors=True)
