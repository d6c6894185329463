"""Says where ranks are, in terms of the user's own code.

The launcher and `simulate` use this to word timeouts, interrupts and errors.
"""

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
        if self.call:
            return f"in {self.call} at line {self.frame.line}"
        return f"at line {self.frame.line}"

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
    for thread in reversed(threads):  # faulthandler writes the main thread last
        found = _DUMPED_FRAME.findall(thread)
        if found:
            return [
                Frame(_unescaped(path), int(line), _unescaped(function))
                for path, line, function in reversed(found)
            ]
    return []


def _unescaped(text: str) -> str:
    return text.encode().decode("unicode_escape", "replace")


def user_line(stack: list[Frame]) -> UserLine | None:
    """The innermost line of the user's code, or None if the stack has none."""
    names = [frame.name for frame in stack]
    if "run_rank" in names:
        stack = stack[names.index("run_rank") + 1 :]
    # If the user's code is itself an installed package, leave out only Python, torch and us.
    for is_foreign in (is_installed, _is_runtime):
        for depth in reversed(range(len(stack))):
            if not is_foreign(stack[depth].file):
                return UserLine(stack[depth], _call(stack[depth + 1 :]))
    return None


def _call(below: list[Frame]) -> str:
    """The function that the user's line called, and the collective that it has reached."""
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
    """Whether the file belongs to Python, torch or the launcher."""
    if file.startswith(("<frozen", _LAUNCHER)) or "-packages/torch/" in file:
        return True
    return file.startswith(sysconfig.get_path("stdlib")) and not file.startswith(_site_folders())


def grouped(places: Mapping[int, UserLine | str]) -> str:
    """'ranks 0, 1, 3 in all_reduce at line 7; rank 2 at line 9', then those lines."""
    groups: dict[UserLine | str, list[int]] = {}
    for rank in sorted(places):
        groups.setdefault(places[rank], []).append(rank)
    phrases = []
    listings = []
    for where, ranks in groups.items():
        if isinstance(where, UserLine):
            phrases.append(f"{rank_list(ranks)} {where.phrase()}")
            listings.append(f"{rank_list(ranks)}:\n{where.listing()}")
        else:
            phrases.append(f"{rank_list(ranks)} {where}")
    summary = "; ".join(phrases)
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
