"""Account for every key that only one side has. `report.py` calls `review_unmatched`.

The repair, the optimizers and changed ranks each explain some keys. What they leave is reported
as plainly missing or unread.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dcp_inspect.findings import Finding
from dcp_inspect.keys.matching import ancestors
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import Load
from dcp_inspect.preflight.optimizers.review import review_optimizers
from dcp_inspect.preflight.repair.search import Repair
from dcp_inspect.preflight.unmatched.missing import review_missing
from dcp_inspect.preflight.unmatched.ranks import review_ranks
from dcp_inspect.preflight.unmatched.renamed import review_rename
from dcp_inspect.preflight.unmatched.unread import review_unread
from dcp_inspect.wording import some

_WHATEVER_THE_NAMES = ("optimizer-state-unread", "parameter-group-mismatch")
"""The findings that hold even if their keys have a counterpart."""


def review_unmatched(load: Load, repair: Repair, rules: Sequence[str]) -> Iterator[Finding]:
    """`rules` tells the repair's rename in words."""
    renamed = repair.renamed
    yield from review_rename(load, repair, rules)
    if not load.matched:
        yield _nothing_matches(load)
    yield from _review_flattening(load)

    paired = _keys_with_a_counterpart(repair)
    explained: set[str] = set()
    optimizers = review_optimizers(renamed, with_groups=not repair.regroups)
    for finding, keys in (*optimizers, *review_ranks(renamed)):
        if paired.isdisjoint(keys) or finding.code in _WHATEVER_THE_NAMES:
            yield finding
            explained.update(keys)
    unread = [key for key in renamed.unread if key not in explained and key not in paired]
    missing = [key for key in load.missing if key not in explained]
    yield from review_missing(load, repair, missing, unread)
    yield from review_unread(renamed, unread)


def _keys_with_a_counterpart(repair: Repair) -> set[str]:
    """On either side. They are not lost, whatever else they look like."""
    matches = repair.matches
    keys = {*matches.misfits, *matches.misfits.values()}
    for key, candidates in matches.ties.items():
        keys.update([key, *candidates])
    for edit in repair.edits:
        keys.update([*edit.made, *edit.used])
    return keys


def _nothing_matches(load: Load) -> Finding:
    wanted = f"wants {some(load.wanted, 2)}" if load.wanted else "has no entries"
    return CODES.finding(
        "nothing-matches",
        f"No key matches, so nothing can be loaded. The target {wanted}, and the checkpoint has "
        f"{some(load.source, 2) or 'none'}.",
        "Nest and name the target as the state was saved. torch fills only what the target has.",
    )


def _review_flattening(load: Load) -> Iterator[Finding]:
    """Dicts that torch asks for whole, as it does when it takes the save for one of torch 2.3."""
    asked_whole = {key for key in load.missing if key not in load.target.entries}
    if not asked_whole:
        return
    saved_by_entry = set()
    for key in load.unread:
        saved_by_entry.update(asked_whole.intersection(ancestors(key)))
    if not saved_by_entry:
        return
    idle = [key for key in load.matched if key in load.target.idle_keys]
    if idle:
        cause = f"this rank has no shard of {some(idle, 2)}"
        fix = "Load with DefaultLoadPlanner(flatten_sharded_tensors=False)."
    else:
        saved_whole = [key for key in load.matched if key not in load.target.entries]
        cause = f"{some(saved_whole, 2)} is saved as one object where the target has a dict"
        fix = "Put None in place of that dict."
    message = (
        f"Because {cause}, torch takes this for a checkpoint of torch 2.3. It then asks for "
        f"{some(sorted(saved_by_entry), 3)} whole, and not entry by entry as saved."
    )
    yield CODES.finding("flattening-fallback", message, fix)
