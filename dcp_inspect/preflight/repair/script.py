"""Print the steps of a repair as the few lines of Python that `report.edit` shows.

Steps that differ only in their layer numbers are printed once, inside loops. Text from the
checkpoint gets into the lines in one place, `_literal`, and only as a string literal.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod

from dcp_inspect.keys.folding import fold_keys
from dcp_inspect.preflight.repair.operations import (
    SERIES_VARIABLE,
    Operation,
    Series,
    Step,
    numbers_text,
)

_INDENT = "    "
_LOOP_NAMES = "ijk"
_LONG_PREFIX = 20


@dataclass(frozen=True)
class _Variable:
    name: str


@dataclass(frozen=True)
class _LayerNumber:
    """Stands for one of the numbers in a step's first key: -1 for its last, and so on."""

    place: int


_Template = tuple[str | _Variable | _LayerNumber, ...]
"""A key without its layer numbers."""
_Spelling = list[str | _Variable]
"""A key as it is printed: text, with loop variables in between."""


def script(steps: Iterable[Step], renames: bool) -> str:
    """`renames` says whether the lines must also apply `report.rename`."""
    lines = ["state = ckpt.state_dict(lazy=True, flat=True)"]
    open_loops: list[str] = []
    for (operation, templates), layers in _by_template(steps).items():
        loops, numbers = _loops(layers)
        if loops != open_loops:
            lines += [_INDENT * depth + loop for depth, loop in enumerate(loops)]
            open_loops = loops
        keys = [_spelling(template, numbers) for template in templates]
        lines += [_INDENT * len(loops) + line for line in _body(operation, keys)]
    arguments = 'dest, format="dcp"'
    if renames:
        arguments += ", rename=lambda key: report.rename.get(key, key)"
    lines.append(f"di.open(state).export({arguments})")
    return "\n".join(lines)


def _by_template(
    steps: Iterable[Step],
) -> dict[tuple[Operation, tuple[_Template, ...]], list[tuple[int, ...]]]:
    """The steps that are alike but for their layer numbers, with those numbers."""
    alike = defaultdict(list)
    for operation, keys in steps:
        layer = tuple(token for token in _tokens(keys[0]) if isinstance(token, int))
        templates = tuple(_template(key, layer) for key in keys)
        alike[operation, templates].append(layer)
    return alike


def _tokens(key: str | Series) -> list[str | int | _Variable]:
    """A key as text and numbers."""
    if isinstance(key, Series):
        return [*_tokens(key.before), _Variable(SERIES_VARIABLE), *_tokens(key.after)]
    (fold,) = fold_keys([key])
    tokens: list[str | int | _Variable] = [fold.pieces[0]]
    for number, piece in zip(fold.numbers[0], fold.pieces[1:], strict=True):
        tokens += [number, piece]
    return tokens


def _template(key: str | Series, layer: tuple[int, ...]) -> _Template:
    """Numbers are compared from the end, since a rename may have changed a key's start."""
    template: list[str | _Variable | _LayerNumber] = []
    place = 0
    for token in reversed(_tokens(key)):
        if not isinstance(token, int):
            template.append(token)
            continue
        place -= 1
        is_layer_number = -place <= len(layer) and layer[place] == token
        template.append(_LayerNumber(place) if is_layer_number else str(token))
    return tuple(reversed(template))


def _loops(layers: Sequence[tuple[int, ...]]) -> tuple[list[str], dict[int, str | _Variable]]:
    """The loops that run over these layers, and what to print for each of a layer's numbers."""
    numbers: dict[int, str | _Variable] = {}
    names: dict[int, str] = {}
    values: dict[int, set[int]] = {}
    for place in range(-len(layers[0]), 0):
        values[place] = {layer[place] for layer in layers}
        if len(values[place]) == 1:
            numbers[place] = str(layers[0][place])
            continue
        depth = len(names)
        names[place] = _LOOP_NAMES[depth] if depth < len(_LOOP_NAMES) else f"i{depth}"
        numbers[place] = _Variable(names[place])
    has_every_combination = prod(map(len, values.values())) == len(layers)
    if has_every_combination or len(names) < 2:
        loops = [f"for {name} in {numbers_text(values[place])}:" for place, name in names.items()]
        return loops, numbers
    combinations = []
    for layer in layers:
        combinations.append(tuple(layer[place] for place in names))
    return [f"for {', '.join(names.values())} in {combinations}:"], numbers


def _spelling(template: _Template, numbers: dict[int, str | _Variable]) -> _Spelling:
    """One entry for each character or variable, so that keys can be cut anywhere."""
    spelling: _Spelling = []
    for token in template:
        piece = numbers[token.place] if isinstance(token, _LayerNumber) else token
        if isinstance(piece, _Variable):
            spelling.append(piece)
        else:
            spelling.extend(piece)
    return spelling


def _body(operation: Operation, keys: list[_Spelling]) -> list[str]:
    """A long prefix that several keys share is written once."""
    prefix = _shared_prefix(keys[0], keys[1]) if len(keys) > 2 else []
    if len(prefix) < _LONG_PREFIX:
        return operation.lines([_literal(key) for key in keys])
    expressions = []
    for key in keys:
        if key[: len(prefix)] == prefix:
            expressions.append(f"at + {_literal(key[len(prefix) :])}")
        else:
            expressions.append(_literal(key))
    return [f"at = {_literal(prefix)}", *operation.lines(expressions)]


def _shared_prefix(first: _Spelling, second: _Spelling) -> _Spelling:
    """Up to a dot, and before the variable of a series, which is set only later."""
    length = 0
    for position, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other or one == _Variable(SERIES_VARIABLE):
            break
        if one == ".":
            length = position + 1
    return first[:length]


def _literal(key: _Spelling) -> str:
    text = [piece for piece in key if isinstance(piece, str)]
    if len(text) == len(key):
        return repr("".join(text))
    pattern = ""
    for piece in key:
        if isinstance(piece, _Variable):
            pattern += f"{{{piece.name}}}"
        else:
            pattern += piece.replace("{", "{{").replace("}", "}}")
    return "f" + repr(pattern)
