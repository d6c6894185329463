"""The rename that repairs a load: `search.py` looks for it, and the report shows it as rules."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping

from dcp_inspect.display.page import MAX_ROWS, Page, Paged, Table
from dcp_inspect.holdings.record import Holding
from dcp_inspect.keys.matching import Matches
from dcp_inspect.keys.optimizer_keys import recorded_names
from dcp_inspect.keys.renaming import KeySet, rules, search
from dcp_inspect.preflight.load import Load
from dcp_inspect.preflight.repair.adapters import rename_candidates
from dcp_inspect.preflight.target.record import Target
from dcp_inspect.wording import counted


def find_rename(load: Load, excluded: Container[str] = ()) -> Matches:
    """The keys in `excluded` take no part, on either side."""
    if not load.missing or not load.unread:
        return Matches()
    names = {prefix: recorded_names(groups) for prefix, groups in load.groups.items()}
    shapes = {key: load.shape(key) for key in rename_candidates(load) if key not in excluded}
    saved = KeySet(shapes, names)
    found = _search(saved, load.wanted, load.target, excluded)

    # Which flattening torch uses depends on the rename, so the old one may have to be tried too.
    target = load.target
    still_missing = [key for key in load.after(found.rename).missing if key not in excluded]
    if load.wanted is not target.entries or all(key in target.old_entries for key in still_missing):
        return found
    found_for_old = _search(saved, target.old_entries, target, excluded)
    repaired = load.after(found_for_old.rename)
    if repaired.wanted is not target.old_entries:
        return found
    for key in repaired.missing:
        is_whole_dict = repaired.wanted[key].shape is None and key not in load.wanted
        if is_whole_dict:
            return found
    return found_for_old


def _search(
    saved: KeySet, entries: Mapping[str, Holding], target: Target, excluded: Container[str]
) -> Matches:
    names = {}
    for prefix, groups in target.groups.items():
        names[prefix] = target.live_names(prefix) | recorded_names(groups)
    shapes = {key: entry.shape for key, entry in entries.items() if key not in excluded}
    return search(saved, KeySet(shapes, names))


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
        shown = self._rules[:MAX_ROWS]
        rows = [(rule.change, rule.keys, f"{rule.saved} → {rule.target}") for rule in shown]
        omitted = len(self._rules) - len(rows)
        return [Table(title, ("rule", "keys", "example"), rows, omitted)] if rows else []

    def _page(self) -> Page:
        return Page(f"Rename of {counted(len(self), 'key')}", parts=self._table(""))
