"""Reads a cause of which only the text is known, as in results of formats 2 and 3."""

import re
from collections.abc import Iterator

from .causes import SEPARATOR, Cause, Remark

OPERATION = re.compile(r"(?P<text>(?:\d+ x )?(?P<name>\S+) .*?)(?: at (?P<source>.+:\d+))?")
FUNCTION = re.compile(r"(?P<name>.+?) \((?P<source>.+:\d+)\) gained .*")
OF_JIT = re.compile(r"(?P<name>.+?) \((?P<source>.+:\d+)\) (is traced|has lost).*")
VERBS = {"retrace": "retraces", "jit": "lost the jit of"}
NATIVE = re.compile(r".* is built from changed sources: (?P<source>.+)")
# Results of format 2 hold only the first few operations of a cause.
CUT_SHORT = re.compile(r"and (\d+) more")


def _of_operations(text: str) -> Iterator[Remark]:
    verb, _, listed = text.partition(": ")
    for item in listed.split(SEPARATOR):
        if CUT_SHORT.fullmatch(item):
            yield Remark(None, verb, "others", f"{verb}: {item.removeprefix('and ')}, not stored")
        elif operation := OPERATION.fullmatch(item):
            if verb == "added":
                yield Remark(
                    operation["source"], verb, operation["name"], f"{verb}: {operation['text']}"
                )
            else:
                yield Remark(None, verb, operation["name"], f"{verb}: {item}")


class Worded(Cause, frozen=True):
    stored_kind: str
    stored_text: str

    @property
    def kind(self) -> str:
        return self.stored_kind

    @property
    def text(self) -> str:
        return self.stored_text

    @property
    def comes_first(self) -> bool:
        is_another_jax = self.kind == "environment" and self.text.startswith("jax ")
        return is_another_jax or self.kind == "implementation"

    def remarks(self) -> list[Remark]:
        kind, text = self.kind, self.text
        if kind in ("program", "collectives"):
            return list(_of_operations(text))
        if kind == "python" and (function := FUNCTION.fullmatch(text)):
            return [Remark(function["source"], "more time in", function["name"], text)]
        if kind == "python":  # The many functions follow a colon.
            return [Remark(None, text.partition(": ")[0], "", text)]
        if kind in VERBS and (function := OF_JIT.fullmatch(text)):
            return [Remark(function["source"], VERBS[kind], function["name"], text)]
        if kind == "native" and (native := NATIVE.fullmatch(text)):
            return [Remark(native["source"], "changed native code", "", text)]
        return super().remarks()
