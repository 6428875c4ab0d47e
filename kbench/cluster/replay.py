"""Records how long a cluster's tasks took, and replays them on other numbers of workers."""

import contextlib
import dataclasses
import heapq
import json
from collections.abc import Sequence
from pathlib import Path
from time import monotonic

from ..errors import KbenchError
from ..system import safeguards

VERSION = 1


@dataclasses.dataclass
class Wave:
    """Tasks that can run at once. The next wave waits for all of them."""

    client_seconds: float  # Before it, while no worker had a task. Builds are most of them.
    set_up_seconds: list[float] = dataclasses.field(default_factory=list)
    tasks: list[tuple[str, float]] = dataclasses.field(default_factory=list)

    def seconds_on(self, workers: int) -> float:
        """Each task goes to the first idle worker, longest first, as once the client knows them."""
        longest_first = sorted((seconds for _, seconds in self.tasks), reverse=True)
        idle_at = [max(self.set_up_seconds, default=0.0)] * min(workers, len(longest_first))
        for seconds in longest_first:
            heapq.heapreplace(idle_at, idle_at[0] + seconds)
        return self.client_seconds + max(idle_at, default=0.0)


class TaskLog:
    """It replaces the last run's log at `path`, whose times it knows."""

    def __init__(self, path: Path) -> None:
        self._path, self.waves, self.last_seconds = path, list[Wave](), dict[str, float]()
        with contextlib.suppress(KbenchError):
            self.last_seconds = dict(task for wave in read(path) for task in wave.tasks)
        self._idle_since = monotonic()

    def begin(self) -> None:
        self.waves.append(Wave(monotonic() - self._idle_since))

    def add(self, name: str, seconds: float, set_up_seconds: float) -> None:
        self.waves[-1].tasks.append((name, seconds - set_up_seconds))
        self.last_seconds[name] = seconds - set_up_seconds
        self.waves[-1].set_up_seconds.append(set_up_seconds)

    def end(self) -> None:
        self._idle_since = monotonic()

    def write(self) -> None:
        """Unless the run only listed the suite."""
        if sum(len(wave.tasks) for wave in self.waves) > 1:
            waves = [*map(vars, self.waves), vars(Wave(monotonic() - self._idle_since))]
            safeguards.write_text(self._path, json.dumps({"version": VERSION, "waves": waves}))


def read(path: Path) -> Sequence[Wave]:
    try:
        stored = json.loads(path.read_bytes())
        return [
            Wave(
                float(wave["client_seconds"]),
                list(map(float, wave["set_up_seconds"])),
                [(str(name), float(seconds)) for name, seconds in wave["tasks"]],
            )
            for wave in stored["waves"]
        ]
    except FileNotFoundError:
        raise KbenchError(
            f"there is no {path}; a run with --workers or --scheduler writes it"
        ) from None
    except (ValueError, LookupError, TypeError) as error:
        raise KbenchError(f"cannot read {path}: {error!r}") from None
