"""Saved keys that nothing reads. To skip a whole branch is normal; to skip a part may not be."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

from dcp_inspect.findings import Finding
from dcp_inspect.keys import optimizer_keys
from dcp_inspect.keys.matching import ancestors
from dcp_inspect.keys.roles import tensor_roles
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import Load
from dcp_inspect.preflight.unmatched.ranks import names_a_rank
from dcp_inspect.wording import byte_size, counted, some

_Place = Literal["in an empty dict", "in a loaded branch", "in a skipped branch"]


def review_unread(load: Load, keys: Sequence[str]) -> Iterator[Finding]:
    if not keys:
        return
    for (place, _), alike in _by_place(load, keys).items():
        if place == "in a skipped branch":
            yield _skipped(load, alike)
        else:
            yield _dropped(load, alike, place)


def _top(key: str) -> str:
    return key.partition(".")[0]


def _by_place(load: Load, keys: Sequence[str]) -> dict[tuple[_Place, str], list[str]]:
    """Inside a loaded branch, also by the kind of entry, so that a finding names each kind."""
    roles = tensor_roles(load.index)
    loads_model = any(roles.get(load.source[key]) == "model" for key in load.matched)
    loaded_tops = {_top(key) for key in load.matched if "." in key}
    skipped_optimizers = optimizer_keys.prefixes(keys) - optimizer_keys.prefixes(load.matched)
    skipped_state = optimizer_keys.state_keys(keys, skipped_optimizers)
    empty_dicts = set(load.target.empty_dicts)

    groups: dict[tuple[_Place, str], list[str]] = defaultdict(list)
    for key in keys:
        is_model = roles.get(load.source[key]) == "model" or key.endswith("_extra_state")
        is_skipped = key in skipped_state or optimizer_keys.group_prefix(key) in skipped_optimizers
        if not empty_dicts.isdisjoint(ancestors(key)):
            groups["in an empty dict", ""].append(key)
        elif is_skipped or names_a_rank(key):
            groups["in a skipped branch", ""].append(key)
        elif is_model and loads_model:
            groups["in a loaded branch", ""].append(key)
        elif "." in key and _top(key) in loaded_tops:
            kind = re.sub(r"\d+", "", key.rpartition(".")[2])
            groups["in a loaded branch", kind].append(key)
        else:
            groups["in a skipped branch", ""].append(key)
    return groups


def _amount(load: Load, keys: Sequence[str]) -> str:
    return f"{counted(len(keys), 'saved key')} ({byte_size(sum(map(load.nbytes, keys)))})"


def _skipped(load: Load, keys: Sequence[str]) -> Finding:
    branches = sorted(set(map(_top, keys)))
    message = f"The target does not ask for {_amount(load, keys)}, in {some(branches)}."
    return CODES.finding("keys-skipped", message, "")


def _dropped(load: Load, keys: Sequence[str], place: _Place) -> Finding:
    where = "inside a branch that is loaded"
    fix = "To restore them, give the target an entry for each."
    if place == "in an empty dict":
        where = "where the target has an empty dict"
    elif keys[0].endswith(".initial_lr"):
        fix = (
            "Create the learning rate scheduler before the load. It adds that entry, and needs it."
        )
    subject = "This rank will not" if (load.target.world_size or 1) > 1 else "Nothing will"
    message = f"{subject} read {_amount(load, keys)} {where}: {some(keys)}."
    return CODES.finding("keys-unread", message, fix, keys[0])
