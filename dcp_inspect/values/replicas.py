"""The one policy for an item that several ranks stored.

A damaged copy is passed over. The intact ones must hold the same values, however each lays them
out; if they do not, the key has no one value, and `rank=` has to choose.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from dcp_inspect.errors import DamageError, NoOneValueError
from dcp_inspect.formats.index import Item
from dcp_inspect.values.reading import Reading, StoredItem
from dcp_inspect.wording import quoted, rank_list, some


class Copy(Protocol):
    @property
    def stored(self) -> StoredItem: ...

    def claim(self, reading: Reading) -> Hashable | None:
        """Cheap and unverified. Copies that claim alike were equal when they were written."""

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
            raise copies_differ([copy.stored.item for group in self.groups for copy in group])
        return self.groups[0][0]


def judge(copies: Sequence[AnyCopy], reading: Reading) -> Agreement[AnyCopy]:
    groups: dict[Hashable, list[AnyCopy]] = {}
    proven: dict[Hashable, Hashable] = {}
    damaged = []
    for copy in copies:
        try:
            claim = copy.claim(reading)
            if claim is None or claim not in proven:
                proven[claim] = copy.fingerprint(reading)
            groups.setdefault(proven[claim], []).append(copy)
        except DamageError as error:
            damaged.append((copy, error.with_traceback(None)))
    return Agreement(list(groups.values()), damaged)


def preferred(copies: Sequence[Item], rank: int | None) -> tuple[Item, ...]:
    """The copies that count: that rank's own, if it stored one."""
    chosen = [copy for copy in copies if rank is not None and copy.rank == rank]
    return tuple(dict.fromkeys(chosen or copies))


def copies_differ(copies: Sequence[Item]) -> NoOneValueError:
    ranks = [copy.rank for copy in copies if copy.rank is not None]
    holders = rank_list(ranks) if ranks else some([copy.file for copy in copies])
    cure = "Pass rank= to read one rank's." if ranks else "Open one of these files."
    return NoOneValueError(
        f"{quoted(copies[0].key)} has no one value: {holders} each stored it, and the copies "
        f"differ. {cure}"
    )
