"""Pair the keys that only the checkpoint has with those that only the target has.

`renaming.py` calls `match`, for preflight and for diff. Keys that differ only in wrappers pair
first. The others pair by the parts that they share, best first. Where several are equally good,
the change that explains more keys wins, or else none does.

The work is linear in the keys: names are split into groups by what they have in common, and only
within a small group is each compared with each.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property, lru_cache
from itertools import groupby, product
from typing import NamedTuple

from dcp_inspect.keys.folding import masked_parts
from dcp_inspect.keys.selecting import unwrapped

Shape = tuple[int, ...]
Parts = tuple[str, ...]
"""A key, split at its dots."""

# A group is split until comparing all of its pairs costs this much for each key.
_PAIRS_PER_KEY = 4
_MOST_PARTS = 64
_DIGITS = re.compile(r"\d+")


def ancestors(key: str) -> Iterator[str]:
    """'a.b' and 'a', for 'a.b.c'."""
    parent = key.rpartition(".")[0]
    while parent:
        yield parent
        parent = parent.rpartition(".")[0]


def endings(keys: Iterable[str]) -> set[Parts]:
    """Whatever these keys could be called from inside one of their modules."""
    found: set[Parts] = set()
    for parts in map(unwrapped, keys):
        found.update(parts[start:] for start in range(len(parts)))
    return found


def roots(old: Parts, new: Parts) -> tuple[Parts, Parts]:
    """What is left of two keys without their common ending."""
    shared, most = 0, min(len(old), len(new))
    while shared < most and old[-1 - shared] == new[-1 - shared]:
        shared += 1
    return old[: len(old) - shared], new[: len(new) - shared]


class Change(NamedTuple):
    """A run of a key's parts that is replaced, removed (`new` is empty) or inserted."""

    old: Parts
    new: Parts

    @property
    def replaces(self) -> bool:
        return bool(self.old and self.new)


def changes(old: Parts, new: Parts) -> tuple[Change, ...]:
    """From one key to another. Numbers are masked, so that all layers give the same changes."""
    old, new = roots(old, new)
    return _masked_changes(masked_parts(old), masked_parts(new))


@lru_cache(maxsize=4096)
def _masked_changes(old: Parts, new: Parts) -> tuple[Change, ...]:
    found = []
    opcodes = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    for tag, old_start, old_end, new_start, new_end in opcodes:
        if tag != "equal":
            found.append(Change(old[old_start:old_end], new[new_start:new_end]))
    return tuple(found)


@dataclass(frozen=True, eq=False)
class Name:
    """A key as it is compared. `parts` has no wrappers. Only names of one `kind` can pair."""

    key: str
    parts: Parts
    kind: str
    shape: Shape | None

    @cached_property
    def numbers(self) -> Parts:
        return tuple(filter(str.isdecimal, self.parts))

    @cached_property
    def part_set(self) -> frozenset[str]:
        """A part that repeats gets a dot for each repeat, so that it counts each time."""
        distinct = frozenset(self.parts)
        if len(distinct) == len(self.parts):
            return distinct
        marked = []
        for place, part in enumerate(self.parts):
            marked.append(part + "." * self.parts[:place].count(part))
        return frozenset(marked)


class NamePair(NamedTuple):
    saved: Name
    wanted: Name

    @property
    def fits(self) -> bool:
        return self.saved.shape == self.wanted.shape

    @property
    def changes(self) -> tuple[Change, ...]:
        return changes(self.saved.parts, self.wanted.parts)


@dataclass(frozen=True)
class Matches:
    rename: dict[str, str] = field(default_factory=dict)
    # By target key: the saved keys that fit it equally well, or as well as they fit another.
    ties: dict[str, list[str]] = field(default_factory=dict)
    # By target key: the saved key that it would be renamed from, but for its shape.
    misfits: dict[str, str] = field(default_factory=dict)

    def without(self, keys: Set[str]) -> Matches:
        """All but the pairs that have one of these keys, on either side."""
        if not keys:
            return self
        return Matches(
            dict(pair for pair in self.rename.items() if keys.isdisjoint(pair)),
            {key: saved for key, saved in self.ties.items() if keys.isdisjoint((key, *saved))},
            dict(pair for pair in self.misfits.items() if keys.isdisjoint(pair)),
        )


def match(saved: Mapping[str, Name], wanted: Mapping[str, Name]) -> Matches:
    """Both sides have all their keys, since those that match already are evidence too."""
    unread, missing = _only_in(saved, wanted), _only_in(wanted, saved)
    pairing = _Pairing()
    for group in _groups(unread, missing, lambda name: (name.kind, name.parts)):
        if _is_small(*group):
            pairing.compare_all(*group, _wrapper_score)
    unread, missing = pairing.free(unread), pairing.free(missing)
    for group in _groups(unread, missing, lambda name: (name.kind, name.parts[-1])):
        pairing.pair_by_endings(*group, depth=2)

    pairs, ties = _break_ties(pairing.pairs, pairing.ties)
    fitting = _without_coincidences([pair for pair in pairs if pair.fits], saved, wanted)
    candidates = defaultdict(list)
    for pair in ties:
        candidates[pair.wanted.key].append(pair.saved.key)
    rename = {pair.saved.key: pair.wanted.key for pair in fitting}
    return Matches(rename, dict(candidates), _misfits(pairs, fitting))


def _only_in(side: Mapping[str, Name], other: Mapping[str, Name]) -> list[Name]:
    names = [name for key, name in side.items() if key not in other]
    return [name for name in names if len(name.parts) <= _MOST_PARTS]


def _misfits(pairs: Sequence[NamePair], fitting: Sequence[NamePair]) -> dict[str, str]:
    """Without equal shapes as evidence, a pair must change its name as a fitting one does."""
    misfits = [pair for pair in pairs if not pair.fits]
    if not misfits:
        return {}
    known = {(), *(pair.changes for pair in fitting)}
    return {pair.wanted.key: pair.saved.key for pair in misfits if pair.changes in known}


def _groups(
    saved: Iterable[Name], wanted: Iterable[Name], label: Callable[[Name], Hashable]
) -> list[tuple[list[Name], list[Name]]]:
    """The names of both sides, for each label that both have."""
    groups: dict[Hashable, tuple[list[Name], list[Name]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((saved, wanted)):
        for name in names:
            groups[label(name)][side].append(name)
    return [(old, new) for old, new in groups.values() if old and new]


def _is_small(saved: Sequence[Name], wanted: Sequence[Name]) -> bool:
    return len(saved) * len(wanted) <= _PAIRS_PER_KEY * (len(saved) + len(wanted))


def _wrapper_score(pair: NamePair) -> tuple[int, int]:
    return pair.fits, len(set(pair.saved.key.split(".")) & set(pair.wanted.key.split(".")))


def _shared_score(pair: NamePair) -> tuple[int, int]:
    return len(pair.saved.part_set & pair.wanted.part_set), pair.fits


def _keeps_numbers(pair: NamePair) -> bool:
    """Layer 3 is never layer 4. A list around the whole may add a number."""
    fewer, more = sorted((pair.saved.numbers, pair.wanted.numbers), key=len)
    return more[len(more) - len(fewer) :] == fewer


def _is_renumbered(pair: NamePair) -> bool:
    """As from `rank_0` to `rank_1`, or from `conv1` to `conv2`."""
    old, new = pair.saved.part_set, pair.wanted.part_set
    stems = {_DIGITS.sub("", part) for part in old - new}
    return any(_DIGITS.sub("", part) in stems for part in new - old)


def _all_parts(names: Iterable[Name]) -> set[str]:
    return set().union(*(name.part_set for name in names))


@dataclass
class _Pairing:
    """The pairs and ties so far. A name is taken once it is in either, or is ruled out."""

    pairs: list[NamePair] = field(default_factory=list)
    ties: list[NamePair] = field(default_factory=list)
    taken: set[Name] = field(default_factory=set)

    def free(self, names: Iterable[Name]) -> list[Name]:
        return [name for name in names if name not in self.taken]

    def pair_by_endings(self, saved: list[Name], wanted: list[Name], depth: int) -> None:
        """These names share their last `depth - 1` parts. Those that share more go first."""
        if not _is_small(saved, wanted):
            long_saved = [name for name in saved if len(name.parts) >= depth]
            long_wanted = [name for name in wanted if len(name.parts) >= depth]
            for group in _groups(long_saved, long_wanted, lambda name: name.parts[-depth]):
                self.pair_by_endings(*group, depth=depth + 1)
        saved, wanted = self.free(saved), self.free(wanted)
        if saved and wanted:
            common = _all_parts(saved) & _all_parts(wanted)
            labels: list[Callable[[Name], Hashable]] = [
                lambda name: name.numbers,
                lambda name: name.part_set & common,
                lambda name: name.shape,
            ]
            self._pair_by_labels(saved, wanted, labels)

    def _pair_by_labels(
        self, saved: list[Name], wanted: list[Name], labels: Sequence[Callable[[Name], Hashable]]
    ) -> None:
        """Split by each label in turn, until the group is small. One that stays large is left."""
        for position, label in enumerate(labels):
            if _is_small(saved, wanted):
                break
            for group in _groups(saved, wanted, label):
                self._pair_by_labels(*group, labels[position + 1 :])
            saved, wanted = self.free(saved), self.free(wanted)
        if _is_small(saved, wanted):
            self.compare_all(saved, wanted, _shared_score)

    def compare_all(
        self, saved: list[Name], wanted: list[Name], score: Callable[[NamePair], tuple[int, int]]
    ) -> None:
        pairs = [NamePair(old, new) for old, new in product(saved, wanted)]
        if len(pairs) == 1:  # as most are, and scoring takes time
            self._settle(pairs)
            return
        for _, equally_good in groupby(sorted(pairs, key=score, reverse=True), score):
            self._settle(equally_good)

    def _settle(self, equally_good: Iterable[NamePair]) -> None:
        possible, ruled_out = [], set[Name]()
        for pair in equally_good:
            if not self.taken.isdisjoint(pair) or not _keeps_numbers(pair):
                continue
            if not _is_renumbered(pair):
                possible.append(pair)
            elif pair.fits:
                # `conv1` is not `conv2`. It must not then fall to a worse match, such as `bn2`.
                ruled_out.update(pair)
        self.taken |= ruled_out
        possible = [pair for pair in possible if ruled_out.isdisjoint(pair)]
        uses: dict[Name, int] = defaultdict(int)
        for pair in possible:
            uses[pair.saved] += 1
            uses[pair.wanted] += 1
        for pair in possible:
            if uses[pair.saved] == uses[pair.wanted] == 1:
                self.pairs.append(pair)
            elif pair.fits:
                self.ties.append(pair)
        self.taken.update(uses)


def _break_ties(
    pairs: list[NamePair], ties: list[NamePair]
) -> tuple[list[NamePair], list[NamePair]]:
    """A tie goes to the changes that more keys undergo. Returns the pairs, and the ties left."""
    if not ties:
        return pairs, ties
    changes_of = {pair: pair.changes for pair in (*pairs, *ties)}
    support = Counter(changes_of[pair] for pair in changes_of if pair.fits)
    offers = defaultdict(list)
    for pair in ties:
        for name in pair:
            offers[name].append(support[changes_of[pair]])
    clear_best = {}
    for name, counts in offers.items():
        if counts.count(max(counts)) == 1:
            clear_best[name] = max(counts)

    winners, settled = [], set[Name]()
    for pair in ties:
        if clear_best.get(pair.saved) == clear_best.get(pair.wanted) == support[changes_of[pair]]:
            winners.append(pair)
            settled.update(pair)
    left = [pair for pair in ties if settled.isdisjoint(pair)]
    # Half of the model and half of its average would be worse than neither.
    contested = {changes_of[pair] for pair in left} - {()}
    return [pair for pair in (*pairs, *winners) if changes_of[pair] not in contested], left


class _Tree:
    """One side's keys under each prefix, and how many of them have a match."""

    def __init__(self, names: Iterable[Name], explained: set[str]) -> None:
        self._below: dict[Parts, list[Parts]] = defaultdict(list)
        self._explained: dict[Parts, int] = defaultdict(int)
        for name in names:
            is_explained = name.key in explained
            for length in range(min(len(name.parts), _MOST_PARTS)):
                prefix = name.parts[:length]
                self._below[prefix].append(name.parts)
                if is_explained:
                    self._explained[prefix] += 1
        self._all = set(self._below[()])

    def is_mostly_explained(self, root: Parts) -> bool:
        prefixes = [root]
        # A lone weight and bias match by chance, so their neighbours must be explained too.
        if len(root) > 1 and len(self._below[root]) <= 2:
            prefixes.append(root[:-1])
        return all(2 * self._explained[prefix] > len(self._below[prefix]) for prefix in prefixes)

    def has_twins(self, first: Parts, second: Parts) -> bool:
        """Whether both prefixes lead to the same keys, as `model` and `ema` do."""
        small, large = sorted((first, second), key=lambda root: len(self._below[root]))
        keys = self._below[small]
        twins = [parts for parts in keys if large + parts[len(small) :] in self._all]
        return 2 * len(twins) > len(keys)


def _without_coincidences(
    pairs: list[NamePair], saved: Mapping[str, Name], wanted: Mapping[str, Name]
) -> list[NamePair]:
    """A name changes together with its subtree, and not into its own twin."""
    if all(old.parts == new.parts for old, new in pairs):
        return pairs
    explained = saved.keys() & wanted.keys()
    for pair in pairs:
        explained.update((pair.saved.key, pair.wanted.key))
    saved_tree, wanted_tree = _Tree(saved.values(), explained), _Tree(wanted.values(), explained)

    def is_plausible(pair: NamePair, old: Parts, new: Parts) -> bool:
        if saved_tree.has_twins(old, new) or wanted_tree.has_twins(old, new):
            return False
        sides = (saved_tree.is_mostly_explained(old), wanted_tree.is_mostly_explained(new))
        # The bolder the change, the more evidence it needs.
        if pair.saved.numbers != pair.wanted.numbers:
            return all(sides)
        if any(change.replaces for change in pair.changes):
            return any(sides)
        return True

    verdicts: dict[tuple[Parts, Parts], bool] = {((), ()): True}
    kept = []
    for pair in pairs:
        both_roots = roots(pair.saved.parts, pair.wanted.parts)
        if both_roots not in verdicts:
            verdicts[both_roots] = is_plausible(pair, *both_roots)
        if verdicts[both_roots]:
            kept.append(pair)
    return kept
