"""Messages name Python's calls and arguments. On the command line, these become its own words.

The commands and flags are taken from the parsers, so a new one needs nothing here.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping

_COMMAND_OF_METHOD = {"read": "show", "to_html": "report"}
_VALUE = r"""(?:True|False|'[\w.*-]+'|"[\w.*-]+")"""
_ARGUMENT = re.compile(rf"(\w+)(=)?({_VALUE})?")
# What is quoted is a checkpoint's own text, and what other functions take is not ours: both stay.
_MENTION = re.compile(
    rf"""(?<![^\s(\[])(?:
        '.*?'(?!\w)
      | (?:(?:ckpt|di)\.)?(?P<function>[\w.]+)\((?P<arguments>(?:[^()]|\([^()]*\))*)\)
        (?:\ or\ `dcp-inspect\ (?P=function)`)?  # a message may name both ways itself
      | (?P<argument>[a-z_]+=(?:{_VALUE}(?![\w/])|(?=[.,;)]?(?:\s|$))))
      | `(?P<parameter>[a-z_]+)`
      | (?P<attribute>`?\.(?:findings|casualties|keys|left_out|anomalies)\b`?)
    )""",
    re.VERBOSE,
)


def in_flags(
    text: str, commands: Mapping[str, argparse.ArgumentParser], running: argparse.ArgumentParser
) -> str:
    """'check(deep=True)' becomes '`dcp-inspect check --deep`', and 'mesh=' becomes '--mesh'."""

    def respelled(found: re.Match[str]) -> str | None:
        if function := found["function"]:
            name = _COMMAND_OF_METHOD.get(function, function)
            if name not in commands:
                return None
            words = [_word(one, commands[name]) for one in found["arguments"].split(", ") if one]
            typed = " ".join(filter(None, ["dcp-inspect", name, *words]))
            return None if None in words else f"`{typed}`"
        if argument := found["argument"]:
            flags = (_word(argument, parser) for parser in (running, *commands.values()))
            return next(filter(None, flags), None)
        if parameter := found["parameter"]:
            return _word(f"{parameter}=", running)
        return found["attribute"] and "the --json output"

    return _MENTION.sub(lambda found: respelled(found) or found[0], text)


def _word(argument: str, parser: argparse.ArgumentParser) -> str | None:
    """How one Python argument is typed: "" if it is positional, and None if it cannot be."""
    if not (found := _ARGUMENT.fullmatch(argument)):
        return None
    name, is_named, value = found.groups()
    if not is_named:
        return ""
    flag = f"--{'no-' * (value == 'False')}{name.replace('_', '-')}"
    if flag not in parser._option_string_actions:
        return None
    return flag if value in (None, "True", "False") else f"{flag} {value[1:-1]}"
