"""Reads the text of an optimised XLA program."""

import math
import re
from collections.abc import Callable, Iterator, Mapping

from ..model.evidence import Operation

# These do no work of their own.
FREE = re.compile(r"parameter|constant|tuple|get-tuple-element|bitcast|fusion|call|[\w-]+-done")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([a-z][\w-]*)\((.*)$", re.M)
_TARGET = re.compile(r'custom_call_target="([^"]*)"')
_METADATA = re.compile(r', metadata=\{(?:"[^"]*"|[^"}])*\}')
_NUMBERED_NAME = re.compile(r"(\b[A-Za-z_][\w-]*)(?:\.\d+)+\b")
_ARRAY = re.compile(r"([a-z]+(\d*)\w*)\[([\d,<=]*)\]")


def _table(text: str, heading: str, value: str) -> dict[str, tuple[str, ...]]:
    section = text.partition(f"\n{heading}\n")[2].partition("\n\n")[0]
    return {key: tuple(rest) for key, *rest in re.findall(rf"^(\d+) {value}", section, re.M)}


def _frames(text: str, short: Callable[[str], str]) -> dict[str, str]:
    """The file and line of each stack frame."""
    files = _table(text, "FileNames", '"(.*)"')
    places = _table(text, "FileLocations", r"\{file_name_id=(\d+) .*?\bline=(\d+)")
    lines = {key: f"{short(files[file][0])}:{line}" for key, (file, line) in places.items()}
    frames = _table(text, "StackFrames", r"\{file_location_id=(\d+)")
    return {key: lines[place] for key, (place,) in frames.items()}


def _size(bits: str, dimensions: str) -> int:
    return math.prod(map(int, re.findall(r"\d+", dimensions))) * int(bits or 8) // 8


def _source(rest: str, frames: Mapping[str, str], short: Callable[[str], str]) -> str:
    if frame := re.search(r"stack_frame_id=(\d+)", rest):
        return frames.get(frame[1], "")
    inline = re.search(r'source_file="([^"]*)" source_line=(\d+)', rest)  # Older releases.
    return f"{short(inline[1])}:{inline[2]}" if inline else ""


def operations(text: str, short: Callable[[str], str] = str) -> Iterator[Operation]:
    """Those inside fusions and loops too. `short` names a source file."""
    frames = _frames(text, short)
    for _, result, opcode, rest in _INSTRUCTION.findall(text):
        if FREE.fullmatch(opcode):
            continue
        target, arrays = _TARGET.search(rest), _ARRAY.findall(result)
        yield Operation(
            target[1] if target else opcode,
            ", ".join(f"{dtype}[{dimensions}]" for dtype, _, dimensions in arrays),
            sum(_size(bits, dimensions) for _, bits, dimensions in arrays),
            _source(rest, frames, short),
        )


def targets(text: str) -> dict[str, str]:
    """Returns the target of each custom call, by the name of its instruction."""
    calls = ((name, _TARGET.search(rest)) for name, _, _, rest in _INSTRUCTION.findall(text))
    return {name: target[1] for name, target in calls if target}


def comparable_lines(text: str, short: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    """Yields each line of the computations with its source, less what any edit would renumber."""
    frames = _frames(text, short)
    for line in text.splitlines():
        if line.startswith((" ", "%", "}", "ENTRY")):
            bare = _METADATA.sub("", line)
            yield _NUMBERED_NAME.sub(r"\1", bare), _source(line, frames, short)
