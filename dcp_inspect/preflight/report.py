"""The result of `Checkpoint.preflight`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch.distributed.checkpoint import DefaultLoadPlanner

from dcp_inspect.display.frames import TEXT, rows_frame
from dcp_inspect.display.page import MAX_ROWS, Page, Paged, Table
from dcp_inspect.display.report import Report, abridged_page
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.index import Index
from dcp_inspect.keys.selecting import Rename
from dcp_inspect.preflight.edits import Rule
from dcp_inspect.preflight.predict import Prediction, predict
from dcp_inspect.preflight.renaming import RenamingPlanner
from dcp_inspect.preflight.target import describe_target
from dcp_inspect.storage.store import Store
from dcp_inspect.wording import counted

if TYPE_CHECKING:
    import pandas as pd

_KEYS = {
    "key": TEXT,
    "status": TEXT,
    "loads": "bool",
    "nbytes": "int64",
    "saved_key": TEXT,
    "saved_shape": "object",
    "target_shape": "object",
    "saved_dtype": TEXT,
    "target_dtype": TEXT,
}


class KeyRename(Paged, Mapping[str, str]):
    """The checkpoint's keys to the target's, for the keys that change. It shows as a few rules."""

    def __init__(self, names: Mapping[str, str], rules: tuple[Rule, ...]) -> None:
        self._names, self._rules = names, rules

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


class PreflightReport(Report):
    """What `dcp.load` would do with a target."""

    def __init__(self, prediction: Prediction) -> None:
        super().__init__(prediction.outcome)
        self._rows = prediction.rows
        self._rename = KeyRename(prediction.rename, prediction.rules)

    @property
    def keys(self) -> pd.DataFrame:
        """A row for each key on either side, with status ok, missing, unread, shape or dtype."""
        return rows_frame(_KEYS, self._rows)

    @property
    def rename(self) -> KeyRename:
        """What repairs the names, for `RenamingPlanner` or `export`. It includes a given rename."""
        return self._rename

    def to_dict(self) -> dict[str, Any]:
        keys = [row._asdict() for row in self._rows]
        return {**super().to_dict(), "keys": keys, "rename": dict(self._rename)}

    def _page(self) -> Page:
        renamed = set(self._rename.values())
        return abridged_page(
            self._outcome,
            self._rename._table("Rename"),
            lambda finding: finding.code == "key-missing" and finding.key in renamed,
        )


def preflight(
    store: Store,
    index: Index,
    state_dict: Any,
    *,
    rename: Rename = None,
    planner: DefaultLoadPlanner | None = None,
) -> PreflightReport:
    planner = DefaultLoadPlanner() if planner is None else planner
    if not isinstance(planner, DefaultLoadPlanner):
        raise UsageError(
            f"`planner` takes a DefaultLoadPlanner or a subclass, not {type(planner).__name__}."
        )
    if isinstance(planner, RenamingPlanner):
        if rename is not None:
            raise UsageError("Pass either `rename` or a RenamingPlanner, not both.")
        rename = planner.rename
    prediction = predict(store, index, describe_target(state_dict, planner), rename)
    if type(planner) not in (DefaultLoadPlanner, RenamingPlanner):
        outcome = prediction.outcome
        unknown = (*outcome.not_checked, f"what {type(planner).__name__} overrides")
        prediction = replace(prediction, outcome=replace(outcome, not_checked=unknown))
    return PreflightReport(prediction)
