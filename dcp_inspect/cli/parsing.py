"""Turns the typed words into a command and its arguments, or into an error that says what to type.

`main` calls this. The commands themselves are defined by the modules in `_MODULES`.
"""

from __future__ import annotations

import argparse
import difflib
import os
import re
from contextlib import suppress
from typing import NoReturn

from dcp_inspect import __version__
from dcp_inspect.cli import browse, compare, diagnose, export, lab, report, runs, selftest
from dcp_inspect.cli.common import SAMPLE, flags_of
from dcp_inspect.errors import UsageError
from dcp_inspect.wording import near_names, printable, quoted, some

_MODULES = (browse, diagnose, compare, runs, export, report, lab, selftest)
_DEFAULT_COMMAND = "summary"
_MAY_BE_A_COMMAND = re.compile(r"[A-Za-z][\w-]*")

# What other tools, and the Python API, call our commands.
_OTHER_NAMES = {
    "summary": ("info", "inspect", "open", "describe"),
    "ls": ("list", "keys", "tensors"),
    "show": ("read", "cat", "get"),
    "check": ("verify", "validate", "fsck"),
    "diff": ("compare",),
    "export": ("convert", "consolidate", "merge", "reshard"),
    "report": ("html", "to_html", "explore", "view"),
}
_ONLY_IN_PYTHON = {
    "preflight": "Checkpoint.preflight",
    "plan_load": "Checkpoint.plan_load",
    "roundtrip": "roundtrip",
    "simulate": "simulate",
    "resume": "resume",
}


class _Parser(argparse.ArgumentParser):
    """Raises in place of exiting, so that a typing error is reported like any other."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}.")


class CommandLine:
    """`parser` has the overall help, and `commands` each command's own parser."""

    def __init__(self) -> None:
        self.parser: argparse.ArgumentParser = _Parser(
            prog="dcp-inspect",
            usage="dcp-inspect [COMMAND] PATH [OPTIONS]",
            description="Look inside a PyTorch Distributed Checkpoint. "
            "A path alone gives its summary; try `dcp-inspect sample`.",
            epilog="Exit status: 0 fine, 1 faults or differences found, 2 could not run.",
        )
        self.parser.add_argument("--version", action="version", version=__version__)
        commands = self.parser.add_subparsers(title="commands", metavar="", prog="dcp-inspect")
        for module in _MODULES:
            module.register(commands)
        self.commands = commands.choices

    def parse(self, words: list[str]) -> argparse.Namespace:
        name, rest = self._split(words)
        try:
            args = self._parse_command(name, rest)
        except UsageError as error:
            raise UsageError(f"{error} See `dcp-inspect {name} --help`.") from None
        args.command = name
        return args

    def _split(self, words: list[str]) -> tuple[str, list[str]]:
        """The command's name, and the words that are its own."""
        first, *rest = words
        if first in self.commands:
            return first, rest
        if first == "help" and rest:
            return self._split([rest[0], "--help"])
        if first in ("help", "-h", "--help"):
            self.parser.parse_args(["--help"])  # prints, and exits
        if first == "--version":
            self.parser.parse_args(["--version"])
        for word in rest:
            if word in self.commands and not os.path.lexists(word):
                raise UsageError(f"The command comes first, as in `dcp-inspect {word} PATH`.")
        if first != SAMPLE and _MAY_BE_A_COMMAND.fullmatch(first) and not os.path.lexists(first):
            raise UsageError(self._neither_command_nor_path(first))
        return _DEFAULT_COMMAND, words

    def _neither_command_nor_path(self, word: str) -> str:
        in_python = _ONLY_IN_PYTHON.get(word.replace("-", "_"))
        if in_python:
            return f"{quoted(word)} is no command. It is in Python: see `dcp_inspect.{in_python}`."
        command_of_name = {name: name for name in self.commands}
        for command, others in _OTHER_NAMES.items():
            command_of_name.update(dict.fromkeys(others, command))
        guesses = []
        for name in difflib.get_close_matches(word.lower(), command_of_name, 1, cutoff=0.65):
            guesses.append(f"the command `{command_of_name[name]}`")
        with suppress(OSError):  # the working directory may be gone, or closed to us
            for path in near_names(word, [*os.listdir(), SAMPLE], 1):
                guesses.append(f"the path {quoted(path)}")
        guess = f" Did you mean {' or '.join(guesses)}?" if guesses else ""
        return (
            f"{quoted(word)} is no command, and no file or folder here.{guess} "
            f"The commands are {', '.join(self.commands)}."
        )

    def _parse_command(self, name: str, words: list[str]) -> argparse.Namespace:
        parser = self.commands[name]
        try:
            args, left_over = parser.parse_known_args(words)
        except UsageError as error:
            raise UsageError(f"{error}{_hint_on_lists(parser, words)}") from None
        if hasattr(args, "passed_on"):
            args.passed_on = left_over
            return args
        for word in left_over:
            if word.startswith("-"):
                raise UsageError(self._unknown_flag(name, word.partition("=")[0]))
        if left_over:
            # Paths or patterns may stand on both sides of a flag, as in `check a --deep b`.
            args, left_over = parser.parse_known_intermixed_args(words)
        if left_over:
            raise UsageError(_too_many_words(name, left_over))
        return args

    def _unknown_flag(self, name: str, flag: str) -> str:
        problem = f"`{name}` has no option {printable(flag, 60)}."
        owners = []
        for other, parser in self.commands.items():
            if flag in flags_of(parser):
                owners.append(f"`{other}`")
        if owners:
            return f"{problem} It belongs to {', '.join(owners)}."
        # Every flag starts with dashes, which would make all look alike.
        flag_of_name = {known.lstrip("-"): known for known in flags_of(self.commands[name])}
        nearest = difflib.get_close_matches(flag.lstrip("-"), flag_of_name, 1)
        return f"{problem} Did you mean {flag_of_name[nearest[0]]}?" if nearest else problem


def _hint_on_lists(parser: argparse.ArgumentParser, words: list[str]) -> str:
    """`--keys a b PATH` takes the path for one more key."""
    flags = flags_of(parser)
    typed_first = flags.get(words[0]) if words else None
    if typed_first is None or typed_first.nargs != "+":
        return ""
    return f" {words[0]} takes all the words after it, so put the paths before it."


def _too_many_words(name: str, left_over: list[str]) -> str:
    # A URL or a JSON object may hold credentials, which do not belong in a job's log.
    may_be_secret = any("://" in word or "{" in word for word in left_over)
    named = "" if may_be_secret else f": {some(left_over, 3)}"
    return (
        f"`{name}` got more arguments than it takes{named}. If the shell expanded a pattern, put "
        "that in quotes."
    )
