"""How many ranks saved, as far as the names of the files tell."""

from collections.abc import Collection, Mapping

from dcp_inspect.formats.names import writing_rank
from dcp_inspect.storage.store import FileInfo

# An idle rank closes its file when the save starts, so it may be older by the length of a save.
_LONGEST_SAVE_SECONDS = 1800


def world_size(referenced: Collection[str], listing: Mapping[str, FileInfo]) -> int | None:
    """Count the ranks that the metadata refers to, and the idle ones that left an empty file.

    A file that has bytes but is not referred to is left from an earlier save, and does not count.
    """
    ranks = [rank for rank in map(writing_rank, referenced) if rank is not None]
    times = [listing[name].modified or 0 for name in referenced if name in listing]
    earliest = min(times, default=0) - _LONGEST_SAVE_SECONDS
    count = max(ranks, default=-1) + 1
    while (idle := listing.get(f"__{count}_0.distcp")) and idle.size == 0:
        if idle.modified is not None and idle.modified < earliest:
            break
        count += 1
    return count or None
