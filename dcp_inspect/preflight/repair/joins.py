"""Weights that one side holds whole and the other in parts: fused, stacked, or both.

A whole is recognised by its name, which spells its parts (`qkv_proj`) or lacks their number
(`experts.w1`), and by its shape, which theirs must add up to.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from dcp_inspect.keys.matching import Parts, Shape, roots
from dcp_inspect.keys.optimizer_keys import is_of_optimizer
from dcp_inspect.keys.selecting import unwrapped
from dcp_inspect.preflight.load import Load
from dcp_inspect.preflight.repair.script import EACH, Edit, Statement, numbers_text
from dcp_inspect.wording import counted, quoted, shape_text, some

_NUMBERED = re.compile(r"([a-z]+_|weight|bias)?(0|[1-9][0-9]{0,5})")
_FILLER = re.compile(r"proj(ection)?|linear|lin|layer|dense|to|and|w(?=$|[qkv]+$|[0-9]+$)")
_SHORT = {"query": "q", "key": "k", "value": "v"}
_SYNONYMS = {
    "1": "gate",
    "2": "down",
    "3": "up",
    "13": "gateup",
    "fc1": "gateup",
    "cattn": "qkv",
    "in": "qkv",
}
_BY_HEAD = ("query_key_value", "linear_qkv")  # GPT-NeoX, BLOOM, Falcon and Megatron interleave them
_IN_ORDER = "They take the parts to lie one after another, in that order, and not head by head."
_BY_HAND = (
    "Names and shapes do not tell how the parts are arranged, which may be head by head or "
    "transposed. Convert them as the model's code lays them out, in ckpt.state_dict(lazy=True), "
    'and save that with di.open(state).export(dest, format="dcp").'
)

_Keys = dict[Parts, tuple[str, Shape | None]]
"""Each key and its shape, by its `_words`."""


class _JoinedPart(NamedTuple):
    """One key or, with `numbers`, a key for each of them, which goes where `key` has EACH."""

    key: str
    shape: Shape | None
    numbers: tuple[int, ...] = ()

    @property
    def keys(self) -> list[str]:
        return [self.key.replace(EACH, str(number)) for number in self.numbers] or [self.key]


class _Join(NamedTuple):
    whole: str
    shape: Shape | None
    parts: Sequence[_JoinedPart]
    name: str  # the word of `whole` that fuses them
    dim: int | None  # of a part. None for a step count or an option, which all have alike
    transposed: bool
    certain: bool
    joining: bool  # the whole is the target's

    @property
    def keys(self) -> list[str]:
        return [key for part in self.parts for key in part.keys]


def find_joins(load: Load, rename: Mapping[str, str]) -> list[Edit]:
    """Among the keys that are left over. `rename` shows how the two sides name their modules."""
    targets, prefixes = set(rename.values()), _prefixes(rename)
    # The rename may have paired a step count by chance, as all are alike in shape.
    missing = [key for key in load.missing if key not in targets or not load.wanted[key].shape]
    unread = [key for key in load.unread if key not in rename or not load.shape(key)]
    if not any(load.wanted[key].shape for key in missing) or not any(map(load.shape, unread)):
        return []
    wanted = {_words(unwrapped(key)): (key, load.wanted[key].shape) for key in missing}
    saved = {_words(_translated(unwrapped(k), prefixes)): (k, load.shape(k)) for k in unread}
    joins = _both_ways(saved, wanted)
    taken = {key for join in joins for key in (join.whole, *join.keys)}
    saved, wanted = (
        {w: v for w, v in side.items() if v[0] not in taken} for side in (saved, wanted)
    )
    if counterparts := _counterparts(saved, wanted):
        joins += _both_ways({_translated(w, counterparts): v for w, v in saved.items()}, wanted)
    if all(join.dim is None for join in joins):
        return []
    doubtful = {join.name for join in joins if not join.certain}
    return [_edit(load, join, join.name not in doubtful) for join in joins]


def _both_ways(saved: _Keys, wanted: _Keys) -> list[_Join]:
    return [*_joins(wanted, saved, joining=True), *_joins(saved, wanted, joining=False)]


def _prefixes(rename: Mapping[str, str]) -> dict[Parts, Parts]:
    found = dict(roots(unwrapped(old), unwrapped(new)) for old, new in rename.items())
    return {old[:-1]: new[:-1] for old, new in found.items() if old[1:] and new[1:]} | found


def _counterparts(saved: _Keys, wanted: _Keys) -> dict[Parts, Parts]:
    """A module whose keys are all left over, to the only such module in its place in the target."""
    children: dict[Parts, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
    for side, keys in enumerate((saved, wanted)):
        for words in keys:
            for at, word in enumerate(words[:-1]):
                children[words[:at]][side].add(word)
    return {
        (*parent, *old): (*parent, *new)
        for parent, (old, new) in children.items()
        if len(old) == len(new) == 1 and old != new and not any(map(_NUMBERED.fullmatch, old | new))
    }


def _translated(parts: Parts, prefixes: Mapping[Parts, Parts]) -> Parts:
    ends = (end for end in range(len(parts), -1, -1) if parts[:end] in prefixes)
    end = next(ends, None)
    return parts if end is None else prefixes[parts[:end]] + parts[end:]


def _words(parts: Parts) -> Parts:
    """`in_proj_weight`, `in_proj.weight` and a bare parameter `in_proj` are the same."""
    words = re.sub(r"_(weight|bias)\b", r".\1", ".".join(parts)).split(".")
    return tuple(word for word in words if word not in ("weight", "base_layer"))


def _joins(wholes: _Keys, others: _Keys, joining: bool) -> Iterator[_Join]:
    # By the words around one word, and by the numbers that a part runs over.
    sites: dict[tuple[Parts, Parts], dict[tuple[int, ...], dict[str, _JoinedPart]]] = defaultdict(
        dict
    )
    for words, part in _parts(others):
        for at, word in enumerate(words):
            sites[words[:at], words[at + 1 :]].setdefault(part.numbers, {})[word] = part
    taken: set[str] = set()
    for words, (key, shape) in wholes.items():
        found = (
            _join(key, shape, word, siblings, joining)
            for at, word in reversed([*enumerate(words)])
            for siblings in sites.get((words[:at], words[at + 1 :]), {}).values()
        )
        join = max(filter(None, found), key=lambda join: join.certain, default=None)
        if join and taken.isdisjoint(join.keys):
            taken.update(join.keys)
            yield join


def _parts(keys: _Keys) -> Iterator[tuple[Parts, _JoinedPart]]:
    """Each key, and each series of keys that differ in one number, named without it."""
    series: dict[tuple[Parts, str, Shape | None], list[int]] = defaultdict(list)
    for words, (key, shape) in keys.items():
        yield words, _JoinedPart(key, shape)
        spelled = key.split(".")
        for place, at in zip(_numbered_places(spelled), _numbered_places(words), strict=False):
            word = spelled[place]
            stem = word.rstrip("0123456789")
            pattern = ".".join([*spelled[:place], stem + EACH, *spelled[place + 1 :]])
            name = words[:at] + ("bias",) * (stem == "bias") + words[at + 1 :]
            series[name, pattern, shape].append(int(word[len(stem) :]))
    for (name, pattern, shape), numbers in series.items():
        yield name, _JoinedPart(pattern, shape, tuple(sorted(numbers)))


def _numbered_places(words: Sequence[str]) -> list[int]:
    """From the end, since a rename may have changed the start."""
    return [at for at in reversed(range(len(words))) if _NUMBERED.fullmatch(words[at])]


def _meanings(word: str) -> list[str]:
    """'q' for `wq`, `q_proj`, `to_q` and `query`."""
    pieces = (_SHORT.get(piece, piece) for piece in word.lower().split("_"))
    kept = (piece for piece in pieces if not _FILLER.fullmatch(piece))
    core = "".join(
        piece[1:] if piece[:1] == "w" and _FILLER.match(piece) else piece for piece in kept
    )
    return [core, _SYNONYMS[core]] if core in _SYNONYMS else [core or word]


def _spelled(name: str, words: Sequence[str]) -> list[str]:
    """The words whose meanings, one after another, make `name`."""
    for word in words:
        for meaning in filter(name.startswith, _meanings(word)):
            rest = name[len(meaning) :]
            if not rest or (tail := _spelled(rest, [other for other in words if other != word])):
                return [word, *tail] if rest else [word]
    return []


def _join(
    key: str, shape: Shape | None, name: str, siblings: Mapping[str, _JoinedPart], joining: bool
) -> _Join | None:
    words = [name] if name in siblings else []
    for meaning in _meanings(name) if len(siblings) <= 8 else ():
        words = words or _spelled(meaning, list(siblings))
    parts = [siblings[word] for word in words or siblings]
    numbers = parts[0].numbers
    if len(parts) == 1 and not (numbers and words):
        return None
    if not shape:
        alike = words and is_of_optimizer(key) and all(part.shape == shape for part in parts)
        return _Join(key, shape, parts, name, None, False, True, joining) if alike else None
    # One stage of a pipeline may take only its own layers out of a stack.
    if numbers and (numbers[-1] >= shape[0] or (joining and len(numbers) != shape[0])):
        return None
    inner, shapes = shape[bool(numbers) :], [part.shape for part in parts]
    for transposed in (False, True) if len(inner) == 2 and words else (False,):
        if (dim := _sum_along(inner[::-1] if transposed else inner, shapes)) is not None:
            # Square parts side by side may be transposed too, as in GPT-2's Conv1D.
            square = dim and all(part and part[0] == part[-1] for part in shapes)
            certain = len(parts) == 1 or not (transposed or square or name in _BY_HEAD)
            certain = certain and bool(words)
            return _Join(key, shape, parts, name, dim, transposed, certain, joining)
    return None


def _sum_along(whole: Shape, parts: Sequence[Shape | None]) -> int | None:
    """The dimension along which the parts make the whole."""
    if parts == [whole]:
        return 0
    alike = [part for part in parts if part is not None and len(part) == len(whole)]
    for dim in range(len(whole)) if len(alike) == len(parts) else ():
        rests = {shape[:dim] + shape[dim + 1 :] for shape in (whole, *alike)}
        if len(rests) == 1 and sum(part[dim] for part in alike) == whole[dim]:
            return dim
    return None


def _edit(load: Load, join: _Join, certain: bool) -> Edit:
    keys, first, joining = join.keys, join.parts[0], join.joining
    how = ["fused"] * (len(join.parts) > 1) + ["stacked"] * bool(first.numbers)
    sides = ("target", "checkpoint") if joining else ("checkpoint", "target")
    size = f" ({shape_text(join.shape)})" if join.shape else ""
    reason = (
        f"The {sides[0]} has {quoted(join.whole)}{size} {' and '.join(how)}, where the {sides[1]} "
        f"has {counted(len(keys), 'part')}{', transposed' * join.transposed}: {some(keys, 3)}."
    )
    made, used = ([join.whole], keys) if joining else (keys, [join.whole])
    if not certain:
        return Edit(f"weights-{how[-1]}", made, used, reason, _BY_HAND)
    names = [join.whole, *(part.key for part in join.parts)]
    if joining:
        names[1:] = (_saved_pattern(load, part) for part in join.parts)
    else:
        names[0] = load.source[join.whole]
    statement = Statement(_joining(join) if joining else _splitting(join), names)
    return Edit(f"weights-{how[-1]}", made, used, reason, _IN_ORDER * ("fused" in how), statement)


def _saved_pattern(load: Load, part: _JoinedPart) -> str:
    """A part as the checkpoint names it, before any rename that was given."""
    if not part.numbers:
        return load.source[part.key]
    saved = [load.source[key] for key in part.keys]
    places = re.finditer(rf"(?<![0-9]){part.numbers[0]}(?![0-9])", saved[0])
    patterns = (saved[0][: at.start()] + EACH + saved[0][at.end() :] for at in places)
    return next((key for key in patterns if part._replace(key=key).keys == saved), part.key)


def _joining(join: _Join) -> str:
    value = ", ".join(f"state.pop({{{n + 1}}})" for n in range(len(join.parts)))
    numbers = join.parts[0].numbers
    each = f" for e in {numbers_text(numbers)}" if numbers else ""
    if join.dim is None:
        return f"state[{{0}}] = [[{value}]{each}][0][0]" if each else f"state[{{0}}] = [{value}][0]"
    if len(join.parts) > 1:
        value = f"torch.cat([{value}]{f', {join.dim}' if join.dim else ''})"
    value += ".T" * join.transposed
    return f"state[{{0}}] = torch.stack([{value}{each}])" if each else f"state[{{0}}] = {value}"


def _splitting(join: _Join) -> str:
    numbers = join.parts[0].numbers
    lines = ["whole = state.pop({0})", *([f"for e in {numbers_text(numbers)}:"] if numbers else [])]
    values = ["whole"] * len(join.parts)
    if join.dim is not None:
        values = [f"whole{'[e]' * bool(numbers)}{'.T' * join.transposed}"] * len(join.parts)
    if join.dim is not None and len(join.parts) > 1:
        ends = [0, *accumulate((part.shape or ())[join.dim] for part in join.parts)]
        values = [f"{v}[{':, ' * join.dim}{ends[n]}:{ends[n + 1]}]" for n, v in enumerate(values)]
    indent = "    " * bool(numbers)
    return "\n".join(lines + [f"{indent}state[{{{n + 1}}}] = {v}" for n, v in enumerate(values)])
