"""One table model, rendered for a terminal, as Markdown or as HTML. Users' text stays text."""

import dataclasses
import html
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..units import one_line

# GitHub takes 65,536 characters in a comment.
MOST_CHARACTERS = 60_000
ANSI_COLOURS = {"red": 31, "green": 32, "yellow": 33, "grey": 90}
CSS_CLASSES = {"red": "worse", "green": "better", "yellow": "soft", "grey": "soft"}


class Column(NamedTuple):
    title: str = ""
    is_numeric: bool = False
    width: int = 0  # The least, for a table whose rows are printed as they come.


class Marked(NamedTuple):
    """A word of ours that stands out."""

    text: str
    colour: str = ""
    is_bold: bool = False


class Quoted(NamedTuple):
    """Text that is not ours, such as a case's name or an error. The notes go on lines below it."""

    parts: Sequence[str]
    notes: Sequence[str] = ()


class Link(NamedTuple):
    """Only HTML follows the address, and shows the detail in a lighter colour."""

    address: str
    text: str
    detail: str


Cell = str | Marked | Quoted | Link
Row = Sequence[Cell]


def as_code(text: str) -> str:
    """Returns text as a code span, the only place where GitHub ignores HTML, links and @names."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    # Backslashes before a bar could undo its escape, and so end a table's cell.
    escaped = re.sub(r"(\\*)\|", lambda match: match[1] * 2 + r"\|", one_line(text))
    return f"{fence} {escaped} {fence}"


def that_fit(lines: Sequence[str]) -> list[str]:
    """Returns as many of the first lines as a comment on a pull request has room for."""
    room, kept = MOST_CHARACTERS, []
    for line in lines:
        room -= len(line) + 1
        if room < 0:
            break
        kept.append(line)
    return kept


def _plain(cell: Cell) -> str:
    if isinstance(cell, Quoted):
        return one_line(" ".join(filter(None, cell.parts)))
    return cell if isinstance(cell, str) else one_line(cell.text)


def _markdown(cell: Cell) -> str:
    if isinstance(cell, Quoted):
        first = " ".join(map(as_code, filter(None, cell.parts)))
        return "<br>".join([first, *map(as_code, cell.notes)])
    return f"**{cell.text}**" if isinstance(cell, Marked) and cell.is_bold else _plain(cell)


def _html(cell: Cell, column: Column) -> str:
    style, content = "number" if column.is_numeric else "", html.escape(_plain(cell))
    if isinstance(cell, Link):
        detail = f'<span class="soft">{html.escape(cell.detail)}</span>'
        style, content = "wide", f'<a href="{html.escape(cell.address)}">{content} {detail}</a>'
    elif isinstance(cell, Quoted):
        lines = [content, *map(html.escape, cell.notes)]
        style, content = "wide about", "<br>".join(f"<bdi>{line}</bdi>" for line in lines)
    elif isinstance(cell, Marked) and cell.colour:
        style = CSS_CLASSES[cell.colour]
    return f'<td class="{style}" data-label="{column.title}">{content}</td>'


def _coloured(cell: Cell, text: str) -> str:
    if isinstance(cell, Marked) and cell.colour:
        return f"\x1b[{int(cell.is_bold)};{ANSI_COLOURS[cell.colour]}m{text}\x1b[0m"
    return text


@dataclasses.dataclass(frozen=True)
class Table:
    columns: Sequence[Column]

    def text(
        self, rows: Sequence[Row], heading: bool = True, indent: str = "", in_colour: bool = False
    ) -> list[str]:
        titles: list[Row] = [[column.title for column in self.columns]] if heading else []
        every = [*titles, *rows]
        widths = [max(len(_plain(cell)) for cell in cells) for cells in zip(*every, strict=True)]
        margin = indent + " " * (sum(widths[:-1]) + 2 * len(widths))
        lines = []
        for row in every:
            padded = []
            for cell, column, width in zip(row, self.columns, widths, strict=True):
                text = _plain(cell).rjust(width) if column.is_numeric else _plain(cell).ljust(width)
                padded.append(_coloured(cell, text) if in_colour else text)
            lines.append(f"{indent}{'  '.join(padded)}".rstrip())
            for cell in row:
                if isinstance(cell, Quoted):
                    lines += [margin + one_line(note) for note in cell.notes]
        return lines

    def html(self, rows: Sequence[Row]) -> str:
        titles = (
            f'<th class="{"number" * column.is_numeric}">{column.title}</th>'
            for column in self.columns
        )
        body = "\n".join(f"<tr>{''.join(map(_html, row, self.columns))}</tr>" for row in rows)
        return f'<table class="cards"><thead><tr>{"".join(titles)}</tr></thead>\n{body}</table>'

    def markdown_row(self, row: Row) -> str:
        cells = zip(row, self.columns, strict=True)
        return f"| {' | '.join(_markdown(cell).ljust(column.width) for cell, column in cells)} |"

    def markdown(self, rows: Sequence[Row] = ()) -> list[str]:
        """Returns the table's lines, which are the heading alone if there are no rows."""
        rules = (
            "-" * max(2, column.width + 1) + (":" if column.is_numeric else "-")
            for column in self.columns
        )
        heading = self.markdown_row([column.title for column in self.columns])
        return [heading, f"|{'|'.join(rules)}|", *map(self.markdown_row, rows)]
