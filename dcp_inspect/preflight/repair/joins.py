"""Weights that one side holds whole and the other in parts: fused, stacked, or both.

A whole is recognised by its name, which spells its parts (`qkv_proj`) or lacks their number
(`experts.w1`), and by its shape, which theirs must add up to. `search.py` calls `join_edits`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dcp_inspect.keys.matching import Parts, Shape, roots
from dcp_inspect.keys.optimizer_keys import is_of_optimizer
from dcp_inspect.keys.selecting import unwrapped
from dcp_inspect.preflight.load import Load
from dcp_inspect.preflight.repair.fused_names import INTERLEAVED_BY_HEAD, parts_named_by
from dcp_inspect.preflight.repair.operations import Edit, Join, Series, Split, Step
from dcp_inspect.wording import counted, quoted, shape_text, some

_NUMBERED = re.compile(r"([a-z]+_|weight|bias)?(0|[1-9][0-9]{0,5})")
_UNDERSCORED_KIND = re.compile(r"_(weight|bias)\b")
_MOST_SPELLED = 8  # neighbours whose names are tried in every order
_IN_ORDER = "They take the parts to lie one after another, in that order, and not head by head."
_BY_HAND = (
    "Names and shapes do not tell how the parts are arranged, which may be head by head or "
    "transposed. Convert them as the model's code lays them out, in ckpt.state_dict(lazy=True), "
    'and save that with di.open(state).export(dest, format="dcp").'
)


class _Entry(NamedTuple):
    key: str
    shape: Shape | None


_Side = dict[Parts, _Entry]
"""The keys that are left over on one side, by their `_words`."""


class _Part(NamedTuple):
    """One key, or a series with a key for each of `numbers`."""

    name: str | Series
    shape: Shape | None
    numbers: tuple[int, ...] = ()

    @property
    def keys(self) -> list[str]:
        if isinstance(self.name, str):
            return [self.name]
        return [self.name.key(number) for number in self.numbers]


class _Siblings:
    """Parts whose keys differ in one word only, by that word."""

    def __init__(self) -> None:
        self.by_word: dict[str, _Part] = {}
        self._sums: dict[Shape, int | None] = {}
        self.is_taken = False  # all of them, by one whole

    def dim_of_sum(self, whole: Shape) -> int | None:
        """Remembered for each shape, since thousands of wholes may ask about the same siblings."""
        if whole not in self._sums:
            self._sums[whole] = _dim_of_sum(whole, [part.shape for part in self.by_word.values()])
        return self._sums[whole]


class _Match(NamedTuple):
    """A whole, and the parts that make it."""

    whole: _Entry
    word: str  # the one in the whole's key that stands for the parts
    parts: Sequence[_Part]
    dim: int | None  # of a part. None for a step count or an option, which all have alike
    transposed: bool = False
    certain: bool = True

    @property
    def part_keys(self) -> list[str]:
        keys = []
        for part in self.parts:
            keys += part.keys
        return keys


def join_edits(load: Load, rename: Mapping[str, str]) -> list[Edit]:
    """Among the keys that are left over. `rename` shows how the two sides name their modules."""
    renamed_to = set(rename.values())
    # The rename may have paired a step count by chance, as all are alike in shape.
    missing = [key for key in load.missing if key not in renamed_to or not load.wanted[key].shape]
    unread = [key for key in load.unread if key not in rename or not load.shape(key)]
    if not any(load.wanted[key].shape for key in missing) or not any(map(load.shape, unread)):
        return []
    prefixes = _renamed_prefixes(rename)
    wanted = {_words(unwrapped(key)): _Entry(key, load.wanted[key].shape) for key in missing}
    saved = {}
    for key in unread:
        saved[_words(_translated(unwrapped(key), prefixes))] = _Entry(key, load.shape(key))
    joins = _match_wholes(wanted, saved, takes_all=True)
    splits = _match_wholes(saved, wanted, takes_all=False)

    # The modules around the rest may have other names, with no renamed key to show it.
    saved, wanted = _left_over(saved, joins + splits), _left_over(wanted, joins + splits)
    counterparts = _counterparts(saved, wanted)
    if counterparts:
        saved = {_translated(words, counterparts): entry for words, entry in saved.items()}
        joins += _match_wholes(wanted, saved, takes_all=True)
        splits += _match_wholes(saved, wanted, takes_all=False)

    if all(match.dim is None for match in joins + splits):
        return []
    # What is in doubt for a weight is in doubt for its bias and its optimizer state.
    doubtful = {match.word for match in joins + splits if not match.certain}
    edits = [_join_edit(load, match, match.word not in doubtful) for match in joins]
    return edits + [_split_edit(load, match, match.word not in doubtful) for match in splits]


def _words(parts: Parts) -> Parts:
    """`in_proj_weight`, `in_proj.weight` and a bare parameter `in_proj` are the same."""
    words = _UNDERSCORED_KIND.sub(r".\1", ".".join(parts)).split(".")
    return tuple(word for word in words if word not in ("weight", "base_layer"))


def _renamed_prefixes(rename: Mapping[str, str]) -> dict[Parts, Parts]:
    """Saved prefixes to the target's: those that the rename changes, and their parents."""
    changed = dict(roots(unwrapped(old), unwrapped(new)) for old, new in rename.items())
    parents = {old[:-1]: new[:-1] for old, new in changed.items() if len(old) > 1 and len(new) > 1}
    return parents | changed


def _translated(parts: Parts, prefixes: Mapping[Parts, Parts]) -> Parts:
    """With its longest known prefix replaced."""
    for length in range(len(parts), -1, -1):
        if parts[:length] in prefixes:
            return prefixes[parts[:length]] + parts[length:]
    return parts


def _left_over(side: _Side, matches: Sequence[_Match]) -> _Side:
    taken = set()
    for match in matches:
        taken.update([match.whole.key, *match.part_keys])
    return {words: entry for words, entry in side.items() if entry.key not in taken}


def _counterparts(saved: _Side, wanted: _Side) -> dict[Parts, Parts]:
    """A module whose keys are all left over, to the only such module in its place in the target."""
    wanted_children = _children(wanted)
    counterparts = {}
    for parent, old in _children(saved).items():
        new = wanted_children.get(parent, set())
        is_only_pair = len(old) == len(new) == 1 and old != new
        if is_only_pair and not any(_NUMBERED.fullmatch(word) for word in old | new):
            counterparts[(*parent, *old)] = (*parent, *new)
    return counterparts


def _children(side: _Side) -> dict[Parts, set[str]]:
    """The modules inside each module."""
    children = defaultdict(set)
    for words in side:
        for place, word in enumerate(words[:-1]):
            children[words[:place]].add(word)
    return children


def _match_wholes(wholes: _Side, others: _Side, *, takes_all: bool) -> list[_Match]:
    """Find the parts of `wholes` among `others`.

    With `takes_all`, a stack needs a part for each of its rows. Without, some will do, since one
    stage of a pipeline takes only its own layers out of a saved stack.
    """
    # By the words before and after the one that differs, and then by the numbers of a series.
    siblings: dict[tuple[Parts, Parts], dict[tuple[int, ...], _Siblings]] = {}
    places = set()
    for words in wholes:
        places.update(_surroundings(words))
    for words, part in _possible_parts(others):
        for word, place in zip(words, _surroundings(words), strict=True):
            if place in places:
                by_numbers = siblings.setdefault(place, {})
                by_numbers.setdefault(part.numbers, _Siblings()).by_word[word] = part

    matches = []
    taken: set[str] = set()
    for words, whole in wholes.items():
        candidates = []
        for word, place in reversed(list(zip(words, _surroundings(words), strict=True))):
            for group in siblings.get(place, {}).values():
                match = _match(whole, word, group, takes_all)
                if match:
                    candidates.append((match, group))
        if not candidates:
            continue
        match, group = max(candidates, key=lambda candidate: candidate[0].certain)
        if len(match.parts) == len(group.by_word):
            group.is_taken = True
        if taken.isdisjoint(match.part_keys):
            taken.update(match.part_keys)
            matches.append(match)
    return matches


def _surroundings(words: Parts) -> list[tuple[Parts, Parts]]:
    """For each word, those before it and those after it."""
    return [(words[:place], words[place + 1 :]) for place in range(len(words))]


def _possible_parts(side: _Side) -> Iterator[tuple[Parts, _Part]]:
    """Each key, and each series of keys that differ in one number, named without it."""
    numbers: dict[tuple[Parts, Series, Shape | None], list[int]] = defaultdict(list)
    for words, (key, shape) in side.items():
        yield words, _Part(key, shape)
        pieces = key.split(".")
        for in_key, in_words in zip(
            _numbered_places(pieces), _numbered_places(words), strict=False
        ):
            stem = pieces[in_key].rstrip("0123456789")
            before = ".".join([*pieces[:in_key], stem])
            after = ".".join(["", *pieces[in_key + 1 :]])
            kept = ("bias",) if stem == "bias" else ()  # `bias0` is still a bias
            unnumbered = words[:in_words] + kept + words[in_words + 1 :]
            number = int(pieces[in_key].removeprefix(stem))
            numbers[unnumbered, Series(before, after), shape].append(number)
    for (words, series, shape), found in numbers.items():
        yield words, _Part(series, shape, tuple(sorted(found)))


def _numbered_places(words: Sequence[str]) -> list[int]:
    """From the end, since a rename may have changed the start."""
    return [place for place in reversed(range(len(words))) if _NUMBERED.fullmatch(words[place])]


def _match(whole: _Entry, word: str, siblings: _Siblings, takes_all: bool) -> _Match | None:
    """The siblings that `word` names or, failing that, all of them if their shapes add up."""
    if siblings.is_taken:
        return None
    names = []
    if word in siblings.by_word:
        names = [word]
    elif len(siblings.by_word) <= _MOST_SPELLED:
        names = parts_named_by(word, list(siblings.by_word))
    first = next(iter(siblings.by_word.values()))
    if not whole.shape:
        return _match_scalar(whole, word, [siblings.by_word[name] for name in names])

    shape = whole.shape
    if first.numbers:
        if first.numbers[-1] >= shape[0] or (takes_all and len(first.numbers) != shape[0]):
            return None
        shape = shape[1:]
    if names:
        return _match_named(whole, word, [siblings.by_word[name] for name in names], shape)
    dim = siblings.dim_of_sum(shape) if len(siblings.by_word) > 1 else None
    if dim is None:
        return None
    return _Match(whole, word, list(siblings.by_word.values()), dim, certain=False)


def _is_several(parts: Sequence[_Part]) -> bool:
    """A lone key under another name is a matter for the rename."""
    return len(parts) > 1 or any(part.numbers for part in parts)


def _match_scalar(whole: _Entry, word: str, parts: Sequence[_Part]) -> _Match | None:
    """An optimizer's step count or option, which the whole has just as each part does."""
    is_alike = all(part.shape == whole.shape for part in parts)
    if _is_several(parts) and is_alike and is_of_optimizer(whole.key):
        return _Match(whole, word, parts, None)
    return None


def _match_named(whole: _Entry, word: str, parts: Sequence[_Part], shape: Shape) -> _Match | None:
    """`shape` is the whole's, without the dimension that a stack adds."""
    if not _is_several(parts):
        return None
    shapes = [part.shape for part in parts]
    dim, transposed = _dim_of_sum(shape, shapes), False
    if dim is None and len(shape) == 2:
        dim, transposed = _dim_of_sum(shape[::-1], shapes), True
    if dim is None:
        return None
    # Square parts side by side may be transposed too, as in GPT-2's Conv1D.
    are_squares = dim > 0 and all(part and part[0] == part[-1] for part in shapes)
    is_doubtful = len(parts) > 1 and (transposed or are_squares or word in INTERLEAVED_BY_HEAD)
    return _Match(whole, word, parts, dim, transposed, not is_doubtful)


def _dim_of_sum(whole: Shape, parts: Sequence[Shape | None]) -> int | None:
    """The dimension along which the parts make the whole."""
    if parts == [whole]:
        return 0
    shapes = [part for part in parts if part is not None and len(part) == len(whole)]
    if len(shapes) != len(parts):
        return None
    for dim in range(len(whole)):
        other_dims = {shape[:dim] + shape[dim + 1 :] for shape in (whole, *shapes)}
        if len(other_dims) == 1 and sum(shape[dim] for shape in shapes) == whole[dim]:
            return dim
    return None


def _join_edit(load: Load, match: _Match, certain: bool) -> Edit:
    """The whole is the target's."""
    keys = [match.whole.key, *(_as_saved(load, part) for part in match.parts)]
    step = Step(Join(match.dim, match.transposed, match.parts[0].numbers), keys)
    reason = _reason(match, "target", "checkpoint")
    return _edit(match, [match.whole.key], match.part_keys, reason, step if certain else None)


def _split_edit(load: Load, match: _Match, certain: bool) -> Edit:
    """The whole is the checkpoint's."""
    lengths = []
    for part in match.parts:
        if part.shape and match.dim is not None:
            lengths.append(part.shape[match.dim])
    keys = [load.source[match.whole.key], *(part.name for part in match.parts)]
    step = Step(Split(match.dim, match.transposed, match.parts[0].numbers, tuple(lengths)), keys)
    reason = _reason(match, "checkpoint", "target")
    return _edit(match, match.part_keys, [match.whole.key], reason, step if certain else None)


def _edit(match: _Match, made: list[str], used: list[str], reason: str, step: Step | None) -> Edit:
    code = "weights-stacked" if match.parts[0].numbers else "weights-fused"
    if step is None:
        return Edit(code, made, used, reason, _BY_HAND)
    return Edit(code, made, used, reason, _IN_ORDER if len(match.parts) > 1 else "", step)


def _reason(match: _Match, side_of_whole: str, side_of_parts: str) -> str:
    forms = []
    if len(match.parts) > 1:
        forms.append("fused")
    if match.parts[0].numbers:
        forms.append("stacked")
    key, shape = match.whole
    whole = f"{quoted(key)} ({shape_text(shape)})" if shape else quoted(key)
    parts = counted(len(match.part_keys), "part") + (", transposed" if match.transposed else "")
    return (
        f"The {side_of_whole} has {whole} {' and '.join(forms)}, where the {side_of_parts} has "
        f"{parts}: {some(match.part_keys, 3)}."
    )


def _as_saved(load: Load, part: _Part) -> str | Series:
    """A part as the checkpoint names it, before any rename that was given."""
    saved = [load.source[key] for key in part.keys]
    if not part.numbers:
        return saved[0]
    for number in re.finditer(rf"(?<![0-9]){part.numbers[0]}(?![0-9])", saved[0]):
        series = Series(saved[0][: number.start()], saved[0][number.end() :])
        if part._replace(name=series).keys == saved:
            return series
    return part.name
