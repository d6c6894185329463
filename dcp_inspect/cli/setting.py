"""Turns the text of `export --set KEY=VALUE` into the values of `export(replace=...)`."""

from __future__ import annotations

import argparse
import ast
from contextlib import suppress
from math import prod
from typing import TYPE_CHECKING, Any

from dcp_inspect.errors import UsageError
from dcp_inspect.wording import printable, quoted

if TYPE_CHECKING:
    from dcp_inspect.checkpoint import Checkpoint

_JSON_WORDS = {"true": "True", "false": "False", "null": "None"}
_PLAIN = (type(None), bool, int, float, str, tuple, list)


def replacements(
    source: Checkpoint, args: argparse.Namespace, holds_objects: bool
) -> dict[str, Any]:
    """Each KEY is a key or a glob of the source. One that would change nothing is an error."""
    exported = set(source.keys(args.keys))
    if args.exclude:
        exported -= set(source.keys(args.exclude))
    if not holds_objects:
        exported = set(filter(source.is_tensor, exported))
    values: dict[str, Any] = {}
    for rule in args.set:
        pattern, equals, text = (part.strip() for part in rule.partition("="))
        if not pattern or not equals:
            raise UsageError(f"--set takes KEY=VALUE, and not {quoted(rule)}.")
        keys = [key for key in source.keys(pattern) if key in exported]
        if not keys:
            raise UsageError(
                f"--set would change nothing, since {quoted(pattern)} is not exported. Select it, "
                "and for a value that is no tensor use --format dcp or torch."
            )
        for key in keys:
            values[key] = _new_value(source, key, text, args.rank)
    return values


def _new_value(source: Checkpoint, key: str, text: str, rank: int | None) -> Any:
    if not source.is_tensor(key):
        return _value_like(key, source.read(key, rank=rank), text)
    count = prod(source[key].shape)
    if count != 1:
        raise UsageError(
            f"{quoted(key)} is a tensor of {count:,} values, and --set changes single ones. "
            "In Python, edit state_dict(lazy=True)."
        )
    return _scalar_like(key, source.read(key, rank=rank), text)


def _value_like(key: str, old: Any, text: str) -> Any:
    """The old value's type says how to read the text, so that a typing error is no new string."""
    new: Any = text
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        new = ast.literal_eval(_JSON_WORDS.get(text, text))
    if type(old) is str:
        return new if new is None or type(new) is str else text
    if type(old) is float and (type(new) is int or text in ("inf", "-inf")):
        return float(new)
    if type(old) is int and type(new) is float and new.is_integer():  # as in max_steps=1e5
        return int(new)
    if type(old) in (tuple, list) and type(new) in (tuple, list):
        return type(old)(new)
    if type(old) is int and type(new) is float:  # weight_decay=0 is an int only by chance
        return new
    fits = type(new) is type(old) or old is None or new is None
    if type(old) in _PLAIN and fits:
        return new
    raise UsageError(
        f"{quoted(key)} is {printable(repr(old), 60)}, and {quoted(text)} is no plain value of "
        "that kind, as --set needs. For anything else, edit state_dict(lazy=True) in Python."
    )


def _scalar_like(key: str, old: Any, text: str) -> Any:
    import torch

    before = old.item()
    value = _value_like(key, before, text)
    with suppress(RuntimeError, TypeError):  # too large for the dtype
        if type(value) is type(before):
            return torch.full(old.shape, value, dtype=old.dtype)
    raise UsageError(
        f"--set cannot change {quoted(key)}: a {old.dtype} tensor cannot hold {quoted(text)}."
    )
