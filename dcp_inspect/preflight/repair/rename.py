"""Search for the rename that repairs a load, and tell it as a few rules."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping

from dcp_inspect.display.page import MAX_ROWS, Page, Paged, Table
from dcp_inspect.keys.matching import Matches
from dcp_inspect.keys.optimizer_keys import recorded_names
from dcp_inspect.keys.renaming import KeySet, rules, search
from dcp_inspect.preflight.load import Load, Target, Wanted
from dcp_inspect.preflight.repair.adapters import rename_candidates
from dcp_inspect.wording import counted


def find_rename(load: Load, apart: Container[str] = ()) -> Matches:
    """Which flattening torch uses depends on the rename, so both may have to be tried.

    The keys in `apart` take no part, on either side.
    """
    if not load.missing or not load.unread:
        return Matches()
    names = {prefix: recorded_names(groups) for prefix, groups in load.groups.items()}
    saved = KeySet(
        {key: load.shape(key) for key in rename_candidates(load) if key not in apart}, names
    )
    found = _search(saved, load.wanted, load.target, apart)
    left = [key for key in load.after(found.rename).missing if key not in apart]
    if load.wanted is load.target.entries and any(
        key not in load.target.old_entries for key in left
    ):
        old = _search(saved, load.target.old_entries, load.target, apart)
        repaired = load.after(old.rename)
        if repaired.wanted is load.target.old_entries and not any(
            repaired.wanted[key].shape is None and key not in load.wanted
            for key in repaired.missing
        ):
            return old
    return found


def _search(
    saved: KeySet, entries: Mapping[str, Wanted], target: Target, apart: Container[str]
) -> Matches:
    names = {
        prefix: target.live_names(prefix) | recorded_names(groups)
        for prefix, groups in target.groups.items()
    }
    wanted = KeySet({key: entry.shape for key, entry in entries.items() if key not in apart}, names)
    return search(saved, wanted)


class KeyRename(Paged, Mapping[str, str]):
    """The checkpoint's keys to the target's, for the keys that change. It shows as a few rules."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self._names, self._rules = names, rules(names)

    def __getitem__(self, key: str) -> str:
        return self._names[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @property
    def rules(self) -> tuple[str, ...]:
        """The changes in words, commonest first."""
        return tuple(rule.change for rule in self._rules)

    def _table(self, title: str) -> list[Table]:
        rows = [(r.change, r.keys, f"{r.saved} → {r.target}") for r in self._rules[:MAX_ROWS]]
        omitted = len(self._rules) - len(rows)
        return [Table(title, ("rule", "keys", "example"), rows, omitted)] if rows else []

    def _page(self) -> Page:
        return Page(f"Rename of {counted(len(self), 'key')}", parts=self._table(""))
