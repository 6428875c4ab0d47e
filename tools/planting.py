"""A history whose truth is known: equivalent builds, and slowdowns in the kernels themselves."""

import dataclasses
import re
import tomllib
from pathlib import Path

from kbench.errors import KbenchError
from kbench.system import git

COMMITS, PLAN = 8, "calibration.toml"

# No added arithmetic costs the same share on every machine, so a kernel spins after its work.
NATIVE = """
#include <chrono>
namespace {
struct Slower {
  std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();
  ~Slower() {
    const auto end = std::chrono::steady_clock::now();
    while (std::chrono::steady_clock::now() < end + (end - start) / 5) continue;
  }
};
}
"""
# With the cost of the wrapper itself, this comes to about a fifth.
PYTHON = """
def _slower(function, clock=__import__("time").perf_counter):
    def slowed(*args, **options):
        start = clock()
        result = function(*args, **options)
        end = start + 1.16 * (clock() - start)
        while clock() < end:
            pass
        return result
    return slowed
"""
# Every commit gets code that never runs, so that no two builds have the same bytes or layout.
UNUSED_PYTHON = "\n_UNUSED_{number} = {values}\n"
UNUSED_NATIVE = (
    '\nextern "C" __attribute__((visibility("default"))) '
    "long unused_{number}(long x) {{ return x * x + {number}; }}\n"
)


def _append(path: Path, text: str) -> None:
    with path.open("a") as file:
        file.write(text)


@dataclasses.dataclass(frozen=True)
class Planting:
    """A suite's calibration.toml."""

    compared: str
    untouched: list[str]
    python_file: str
    native_file: str
    native_work: str
    plants: dict[str, dict[str, str]]

    @classmethod
    def of(cls, project: Path) -> "Planting":
        path = next(project.glob(f"*/{PLAN}"), None)
        if path is None:
            raise KbenchError(f"the suite has no {PLAN} to say where slowdowns can be planted")
        return cls(**tomllib.loads(path.read_text("utf-8")))

    def patterns(self) -> list[str]:
        return [*self.untouched, *(x for places in self.plants.values() for x in places.values())]

    def planted_at(self, case: str) -> int | None:
        for number, places in self.plants.items():
            if any(re.search(regex, case) for regex in places.values()):
                return int(number)
        return None

    def _slow_down(self, clone: Path, place: str) -> None:
        if not place.endswith(".cc"):
            wrappers = (f"{name} = _slower({name})\n" for name in place.split())
            return _append(clone / self.python_file, PYTHON + "".join(wrappers))
        source = (clone / place).read_text()
        slowed, count = re.subn(self.native_work, r"Slower slower; \g<0>", source)
        if not count:
            raise KbenchError(f"the calibration finds no kernel to slow down in {place}")
        (clone / place).write_text(NATIVE + slowed)

    def plant(self, source: Path, clone: Path) -> None:
        """Makes the commits `c0` to `c7` on the working tree of `source`. Environments are kept."""
        commit = git.working_tree(source)
        if not clone.exists():
            git.run(source, "init", "--quiet", str(clone))
        git.run(clone, "fetch", "--quiet", "--depth=1", str(source), commit)
        git.run(clone, "checkout", "--quiet", "--force", "-B", "calibration", commit)
        for number in range(COMMITS):
            unused = {"number": number, "values": list(range(7 * number))}
            _append(clone / self.python_file, UNUSED_PYTHON.format(**unused))
            _append(clone / self.native_file, UNUSED_NATIVE.format(**unused))
            for place in self.plants.get(str(number), ()):
                self._slow_down(clone, place)
            git.run(
                clone, "commit", "--no-gpg-sign", "-qanm", f"c{number}", **git.SNAPSHOT_IDENTITY
            )
            git.run(clone, "update-ref", f"refs/tags/c{number}", "HEAD")
