"""Whether a step fits the state, going by keys. Preflight explains it if it does not.

Each rank says how its own state fits. Only the leader can tell what no rank loads, since the
stages of a pipeline each have their own keys.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from dcp_inspect.keys import optimizer_keys
from dcp_inspect.training.resuming.parts import SavedKey
from dcp_inspect.training.resuming.target import Target
from dcp_inspect.training.resuming.views import OpenPart
from dcp_inspect.wording import counted, some


class Fit(NamedTuple):
    """Of one rank. `dropped` are those of the `unread` keys that lie in an entry of its state."""

    misfit: str | None
    unread: set[SavedKey]
    dropped: set[SavedKey]


class JointFit(NamedTuple):
    """Of all ranks. `rank` is the one that can explain the `misfit`."""

    misfit: str | None = None
    rank: int = 0
    warning: str | None = None


def fit_of(wanted: Collection[str], saved: Mapping[str, SavedKey], target: Target) -> Fit:
    """`wanted` are the state's flat keys."""
    missing = [name for name in wanted if name not in saved and not target.is_excluded(name)]
    if missing:
        return Fit(f"It lacks {counted(len(missing), 'key')}: {some(missing)}.", set(), set())
    loaded = {saved[name] for name in wanted if name in saved}
    entries = set(map(str, target.state))
    fit = Fit(None, set(), set())
    for name, key in saved.items():
        if key not in loaded:
            fit.unread.add(key)
            if name.partition(".")[0] in entries and not target.is_excluded(name):
                fit.dropped.add(key)
    return fit


def joint_fit(fits: Sequence[Fit], parts: Mapping[str, OpenPart]) -> JointFit:
    for rank, fit in enumerate(fits):
        if fit.misfit is not None:
            return JointFit(fit.misfit, rank)
    unread = set.intersection(*(fit.unread for fit in fits))
    dropped = sorted(unread & set().union(*(fit.dropped for fit in fits)))
    if not dropped:
        return JointFit()
    for name, part in parts.items():
        loaded = [key for key in part.reader.index.keys if SavedKey(name, key) not in unread]
        moments = _moments_left_out([key for of, key in dropped if of == name], loaded)
        if moments:
            return JointFit(f"The optimizer has no state to load {some(moments, 3)} into.")
    keys = [saved.key for saved in dropped]
    warning = (
        f"The state has no place for {counted(len(keys), 'saved key')}, which "
        f"{'was' if len(keys) == 1 else 'were'} not loaded: {some(keys)}. If that is as it should "
        "be, name them in `exclude`."
    )
    return JointFit(warning=warning)


def _moments_left_out(dropped: list[str], loaded: list[str]) -> list[str]:
    """Of optimizers that would get their settings and none of their state, as a fresh one does."""
    optimizers = optimizer_keys.prefixes(loaded)
    filled = {state.prefix for state in optimizer_keys.state_keys(loaded, optimizers).values()}
    return list(optimizer_keys.state_keys(dropped, optimizers - filled))
