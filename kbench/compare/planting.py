"""A history whose truth is known: equivalent builds, and slowdowns in the kernels themselves."""

import re
from pathlib import Path

from .. import history
from ..errors import KbenchError
from ..settings import variables

COMMITS = 8
TIME = r"\.time_to_completion\("
EAGER = r"^overhead\.TinyCall\.time_eager_to_completion\('"

# By commit: the file of a native kernel, or the names of Python entry points, and the cases that
# are then about 20% slower.
PLANTS: dict[int, dict[str, str]] = {
    5: {
        "ops/argreduce/native.cc": rf"Argm(ax|in){TIME}'rows_(bf16|f32)@.*'native'",
        "rope argmax paged_write": rf"{EAGER}(rope|argmax|paged_write)\.",
    },
    6: {
        "ops/segmented_matmul/native.cc": rf"Matmul{TIME}'(256_f32|skewed_bf16)@.*'native'",
        "argmin sparse.todense sparse.matvec": rf"{EAGER}(argmin|todense|matvec)\.",
    },
    7: {
        "ops/rope/native.cc": rf"Rope{TIME}'prefill_bf16@.*'native'",
        "sparse/native.cc": rf"(Matvec{TIME}'100000|Fromdense{TIME}).*'native'",
        "segmented_matmul grouped_matmul sparse.fromdense": rf"{EAGER}(\w+_matmul|fromdense)\.",
    },
}
# Dispatch, sharding, tracing, compiling, memory and kernels that no plant reaches.
UNTOUCHED = (
    r"^dispatch\.(EagerOp|JitCall|DevicePut)\.",
    r"^sharding\.(ShardingCheck\.|ShardedJit\..*\(10, 4\))",
    r"^tracing\.(CompileIndexing\..*'slice'|AbstractValue\..*'array_4d')",
    r"^kernels\.paged_kv\.PreparedWrite\.time_prepared.*'token_f32",
    rf"^kernels\.paged_kv\.PagedWrite{TIME}'(token_f32|prefill_bf16)@.*'native'",
    rf"^kernels\.paged_kv\.PagedWrite{TIME}'token_f32@.*'(xla|baseline)'",
    r"^kernels\.paged_kv\.PagedWrite\.peakmem_process\('token_f32@.*'native'",
    # A plant in Python also slows the tracing of its op, so only a baseline's compile is untouched.
    r"^kernels\.paged_kv\.PagedWrite\.time_compile\('token_f32@.*'baseline'",
    rf"^kernels\.rope\.Rope{TIME}'decode_bf16@.*'(xla|baseline)'",
    rf"^kernels\.argreduce\.Argmax{TIME}'vocabulary_f32@.*'(xla|baseline)'",
)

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


def _slow_down(library: Path, place: str) -> None:
    if not place.endswith(".cc"):
        wrappers = (f"{name} = _slower({name})\n" for name in place.split())
        return _append(library / "__init__.py", PYTHON + "".join(wrappers))
    source = (library / place).read_text()
    slowed, count = re.subn(r"return WithThreads\(", r"Slower slower; \g<0>", source)
    if not count:
        raise KbenchError(f"the calibration finds no kernel to slow down in {place}")
    (library / place).write_text(NATIVE + slowed)


def plant(source: Path, clone: Path) -> None:
    """Makes the commits `c0` to `c7` on the working tree of `source`. Environments are kept."""
    commit = history.working_tree(source)
    if not clone.exists():
        history.git(source, "init", "--quiet", str(clone))
    history.git(clone, "fetch", "--quiet", "--depth=1", str(source), commit)
    history.git(clone, "checkout", "--quiet", "--force", "-B", "calibration", commit)
    library = clone / "kernellib"
    with variables(**history.SNAPSHOT_IDENTITY):
        for number in range(COMMITS):
            unused = {"number": number, "values": list(range(7 * number))}
            _append(library / "__init__.py", UNUSED_PYTHON.format(**unused))
            _append(library / "backends/runtime.cc", UNUSED_NATIVE.format(**unused))
            for place in PLANTS.get(number, ()):
                _slow_down(library, place)
            history.git(clone, "commit", "--no-gpg-sign", "-qanm", f"c{number}")
            history.git(clone, "update-ref", f"refs/tags/c{number}", "HEAD")


def patterns() -> list[str]:
    return [*UNTOUCHED, *(regex for plants in PLANTS.values() for regex in plants.values())]


def planted_at(case: str) -> int | None:
    found = (n for n, plants in PLANTS.items() if any(re.search(x, case) for x in plants.values()))
    return next(found, None)
