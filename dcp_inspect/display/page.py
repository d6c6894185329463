"""Describes a result once, as a `Page`, and draws that as text or as HTML.

Every result class gets its reprs from `Paged`. Each string on a page is treated as untrusted text.
"""

from __future__ import annotations

import re
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from html import escape
from importlib.resources import files
from numbers import Integral, Real
from typing import TYPE_CHECKING, Literal

from dcp_inspect.display.abbreviating import Abbreviator
from dcp_inspect.wording import printable

if TYPE_CHECKING:
    import pandas as pd

Tone = Literal["plain", "good", "info", "warning", "error"]
MAX_ROWS = 30
_MAX_COLUMN = 80
_MAX_TEXT_CELL = 1000
_MAX_PARAGRAPH = 4000
_TEXT_WIDTH = 100
# Unless it is set apart, a key in Arabic or Hebrew turns around the region that follows it.
_LETTER = r"[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff\U0001e800-\U0001efff]"
_RIGHT_TO_LEFT = re.compile(f"{_LETTER}+(?:[ _]{_LETTER}+)*")


@dataclass(frozen=True)
class Table:
    """`omitted` counts the rows that were left out. A `folded` table starts closed in HTML."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    omitted: int = 0
    folded: bool = False

    @staticmethod
    def of(title: str, frame: pd.DataFrame, limit: int = MAX_ROWS, folded: bool = False) -> Table:
        head = frame.head(limit).astype(object)
        rows = head.where(frame.head(limit).notna(), None).to_numpy().tolist()
        return Table(title, [str(c) for c in frame.columns], rows, len(frame) - len(rows), folded)


@dataclass(frozen=True)
class Note:
    """A labelled paragraph, such as a finding, and lines below it. `code` is never wrapped."""

    label: str
    text: str
    tone: Tone = "plain"
    details: Sequence[str] = ()
    code: Sequence[str] = ()


@dataclass(frozen=True)
class Page:
    """The headline carries the verdict, since it comes first."""

    headline: str
    tone: Tone = "plain"
    facts: Sequence[tuple[str, str]] = ()
    parts: Sequence[Table | Note] = ()

    def text(self) -> str:
        blocks = ["\n".join([_paragraph(self.headline), *_text_facts(self.facts)])]
        for part in self.parts:
            blocks.append(_text_table(part) if isinstance(part, Table) else _text_note(part))
        return "\n\n".join(blocks)

    def html(self) -> str:
        facts = []
        for name, value in self.facts:
            facts.append(f"<dt>{_html(name)}</dt><dd>{_html(value)}</dd>")
        parts = []
        for part in self.parts:
            parts.append(_html_table(part) if isinstance(part, Table) else _html_note(part))
        # The two `ignore` classes stop MathJax from typesetting a `$` in a key.
        return (
            f'<div class="dcpi tex2jax_ignore mathjax_ignore"><style>{_style()}</style>'
            f'<div class="dcpi-headline dcpi-{self.tone}">{_html(self.headline)}</div>'
            f"<dl>{''.join(facts)}</dl>{''.join(parts)}</div>"
        )


class Paged:
    """Gives a result its terminal and notebook reprs, from its `_page`."""

    def _page(self) -> Page:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()


def _paragraph(text: str) -> str:
    return printable(text, _MAX_PARAGRAPH)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _cell(value: object) -> str:
    if value is None:
        return "-"
    if _is_number(value):
        return f"{value:,}" if isinstance(value, Integral) else f"{value:.4g}"
    return printable(value)


def _shortened(rows: Sequence[Sequence[str]], limit: int) -> list[list[str]]:
    """Shorten long cells. Each keeps the part that tells it from the others of its column."""
    columns = [Abbreviator(column) for column in zip(*rows, strict=True)]
    shortened = []
    for row in rows:
        shortened.append([fit(cell, limit) for fit, cell in zip(columns, row, strict=True)])
    return shortened


def _cell_texts(table: Table) -> list[list[str]]:
    """The heading and then the rows, as text."""
    return [list(map(_cell, row)) for row in [table.columns, *table.rows]]


def _numeric_columns(table: Table) -> list[bool]:
    if not table.rows:
        return [False] * len(table.columns)
    return [any(map(_is_number, column)) for column in zip(*table.rows, strict=True)]


def _wrapped(text: str, first: str, rest: str) -> str:
    return textwrap.fill(
        _paragraph(text),
        _TEXT_WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _text_facts(facts: Sequence[tuple[str, str]]) -> Iterable[str]:
    width = max((len(name) for name, _ in facts), default=0)
    for name, value in facts:
        yield _wrapped(value, f"  {printable(name):<{width}}  ", " " * (width + 4))


def _text_note(note: Note) -> str:
    lines = [_wrapped(f"{note.label}: {note.text}", "", "  ")]
    lines += [_wrapped(detail, "  ", "    ") for detail in note.details]
    return "\n".join(lines + [f"    {printable(line)}" for line in note.code])


def _width(text: str) -> int:
    """In a terminal's columns, of which East Asian characters take two."""
    if text.isascii():
        return len(text)
    wide = [character for character in text if unicodedata.east_asian_width(character) in "WF"]
    return len(text) + len(wide)


def _text_table(table: Table) -> str:
    """People copy keys from a terminal, so a long one stays whole, and its row goes on below."""
    rows = _shortened(_cell_texts(table), _MAX_TEXT_CELL)
    numeric = _numeric_columns(table)
    widths = []
    for column in zip(*rows, strict=True):
        fitting = [width for width in map(_width, column) if width <= _MAX_COLUMN]
        widths.append(max(fitting, default=0))

    lines = [printable(table.title)] if table.title else []
    for row in rows:
        line = ""
        indent = 0  # where the next column begins
        for cell, width, is_number in zip(row, widths, numeric, strict=True):
            padding = " " * (width - _width(cell))
            indent += 2 + width
            line += f"  {padding}{cell}" if is_number else f"  {cell}{padding}"
            if _width(cell) > width:
                line += "\n" + " " * indent
        lines.append(line.rstrip())
    if table.omitted:
        lines.append(f"  … and {table.omitted:,} more")
    return "\n".join(lines)


@cache
def _style() -> str:
    return " ".join(files(__package__).joinpath("page.css").read_text("utf-8").split())


def _html(text: str) -> str:
    return _RIGHT_TO_LEFT.sub(r"<bdi>\g<0></bdi>", escape(_paragraph(text)))


def _html_note(note: Note) -> str:
    details = "".join(f'<div class="dcpi-detail">{_html(line)}</div>' for line in note.details)
    code = "\n".join(escape(printable(line)) for line in note.code)
    if code:
        details += f"<pre>{code}</pre>"
    return (
        f'<div class="dcpi-note dcpi-{note.tone}"><b>{_html(note.label)}</b> '
        f"{_html(note.text)}{details}</div>"
    )


def _html_table(table: Table) -> str:
    classes = [' class="dcpi-number"' if numeric else "" for numeric in _numeric_columns(table)]

    whole = _cell_texts(table)
    shown = _shortened(whole, _MAX_COLUMN)

    def row(tag: str, number: int) -> str:
        cells = []
        for style, text, short in zip(classes, whole[number], shown[number], strict=True):
            title = "" if short == text else f' title="{escape(printable(text, _MAX_PARAGRAPH))}"'
            cells.append(f"<{tag}{style}{title}>{escape(short)}</{tag}>")
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(row("td", number) for number in range(1, len(whole)))
    more = f'<div class="dcpi-detail">… and {table.omitted:,} more</div>' if table.omitted else ""
    drawn = f"<table><thead>{row('th', 0)}</thead><tbody>{body}</tbody></table>{more}"
    if not table.title:
        return drawn
    state = "" if table.folded else " open"
    return f"<details{state}><summary>{_html(table.title)}</summary>{drawn}</details>"
