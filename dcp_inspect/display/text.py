"""Makes untrusted text drawable, and measures it so that plots can place it before they draw it."""

from __future__ import annotations

import re
import unicodedata
from functools import cache
from pathlib import Path

from matplotlib import get_data_path
from matplotlib.font_manager import FontProperties, get_font
from matplotlib.textpath import TextToPath

from dcp_inspect.display.abbreviating import Abbreviator
from dcp_inspect.wording import printable

LINE_HEIGHT = 1.35  # in font sizes
BODY, SMALL = 9.0, 7.5  # font sizes
SMALL_LINE = SMALL * LINE_HEIGHT
_HINTING_SLACK = 1.05
_LONGEST_TEXT = 600
_MEASURED_AT = 100


def font(size: float, bold: bool = False) -> FontProperties:
    """The font that ships with matplotlib, so that widths do not depend on the user's settings."""
    return FontProperties(fname=_font_file(bold), size=size)


def drawable(text: object, limit: int = _LONGEST_TEXT) -> str:
    """Spell out control characters, those that the font lacks, and marks that could pile up."""
    return "".join(map(_drawn_as, unicodedata.normalize("NFC", printable(text, limit))))


def text_width(text: str, size: float, bold: bool = False) -> float:
    """In points, of text that is drawable."""
    return size * _HINTING_SLACK * sum(_advance(character, bold) for character in text)


def elided(
    text: str, width: float, size: float, bold: bool = False, among: Abbreviator | None = None
) -> str:
    """Drawable, and shortened until it fits. It keeps what tells it from the names of `among`."""
    among = among or Abbreviator()
    limit = _LONGEST_TEXT
    while True:
        shown = drawable(among(text, limit))
        needed = text_width(shown, size, bold)
        if needed <= width:
            return shown
        length = min(limit, len(printable(text)))
        if length <= 1:
            return shown
        # Guess the length that fits, but always drop at least one character.
        limit = max(1, min(length - 1, int(length * width / needed) + 1))


def wrapped(text: str, width: float, size: float, bold: bool = False, most: int = 6) -> list[str]:
    """Drawable lines. The last of `most` lines takes what is left, elided."""
    lines: list[str] = []
    rest = drawable(text)
    while len(lines) < most - 1 and text_width(rest, size, bold) > width:
        end = _line_end(rest, width, size, bold)
        lines.append(rest[:end].rstrip())
        rest = rest[end:].lstrip()
    return [*lines, elided(rest, width, size, bold)] if rest else lines


def _line_end(text: str, width: float, size: float, bold: bool) -> int:
    """Where to break: after a space if possible, else after a part of a key, else anywhere."""
    fitting = 0
    for character in text:
        width -= text_width(character, size, bold)
        if width < 0:
            break
        fitting += 1
    for separator in (r" ", r"[./_]"):
        ends = [found.end() for found in re.finditer(separator, text[:fitting])]
        if ends and ends[-1] > fitting // 2:
            return ends[-1]
    return max(fitting, 1)


def _font_file(bold: bool) -> Path:
    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    return Path(get_data_path(), "fonts", "ttf", name)


@cache
def _drawn_as(character: str) -> str:
    in_font = all(get_font(_font_file(b)).get_char_index(ord(character)) for b in (False, True))
    is_mark = unicodedata.category(character).startswith("M")
    return character if in_font and not is_mark else ascii(character)[1:-1]


@cache
def _advance(character: str, bold: bool) -> float:
    """In font sizes. Bars on both sides make the space around the character count."""
    measure = TextToPath().get_text_width_height_descent
    with_it, _, _ = measure(f"|{character}|", font(_MEASURED_AT, bold), False)
    without, _, _ = measure("||", font(_MEASURED_AT, bold), False)
    return float(with_it - without) / _MEASURED_AT
