"""Pair the keys that only the checkpoint has with those that only the target has.

Keys that differ only in wrappers pair first. The others pair by the parts that they share, best
first. Where several are equally good, the edit that explains more keys wins, or else none does.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property, lru_cache
from itertools import groupby
from typing import NamedTuple

from dcp_inspect.keys.folding import masked_parts
from dcp_inspect.keys.selecting import unwrapped

Shape = tuple[int, ...]
Parts = tuple[str, ...]
Edits = tuple[tuple[Parts, Parts], ...]


def endings(keys: Iterable[str]) -> set[Parts]:
    """Whatever these keys could be called from inside one of their modules."""
    return {parts[start:] for parts in map(unwrapped, keys) for start in range(len(parts))}


def roots(old: Parts, new: Parts) -> tuple[Parts, Parts]:
    """What is left of two keys without their common ending."""
    shared, most = 0, min(len(old), len(new))
    while shared < most and old[-1 - shared] == new[-1 - shared]:
        shared += 1
    return old[: len(old) - shared], new[: len(new) - shared]


def edits(old: Parts, new: Parts) -> Edits:
    """The runs of parts that differ. Numbers are masked, so that all layers give the same edits."""
    old, new = roots(old, new)
    return _masked_edits(masked_parts(old), masked_parts(new))


@lru_cache(maxsize=4096)
def _masked_edits(old: Parts, new: Parts) -> Edits:
    steps = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return tuple((old[a:b], new[c:d]) for tag, a, b, c, d in steps if tag != "equal")


# A group is split until comparing all of its pairs costs this much for each key.
_PAIRS_PER_KEY = 4
_MOST_PARTS = 64
_DIGITS = re.compile(r"\d+")


@dataclass(frozen=True, eq=False)
class Name:
    """`parts` has no wrappers. Only names of one `kind` can pair."""

    key: str
    parts: Parts
    kind: str
    shape: Shape | None

    @cached_property
    def numbers(self) -> Parts:
        return tuple(filter(str.isdecimal, self.parts))

    @cached_property
    def bag(self) -> frozenset[str]:
        """The parts as a set in which repeats stay apart."""
        parts = self.parts
        if len(distinct := frozenset(parts)) == len(parts):
            return distinct
        return frozenset(part + "." * parts[:at].count(part) for at, part in enumerate(parts))


class NamePair(NamedTuple):
    saved: Name
    wanted: Name

    @property
    def fits(self) -> bool:
        return self.saved.shape == self.wanted.shape

    @property
    def edits(self) -> Edits:
        return edits(self.saved.parts, self.wanted.parts)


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
        rename, misfits = (
            {one: other for one, other in pairs.items() if one not in keys and other not in keys}
            for pairs in (self.rename, self.misfits)
        )
        ties = {k: saved for k, saved in self.ties.items() if keys.isdisjoint((k, *saved))}
        return Matches(rename, ties, misfits)


def match(saved: Mapping[str, Name], wanted: Mapping[str, Name]) -> Matches:
    search = _Pairing()
    unread, missing = (
        [name for key, name in own.items() if key not in other and len(name.parts) <= _MOST_PARTS]
        for own, other in ((saved, wanted), (wanted, saved))
    )
    for group in _groups(unread, missing, lambda name: (name.kind, name.parts)):
        if _is_small(*group):
            search.settle(*group, _wrapper_score)
    for group in _groups(search.free(unread), search.free(missing), _last_part):
        search.from_the_end(*group, depth=2)
    pairs, ties = _break_ties(search.pairs, search.ties)
    fitting = _plausible([pair for pair in pairs if pair.fits], saved, wanted)
    misfits = [pair for pair in pairs if not pair.fits]
    known = {(), *(pair.edits for pair in fitting if misfits)}
    rivals = defaultdict(list)
    for pair in ties:
        rivals[pair.wanted.key].append(pair.saved.key)
    return Matches(
        {pair.saved.key: pair.wanted.key for pair in fitting},
        dict(rivals),
        {p.wanted.key: p.saved.key for p in misfits if p.edits in known},
    )


def _last_part(name: Name) -> Hashable:
    return name.kind, name.parts[-1]


def _shape(name: Name) -> Hashable:
    return name.shape


def _groups(
    saved: Iterable[Name], wanted: Iterable[Name], label: Callable[[Name], Hashable]
) -> list[tuple[list[Name], list[Name]]]:
    """The names of both sides, for each label that both have."""
    groups: dict[Hashable, tuple[list[Name], list[Name]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((saved, wanted)):
        for name in names:
            groups[label(name)][side].append(name)
    return [group for group in groups.values() if all(group)]


def _is_small(saved: Sequence[Name], wanted: Sequence[Name]) -> bool:
    return len(saved) * len(wanted) <= _PAIRS_PER_KEY * (len(saved) + len(wanted))


def _wrapper_score(pair: NamePair) -> tuple[int, int]:
    return pair.fits, len(set(pair.saved.key.split(".")) & set(pair.wanted.key.split(".")))


def _shared_score(pair: NamePair) -> tuple[int, int]:
    return len(pair.saved.bag & pair.wanted.bag), pair.fits


def _keeps_numbers(pair: NamePair) -> bool:
    """Layer 3 is never layer 4. A list around the whole may add a number."""
    fewer, more = sorted((pair.saved.numbers, pair.wanted.numbers), key=len)
    return more[len(more) - len(fewer) :] == fewer


def _is_renumbered(pair: NamePair) -> bool:
    """As from `rank_0` to `rank_1`, or from `conv1` to `conv2`."""
    old, new = pair
    stems = {_DIGITS.sub("", part) for part in old.bag - new.bag}
    return any(_DIGITS.sub("", part) in stems for part in new.bag - old.bag)


@dataclass
class _Pairing:
    pairs: list[NamePair] = field(default_factory=list)
    ties: list[NamePair] = field(default_factory=list)
    taken: set[Name] = field(default_factory=set)

    def free(self, names: Iterable[Name]) -> list[Name]:
        return [name for name in names if name not in self.taken]

    def from_the_end(self, saved: list[Name], wanted: list[Name], depth: int) -> None:
        if not _is_small(saved, wanted):
            longer = ([n for n in side if len(n.parts) >= depth] for side in (saved, wanted))
            for group in _groups(next(longer), next(longer), lambda name: name.parts[-depth]):
                self.from_the_end(*group, depth=depth + 1)
        saved, wanted = self.free(saved), self.free(wanted)
        if saved and wanted:
            old, new = ({part for name in side for part in name.bag} for side in (saved, wanted))
            common = old & new
            labels = (lambda name: name.numbers, lambda name: name.bag & common, _shape)
            self._by_labels(saved, wanted, labels)

    def _by_labels(
        self, saved: list[Name], wanted: list[Name], labels: Sequence[Callable[[Name], Hashable]]
    ) -> None:
        """Split what has no longer ending in common by each label in turn, until it is small."""
        for at, label in enumerate(labels):
            saved, wanted = self.free(saved), self.free(wanted)
            if _is_small(saved, wanted):
                break
            for group in _groups(saved, wanted, label):
                self._by_labels(*group, labels[at + 1 :])
        saved, wanted = self.free(saved), self.free(wanted)
        if _is_small(saved, wanted):
            self.settle(saved, wanted, _shared_score)

    def settle(
        self, saved: list[Name], wanted: list[Name], score: Callable[[NamePair], tuple[int, int]]
    ) -> None:
        pairs = sorted(
            (NamePair(old, new) for old in saved for new in wanted), key=score, reverse=True
        )
        for _, equals in groupby(pairs, score):
            level = [p for p in equals if self.taken.isdisjoint(p) and _keeps_numbers(p)]
            # If `conv1` is not `conv2`, it is still less `bn2`, which that refusal would leave it.
            self.taken.update(*[p for p in level if p.fits and _is_renumbered(p)])
            level = [p for p in level if self.taken.isdisjoint(p) and not _is_renumbered(p)]
            uses = Counter(name for pair in level for name in pair)
            for pair in level:
                if uses[pair.saved] == uses[pair.wanted] == 1:
                    self.pairs.append(pair)
                elif pair.fits:
                    self.ties.append(pair)
            self.taken.update(uses)


def _break_ties(
    pairs: list[NamePair], ties: list[NamePair]
) -> tuple[list[NamePair], list[NamePair]]:
    if not ties:
        return pairs, ties
    rule = {pair: pair.edits for pair in (*pairs, *ties)}
    support = Counter(rule[pair] for pair in rule if pair.fits)
    offers = defaultdict(list)
    for pair in ties:
        for name in pair:
            offers[name].append(support[rule[pair]])
    best = {name: max(counts) for name, counts in offers.items() if counts.count(max(counts)) == 1}
    won = [p for p in ties if best.get(p.saved) == best.get(p.wanted) == support[rule[p]]]
    settled = {name for pair in won for name in pair}
    left = [pair for pair in ties if settled.isdisjoint(pair)]
    # Half of the model and half of its average would be worse than neither.
    contested = {rule[pair] for pair in left} - {()}
    return [pair for pair in (*pairs, *won) if rule[pair] not in contested], left


class _Tree:
    """One side's keys under each prefix."""

    def __init__(self, names: Iterable[Name], explained: set[str]) -> None:
        self._below: dict[Parts, list[Parts]] = defaultdict(list)
        self._explained: Counter[Parts] = Counter()
        for name in names:
            for length in range(min(len(name.parts), _MOST_PARTS)):
                self._below[name.parts[:length]].append(name.parts)
                self._explained[name.parts[:length]] += name.key in explained
        self._all = set(self._below[()])

    def mostly_explained(self, root: Parts) -> bool:
        """A lone weight and bias match by chance, so their neighbours must be explained too."""
        lone = len(root) > 1 and len(self._below[root]) <= 2
        parts = (root, root[:-1]) if lone else (root,)
        return all(2 * self._explained[part] > len(self._below[part]) for part in parts)

    def has_twins(self, first: Parts, second: Parts) -> bool:
        """Whether both prefixes lead to the same keys, as `model` and `ema` do."""
        small, large = sorted((first, second), key=lambda root: len(self._below[root]))
        twins = sum(large + parts[len(small) :] in self._all for parts in self._below[small])
        return 2 * twins > len(self._below[small])


def _plausible(
    pairs: list[NamePair], saved: Mapping[str, Name], wanted: Mapping[str, Name]
) -> list[NamePair]:
    """Leave out coincidences: a name changes with its subtree, and not into its own twin."""
    if all(old.parts == new.parts for old, new in pairs):
        return pairs
    explained = {name.key for pair in pairs for name in pair} | (saved.keys() & wanted.keys())
    trees = _Tree(saved.values(), explained), _Tree(wanted.values(), explained)
    verdicts: dict[tuple[Parts, Parts], bool] = {((), ()): True}

    def holds(pair: NamePair) -> bool:
        ends = roots(pair.saved.parts, pair.wanted.parts)
        if ends not in verdicts:
            agree = sum(map(_Tree.mostly_explained, trees, ends))
            replaces = any(old and new for old, new in pair.edits)
            needed = 2 if pair.saved.numbers != pair.wanted.numbers else replaces
            verdicts[ends] = agree >= needed and not any(tree.has_twins(*ends) for tree in trees)
        return verdicts[ends]

    return list(filter(holds, pairs))
