"""Where ranks are, in the terms of the user's own code."""

from __future__ import annotations

import linecache
import os
import re
import site
import sys
import sysconfig
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from traceback import StackSummary
from typing import NamedTuple

from dcp_inspect.live.launcher.protocol import Frame
from dcp_inspect.wording import rank_list

_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_TRACEBACK_FILE = re.compile(r'File "([^"]+)", line')
_PLUMBING = re.compile(r"_.*|<.*|wrapper|wrapped|inner(_func)?|decorate_context")
_LAUNCHER = os.path.dirname(__file__)


class UserLine(NamedTuple):
    """A line of the user's, and what it called: for example 'save (gather)'."""

    frame: Frame
    call: str

    def phrase(self) -> str:
        return f"{f'in {self.call} ' if self.call else ''}at line {self.frame.line}"

    def listing(self) -> str:
        file, line, name = self.frame
        source = linecache.getline(file, line).strip()
        heading = name_cells(f'  File "{file}", line {line}, in {name}')
        return f"{heading}\n    {source}" if source else heading


def frames(stack: StackSummary) -> list[Frame]:
    return [Frame(frame.filename, frame.lineno or 0, frame.name) for frame in stack]


def dumped_stack(file: Path) -> list[Frame]:
    """The main thread's frames in faulthandler's latest dump, outermost first."""
    if not file.exists():
        return []
    threads = file.read_bytes().decode("ascii", "replace").split("(most recent call first)")
    found = next(filter(None, map(_DUMPED_FRAME.findall, reversed(threads))), [])
    return [Frame(_unescaped(name), int(line), _unescaped(fn)) for name, line, fn in found[::-1]]


def _unescaped(text: str) -> str:
    return text.encode().decode("unicode_escape", "replace")


def user_line(stack: list[Frame]) -> UserLine | None:
    """None if the stack is not inside the launched function."""
    runner = [i for i, frame in enumerate(stack) if frame.name == "run_rank"]
    stack = stack[runner[0] + 1 :] if runner else stack
    for is_foreign in (is_installed, _is_runtime):
        own = [i for i, frame in enumerate(stack) if not is_foreign(frame.file)]
        if own:
            return UserLine(stack[own[-1]], _call(stack[own[-1] + 1 :]))
    return None


def _call(below: list[Frame]) -> str:
    named = [frame for frame in below if not _PLUMBING.fullmatch(frame.name)]
    collectives = [frame.name for frame in named if frame.file.endswith("distributed_c10d.py")]
    if not named:
        return ""
    if not collectives or collectives[0] == named[0].name:
        return named[0].name
    return f"{named[0].name} ({collectives[0]})"


@cache
def _site_folders() -> tuple[str, ...]:
    return (*site.getsitepackages(), site.getusersitepackages())


def is_installed(file: str) -> bool:
    package = str(Path(_LAUNCHER).parents[1])
    return _is_runtime(file) or file.startswith((*_site_folders(), package + os.sep))


def _is_runtime(file: str) -> bool:
    standard = file.startswith(sysconfig.get_path("stdlib")) and not file.startswith(
        _site_folders()
    )
    return standard or file.startswith(("<frozen", _LAUNCHER)) or "-packages/torch/" in file


def grouped(places: Mapping[int, UserLine | str]) -> str:
    """'ranks 0, 1, 3 in all_reduce at line 7; rank 2 at line 9', then those lines."""
    groups: dict[UserLine | str, list[int]] = {}
    for rank in sorted(places):
        groups.setdefault(places[rank], []).append(rank)
    summary = "; ".join(
        f"{rank_list(ranks)} {where.phrase() if isinstance(where, UserLine) else where}"
        for where, ranks in groups.items()
    )
    listings = [
        f"{rank_list(ranks)}:\n{where.listing()}"
        for where, ranks in groups.items()
        if isinstance(where, UserLine)
    ]
    return "\n".join([f"{summary}.", *listings])


def name_cells(text: str) -> str:
    """Turn a kernel's made-up file names into 'Cell In[3]', as IPython's own tracebacks do."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return text

    def renamed(match: re.Match[str]) -> str:
        label = shell.compile.format_code_name(match[1])
        return f"{' '.join(label)}, line" if label else match[0]

    return _TRACEBACK_FILE.sub(renamed, text)
