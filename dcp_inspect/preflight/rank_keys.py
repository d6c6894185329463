"""Keys that carry a rank's number, when the number of ranks has changed."""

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

_Families = dict[str, dict[int, list[str]]]
"""A key up to its number -> the number -> the keys"""


def names_a_rank(key: str) -> bool:
    return bool(_RANK.search(key.lower()))


def review_ranks(load: Load) -> Iterator[Explained]:
    wanted, everything = _families(load.wanted), load.everything
    saved = (
        _families(load.source if everything is load.index else everything.keys) if wanted else {}
    )
    for stem, own in wanted.items():
        old = saved.get(stem, {})
        named = _RANK.search(f"{stem.lower()}0")
        one_each = len(old) == everything.world_size
        # Ranks count from 0, which the rank of a low-rank adapter does not.
        if 0 not in old or not (named or (one_each and _is_per_rank(load, own, old))):
            continue
        keys = [key for side in (own, old) for numbered in side.values() for key in numbered]
        keys = [key for key in keys if (key in load.wanted) != (key in load.source)]
        of_world = not (named and named["group"]) and (one_each or everything.world_size == 1)
        if finding := _changed(load, own, max(old) + 1, of_world):
            yield Explained(finding, keys)


def _families(keys: Iterable[str]) -> _Families:
    families: _Families = defaultdict(lambda: defaultdict(list))
    for key in keys:
        lowered = key.lower()
        found = _RANK.search(lowered) or (not _TRAINED.search(lowered) and _NUMBER.search(lowered))
        if found and len(lowered) == len(key):
            families[key[: found.start("n")]][int(found["n"])].append(key)
    return families


def _is_per_rank(load: Load, own: dict[int, list[str]], old: dict[int, list[str]]) -> bool:
    if len(old) == 1 or (load.target.world_size and own.keys() != {load.target.rank}):
        return False
    return all(
        item.rank == number
        for number, keys in old.items()
        for item in load.everything.items(load.source.get(keys[0], keys[0]))
    )


def _changed(load: Load, own: dict[int, list[str]], count: int, of_world: bool) -> Finding | None:
    """`count` is how many ranks the saved keys tell of: all, or a group, as with dp_rank."""
    highest, world, writers = max(own), load.target.world_size, load.everything.world_size or 0
    old_world = count if of_world else max(count, writers)
    if world is None and len(own) <= highest < count:
        return None  # one rank's target, looked at outside its job
    new_world = max(world or 0, highest + 1)
    if highest < count and new_world in (old_world, count, writers if world else 0):
        return None
    bound = "at least " if new_world != world and len(own) <= highest else ""
    fails = highest >= count or (of_world and new_world > count)
    if fails:
        effect = f"The load fails on {rank_list(range(count, new_world))}, for want of a key."
    elif of_world or new_world < count:
        effect = f"The state of {rank_list(range(new_world, count))} is silently dropped."
    else:
        effect = "Unless that group has kept its size, keys will be missing or silently dropped."
    return CODES.finding(
        "world-size-changed",
        f"Keys such as {quoted(own[highest][0])} carry a rank number, and are saved for "
        f"{rank_list(range(count))}. The world size was {old_world} and is now {bound}{new_world}. "
        f"{effect}",
        _SAME_RANKS,
        own[highest][0],
        severity="error" if fails and not load.target.partial else "warning",
    )
