"""Writes docs/api.md from the docstrings. `make docs` runs it, and a test holds the page to it."""

import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kbench.harness
import kernellib
from kbench.harness import suite
from kernellib import registry
from kernellib.backends import op, sharding

PAGE = Path(__file__).parents[1] / "docs/api.md"
# Methods that only kbench calls. A benchmark's author does not need them, and they may change.
ENGINE_HOOKS = {
    "Benchmark.before_case",
    "Benchmark.lowered_program",
    "Benchmark.prepare",
    "Benchmark.sampler",
    "Benchmark.timed_sampler",
    "Benchmark.timer",
    "Workload.runnable",
}


def _signature(function: Any) -> str:
    """Without annotations, whose text differs between releases of Python and JAX."""
    parameters = inspect.signature(function).parameters.values()
    bare = (x.replace(annotation=x.empty) for x in parameters if x.name not in ("self", "cls"))
    return re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", str(inspect.Signature(list(bare))))


def _prose(value: Any) -> Iterator[str]:
    """Sections of arguments become lists, and examples code."""
    for paragraph in inspect.cleandoc(value.__doc__ or "").split("\n\n"):
        heading, _, body = paragraph.partition("\n")
        if heading.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif heading in ("Args:", "Raises:"):
            items = (x.partition(": ") for x in re.split(r"\n(?=\S)", textwrap.dedent(body)))
            yield "\n".join(f"- `{name}`: {' '.join(text.split())}" for name, _, text in items)
        elif paragraph:
            yield " ".join(paragraph.split())


def _members(cls: type) -> Iterator[str]:
    for name, member in vars(cls).items():
        function = getattr(member, "fget", getattr(member, "__func__", member))
        is_public = not name.startswith("_") and f"{cls.__name__}.{name}" not in ENGINE_HOOKS
        if is_public and inspect.isfunction(function) and function.__doc__:
            call = "" if isinstance(member, property) else _signature(function)
            needed = " *Required.*" * getattr(function, "__isabstractmethod__", False)
            yield f"- `{name}{call}`: {' '.join(_prose(function))}{needed}"


def _entry(name: str, value: Any) -> Iterator[str]:
    if not getattr(value, "__module__", "").startswith(("kernellib", "kbench")):
        return
    if inspect.isclass(value):
        yield from (f"### `{name}`", *_prose(value), "\n".join(_members(value)))
    elif inspect.isfunction(value):
        yield from (f"### `{name}`", f"```python\n{name}{_signature(value)}\n```", *_prose(value))


def _ops() -> Iterator[str]:
    yield from ("| Package | Functions | Implementations |", "|---|---|---|")
    for each in registry.OPS.values():
        columns = [each.package], each.functions, each.implementations
        yield "| " + " | ".join(", ".join(f"`{x}`" for x in names) for names in columns) + " |"


def _blocks() -> Iterator[str]:
    yield from ("# API reference", "Generated from the docstrings by `make docs`.")
    for module in (kernellib, kernellib.sparse, kbench.harness):
        yield f"## {module.__name__}"
        for name in vars(module)["__all__"]:
            yield from _entry(name, getattr(module, name))
    yield from ("## The ops and their implementations", "\n".join(_ops()))
    yield "## For an op's author"
    for cls in (op.Op, op.Request, sharding.Dims):
        yield from _entry(f"{cls.__module__}.{cls.__name__}", cls)
    yield "## The kernel benchmarks"
    rows = ["| Class | Measures | Workloads; *large* ones in italics |", "|---|---|---|"]
    for benchmark in suite.kernel_benchmarks("benchmarks"):
        name = f"{benchmark.__module__.partition('.')[2]}.{benchmark.__name__}"
        labels = (f"*{x.label}*" if x.large else x.label for x in benchmark.workloads.values())
        rows.append(f"| `{name}` | {' '.join(_prose(benchmark))} | {', '.join(labels)} |")
    yield "\n".join(rows)


def text() -> str:
    return "\n\n".join(filter(None, _blocks())) + "\n"


if __name__ == "__main__":
    sys.exit(not PAGE.write_text(text(), "utf-8"))
