"""How messages name calls and arguments while a command runs: as commands and flags.

`main` hands this to `mention`. It asks the parsers, so it never names a flag that is not there.
"""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Mapping, Sequence

from dcp_inspect import mention
from dcp_inspect.cli.common import flags_of

# A command has the name of its function, and a flag that of its argument, apart from these.
_COMMAND_OF_FUNCTION = {"open": "summary", "keys": "ls", "read": "show", "to_html": "report"}
_FLAGS_OF_ARGUMENT = {
    "replace": ("--set",),
    "rename": ("--rename", "--rename-file", "--strip-prefix"),
    "weights_only": ("--no-weights-only",),
}


class FlagSpelling(mention.Spelling):
    """What no command can do keeps Python's spelling, and is said to be Python's."""

    def __init__(
        self, commands: Mapping[str, argparse.ArgumentParser], args: argparse.Namespace
    ) -> None:
        self._commands = commands
        self._args = args
        self._running: str = args.command

    def call(self, function: str, arguments: Sequence[str], options: Mapping[str, object]) -> str:
        typed = self._command_line(function, options)
        return typed or f"Python's {super().call(function, arguments, options)}"

    def option(self, name: str, value: object, of: str | None) -> str:
        return self._here_or_there(name, value, of) or f"Python's {super().option(name, value, of)}"

    def parameter(self, name: str, of: str | None) -> str:
        return self._here_or_there(name, ..., of) or f"Python's {super().parameter(name, of)}"

    def given(self, name: str) -> str:
        actions = flags_of(self._commands[self._running])
        typed = []
        for flag in _flags_for(name):
            action = actions.get(flag)
            if action is not None and getattr(self._args, action.dest) != action.default:
                typed.append(flag)
        return " with ".join(typed) or self.parameter(name, None)

    def attribute(self, name: str) -> str:
        return "the --json output"

    def _here_or_there(self, name: str, value: object, of: str | None) -> str | None:
        """The running command's flag or, failing that, the command that has it."""
        flag = self._flag(self._running, name, value)
        # `export --mesh` is the mesh to write for, and not the one that `open` is told of.
        is_another_mesh = (self._running, name, of) == ("export", "mesh", "open")
        if flag is not None and not is_another_mesh:
            return flag
        return None if of is None else self._command_line(of, {name: value})

    def _command_line(self, function: str, options: Mapping[str, object]) -> str | None:
        name = function.rpartition(".")[2]
        command = _COMMAND_OF_FUNCTION.get(name, name)
        if command not in self._commands:
            return None
        words = ["dcp-inspect", command]
        for option, value in options.items():
            flag = self._flag(command, option, value)
            if flag is None:
                return None
            words.append(flag)
        return f"`{' '.join(words)}`"

    def _flag(self, command: str, name: str, value: object) -> str | None:
        """How the argument is typed for this command, or None if it cannot be."""
        flag = f"--no-{name.replace('_', '-')}" if value is False else _flags_for(name)[0]
        if flag not in flags_of(self._commands[command]):
            return None
        if value is ... or isinstance(value, bool):
            return flag
        return f"{flag} {shlex.quote(str(value))}"


def _flags_for(argument: str) -> tuple[str, ...]:
    """The usual one comes first."""
    return _FLAGS_OF_ARGUMENT.get(argument, (f"--{argument.replace('_', '-')}",))
