"""The one policy for an item that several ranks stored.

A damaged copy is passed over. The intact ones must hold the same values, however each lays them
out; if they do not, the key has no one value, and `rank=` has to choose. `Replicated`,
`StoredObject` and the deep check ask `judge`. compare/copies.py measures copies that differ.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Generic, Protocol, TypeVar

from dcp_inspect import mention
from dcp_inspect.errors import DamageError, NoOneValueError
from dcp_inspect.formats.index import Item
from dcp_inspect.values.reading import Reading, StoredItem
from dcp_inspect.wording import quoted, rank_list, some


class Copy(Protocol):
    @property
    def stored(self) -> StoredItem: ...

    def claim(self, reading: Reading) -> Hashable | None:
        """Its recorded checksums, unverified. Copies with one claim were written equal."""

    def fingerprint(self, reading: Reading) -> Hashable:
        """Equal for equal values. It verifies the copy, and raises for damage."""


AnyCopy = TypeVar("AnyCopy", bound=Copy)


@dataclass(frozen=True)
class Agreement(Generic[AnyCopy]):
    """Each group holds one value. Its first copy is intact; the rest may only claim to be."""

    groups: list[list[AnyCopy]]
    damaged: list[tuple[AnyCopy, DamageError]]

    @property
    def copies_differ(self) -> bool:
        return len(self.groups) > 1

    def the_one(self) -> AnyCopy:
        """An intact copy that stands for all. Raises if there is none."""
        if not self.groups:
            raise self.damaged[0][1]
        if self.copies_differ:
            raise _no_one_value([copy.stored.item for copy in chain(*self.groups)])
        return self.groups[0][0]


def judge(copies: Sequence[AnyCopy], reading: Reading) -> Agreement[AnyCopy]:
    """Group copies by their values. Of those with one claim, only one has to be read."""
    groups: dict[Hashable, list[AnyCopy]] = {}
    fingerprints: dict[Hashable, Hashable] = {}  # by claim
    damaged = []
    for copy in copies:
        try:
            claim = copy.claim(reading)
            if claim is None or claim not in fingerprints:
                fingerprints[claim] = copy.fingerprint(reading)
            groups.setdefault(fingerprints[claim], []).append(copy)
        except DamageError as error:
            damaged.append((copy, error.with_traceback(None)))
    return Agreement(list(groups.values()), damaged)


def preferred(copies: Sequence[Item], rank: int | None) -> tuple[Item, ...]:
    """The copies that count: that rank's own, if it stored one."""
    chosen = [copy for copy in copies if rank is not None and copy.rank == rank]
    return tuple(dict.fromkeys(chosen or copies))


def _no_one_value(copies: Sequence[Item]) -> NoOneValueError:
    ranks = [copy.rank for copy in copies if copy.rank is not None]
    holders = rank_list(ranks) if ranks else some([copy.file for copy in copies])
    cure = "Open one of these files."
    if ranks:
        cure = f"Use {mention.option('rank', of='read')} to read one rank's."
    return NoOneValueError(
        f"{quoted(copies[0].key)} has no one value: {holders} each stored it, and the copies "
        f"differ. {cure}"
    )
