"""Edits that would make a checkpoint fit its target, written out as a few lines of Python.

Text from the checkpoint gets into the lines only as string literals.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from os.path import commonprefix
from typing import NamedTuple

from dcp_inspect.keys.folding import fold_keys

EACH = "\0"
"""In a key of a `Statement`, this stands for the loop variable `e` of its code."""

_Spelling = tuple[tuple[str, ...], tuple[int, ...]]
"""The pieces of a key, and the numbers between them. -1 stands for the first key's last number."""


class Statement(NamedTuple):
    """`code` has {0}, {1} and so on where `keys` go."""

    code: str
    keys: Sequence[str]


class Edit(NamedTuple):
    """How keys of the target (`made`) come from saved keys (`used`), which the load would miss."""

    code: str  # of its finding
    made: Sequence[str]
    used: Sequence[str]
    reason: str
    advice: str  # what the statement takes for granted or, without one, what to do
    statement: Statement | None = None


def script(statements: Iterable[Statement], renames: bool) -> str:
    rename = ", rename=lambda key: report.rename.get(key, key)" if renames else ""
    lines, last = ["state = ckpt.state_dict(lazy=True, flat=True)"], None
    for loops, code in _folded(statements):
        if loops != last:
            lines += ["    " * depth + loop for depth, loop in enumerate(loops)]
        lines += ["    " * len(loops) + line for line in code.split("\n")]
        last = loops
    return "\n".join([*lines, f'di.open(state).export(dest, format="dcp"{rename})'])


def numbers_text(numbers: Iterable[int]) -> str:
    ordered = sorted(set(numbers))
    if ordered[-1] - ordered[0] >= len(ordered):
        return str(ordered)
    return f"range({f'{ordered[0]}, ' if ordered[0] else ''}{ordered[-1] + 1})"


def _folded(statements: Iterable[Statement]) -> Iterator[tuple[list[str], str]]:
    """Statements that differ only in layer numbers become one, inside loops."""
    alike: dict[tuple[str, tuple[_Spelling, ...]], list[tuple[int, ...]]] = defaultdict(list)
    for code, keys in statements:
        folds = [fold_keys([key])[0] for key in keys]
        first = folds[0].numbers[0]
        alike[code, tuple((f.pieces, _relative(f.numbers[0], first)) for f in folds)].append(first)
    for (code, spellings), rows in alike.items():
        columns = dict(enumerate(map(set, zip(*rows, strict=True)), -len(rows[0])))
        varying = [at for at, values in columns.items() if len(values) > 1]
        names = {at: "ijk"[n] if n < 3 else f"i{n}" for n, at in enumerate(varying)}
        if prod(map(len, columns.values())) == len(rows):
            loops = [f"for {names[at]} in {numbers_text(columns[at])}:" for at in varying]
        else:
            chosen = [tuple(row[at] for at in varying) for row in rows]
            loops = [f"for {', '.join(names.values())} in {chosen}:"]
        slots = {at: f"\0{names[at]}\0" if at in names else str(rows[0][at]) for at in columns}
        yield loops, _filled(code, [_spelled(*spelling, slots) for spelling in spellings])


def _relative(numbers: tuple[int, ...], first: tuple[int, ...]) -> tuple[int, ...]:
    places = enumerate(numbers, -len(numbers))
    return tuple(at if -at <= len(first) and first[at] == n else n for at, n in places)


def _spelled(pieces: tuple[str, ...], numbers: tuple[int, ...], slots: dict[int, str]) -> str:
    """The key, with each variable between two NUL characters."""
    between = [*(slots.get(number, str(number)) for number in numbers), ""]
    return "".join(p.replace(EACH, "\0e\0") + n for p, n in zip(pieces, between, strict=True))


def _filled(code: str, keys: list[str]) -> str:
    """A long start that the keys share is written once."""
    shared = commonprefix(keys[:2]).partition("\0e\0")[0].rpartition(".")[0] + "."  # noqa: RUF071
    if len(keys) < 3 or len(shared) < 20:
        return code.format(*map(_literal, keys))
    ends = (
        f"at + {_literal(k[len(shared) :])}" if k.startswith(shared) else _literal(k) for k in keys
    )
    return f"at = {_literal(shared)}\n{code.format(*ends)}"


def _literal(key: str) -> str:
    if "\0" not in key:
        return repr(key)
    parts = key.replace("{", "{{").replace("}", "}}").split("\0")
    return "f" + repr("".join(f"{{{part}}}" if at % 2 else part for at, part in enumerate(parts)))
