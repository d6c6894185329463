"""Keys that carry a rank's number, such as `loader.rank_3`, when the number of ranks changed."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from dcp_inspect.findings import Finding
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import Explained, Load
from dcp_inspect.wording import quoted, rank_list

_RANK = re.compile(r"(?<![a-z])(?P<group>[a-z]{1,2}p_?|local_?)?rank(?:s|_id)?[_.-]?(?P<n>\d{1,7})")
# Any other number is a rank's only if each rank wrote the keys with its own, and is no layer's.
_NUMBER = re.compile(r"(?<!\d)(?P<n>\d{1,7})(?!\d)")
_TRAINED = re.compile(r"weight|bias|param_groups|(?:^|\.)(?:model|layers|experts|optim\w*)\.")
_SAME_RANKS = (
    "Resume on the old number of ranks, or leave these keys out of the target and rebuild that "
    "state: read(key) gives each old rank's."
)

_Family = dict[int, list[str]]
"""Keys that are alike up to a number, by that number."""


def names_a_rank(key: str) -> bool:
    return bool(_RANK.search(key.lower()))


def review_ranks(load: Load) -> Iterator[Explained]:
    wanted_families = _families(load.wanted)
    if not wanted_families:
        return
    everything = load.everything
    saved_families = _families(load.source if everything is load.index else everything.keys)
    for stem, wanted in wanted_families.items():
        saved = saved_families.get(stem, {})
        if 0 not in saved:
            continue  # ranks count from 0, which the rank of a low-rank adapter does not
        named_rank = _RANK.search(f"{stem.lower()}0")
        one_for_each_writer = len(saved) == everything.world_size
        if not named_rank and not (one_for_each_writer and _is_per_rank(load, wanted, saved)):
            continue
        counts_a_group = bool(named_rank and named_rank["group"])  # as `dp_rank` does
        counts_world = not counts_a_group and (one_for_each_writer or everything.world_size == 1)
        finding = _review_family(load, wanted, max(saved) + 1, counts_world)
        if finding:
            unmatched = []
            for keys in (*wanted.values(), *saved.values()):
                unmatched += [key for key in keys if (key in load.wanted) != (key in load.source)]
            yield Explained(finding, unmatched)


def _families(keys: Iterable[str]) -> dict[str, _Family]:
    """By what comes before the number."""
    families: dict[str, _Family] = defaultdict(lambda: defaultdict(list))
    for key in keys:
        lowered = key.lower()
        found = _RANK.search(lowered) if "rank" in lowered else None
        if not found and not _TRAINED.search(lowered):
            found = _NUMBER.search(lowered)
        if found and len(lowered) == len(key):  # or the position would be off
            families[key[: found.start("n")]][int(found["n"])].append(key)
    return families


def _is_per_rank(load: Load, wanted: _Family, saved: _Family) -> bool:
    """Whether each rank wrote the keys with its own number, and this one asks only for its own."""
    if len(saved) == 1:
        return False
    if load.target.world_size and wanted.keys() != {load.target.rank}:
        return False
    for number, keys in saved.items():
        items = load.everything.items(load.source.get(keys[0], keys[0]))
        if any(item.rank != number for item in items):
            return False
    return True


def _review_family(
    load: Load, wanted: _Family, saved_ranks: int, counts_world: bool
) -> Finding | None:
    """`saved_ranks` is how many ranks the saved keys tell of: the world's, or one group's."""
    world, writers = load.target.world_size, load.everything.world_size or 0
    highest = max(wanted)
    all_are_saved = highest < saved_ranks
    lacks_lower_ranks = len(wanted) <= highest
    if world is None and lacks_lower_ranks and all_are_saved:
        return None  # one rank's target, looked at outside its job
    old_world = saved_ranks if counts_world else max(saved_ranks, writers)
    new_world = max(world or 0, highest + 1)
    is_unchanged = new_world in (old_world, saved_ranks) or (bool(world) and new_world == writers)
    if all_are_saved and is_unchanged:
        return None

    fails = not all_are_saved or (counts_world and new_world > saved_ranks)
    if fails:
        effect = f"The load fails on {rank_list(range(saved_ranks, new_world))}, for want of a key."
    elif counts_world or new_world < saved_ranks:
        effect = f"The state of {rank_list(range(new_world, saved_ranks))} is silently dropped."
    else:
        effect = "Unless that group has kept its size, keys will be missing or silently dropped."
    bound = "at least " if new_world != world and lacks_lower_ranks else ""
    key = wanted[highest][0]
    return CODES.finding(
        "world-size-changed",
        f"Keys such as {quoted(key)} carry a rank number, and are saved for "
        f"{rank_list(range(saved_ranks))}. The world size was {old_world} and is now "
        f"{bound}{new_world}. {effect}",
        _SAME_RANKS,
        key,
        severity="error" if fails and not load.target.partial else "warning",
    )
