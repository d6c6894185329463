"""Which of a step's checkpoints each key of the state is loaded from.

Most steps are one checkpoint, whose keys are the state's. In a step of several, one that is named
like an entry of the state, as `optimizer.pt` or `model/` is, may also hold just that entry.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from dcp_inspect.errors import UsageError
from dcp_inspect.holdings.leaves import leaves
from dcp_inspect.keys.roles import role_of_name
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import quoted, some

_NUMBER_AND_EXTENSION = re.compile(r"([-_][#0-9]+)?(\.\w+)?$")
_SAME_NAME, _SAME_ROLE = 2, 1


class SavedKey(NamedTuple):
    part: str
    key: str


def saved_keys(readers: Mapping[str, Reader], values: Mapping[str, Any]) -> dict[str, SavedKey]:
    """What the step holds, under the flat keys by which the state could ask for it."""
    if len(readers) == 1:
        ((part, reader),) = readers.items()
        return {key: SavedKey(part, key) for key in reader.index.keys}
    wanted = {leaf.key for leaf in leaves(values)}
    offers: dict[str, list[tuple[tuple[int, int], SavedKey]]] = {}
    for part, reader in readers.items():
        entries = _entries_named_like(part, list(map(str, values)))
        keys = {key: key for key in reader.index.keys}
        for entry in entries:
            keys |= {f"{entry}.{key}": key for key in reader.index.keys}
        coverage = len(wanted & keys.keys())
        for name, key in keys.items():
            likeness = entries.get(name.partition(".")[0], 0)
            offers.setdefault(name, []).append(((likeness, coverage), SavedKey(part, key)))

    chosen = {}
    for name, candidates in offers.items():
        best_fit, chosen[name] = max(candidates)
        rivals = [saved.part for fit, saved in candidates if fit == best_fit]
        if len(rivals) > 1 and name in wanted:
            raise UsageError(
                f"{quoted(name)} is saved in several parts of the step: {some(rivals)}. Put it "
                "under an entry of the state that has the name of the part to load."
            )
    return chosen


def _entries_named_like(part: str, entries: list[str]) -> dict[str, int]:
    """With how alike they are. A checkpoint in the step's own folder counts as the model."""
    name = _NUMBER_AND_EXTENSION.sub("", part.rpartition("/")[2], count=1)
    if name in entries:
        return {name: _SAME_NAME}
    role = role_of_name(name) if name else "model"
    alike = [entry for entry in entries if role_of_name(entry) == role]
    if role in ("model", "optimizer") and len(alike) == 1:
        return {alike[0]: _SAME_ROLE}
    return {}
