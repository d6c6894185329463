"""What a file's name says: its kind, the rank that wrote it, and whether it is safe to open."""

import re
from collections.abc import Iterable
from functools import lru_cache

from dcp_inspect import limits

METADATA = ".metadata"
SAFETENSORS_INDEX = ".safetensors.index.json"

_RANK_METADATA = re.compile(r"__[0-9]{1,9}\.metadata")
_DCP_DATA = re.compile(r"__[0-9]{1,9}_([0-9]{1,9})\.distcp")
_DCP_RANK = re.compile(r"__([0-9]{1,9})(?:_[^/]*|\.metadata)")
# Megatron puts the name of a part first, when it saves that part into files of its own.
_PREFIXED_RANK = re.compile(r"[^.].*__([0-9]{1,9})_[0-9]+\.distcp")
_ARCHIVE_RANK = re.compile(
    r"(?:.+_world_size_[0-9]+|(?:bf16_)?zero_pp)_rank_([0-9]{1,9})(?:_mp_rank_\w+)?\.pt"
)
_HF_SHARD = re.compile(r"shard-([0-9]{1,9})-(.*\.safetensors)")


def data_file(rank: int, number: int) -> str:
    """As torch names them. It numbers a rank's files, and `SealingWriter` a folder's saves."""
    return f"__{rank}_{number}.distcp"


def data_file_numbers(files: Iterable[str]) -> dict[str, int]:
    """Those of the files that are named as by `data_file`, with their numbers."""
    matches = map(_DCP_DATA.fullmatch, files)
    return {match[0]: int(match[1]) for match in matches if match}


def rank_metadata(rank: int) -> str:
    return f"__{rank}.metadata"


def is_rank_metadata(name: str) -> bool:
    return _RANK_METADATA.fullmatch(name) is not None


def is_safetensors(name: str) -> bool:
    # macOS leaves a "._" twin beside each file that it copies.
    return name.endswith(".safetensors") and not name.startswith("._")


def is_dcp_data(name: str) -> bool:
    return name.endswith(".distcp") and not name.startswith("._")


def is_dcp_metadata(name: str) -> bool:
    whole = name.removesuffix(".tmp")
    return whole == METADATA or is_rank_metadata(whole)


def is_data(name: str) -> bool:
    return is_safetensors(name) or is_dcp_data(name)


def is_metadata(name: str) -> bool:
    return is_dcp_metadata(name) or (name.endswith(SAFETENSORS_INDEX) and not name.startswith("._"))


def writing_rank(name: str) -> int | None:
    base = name.rpartition("/")[2]
    found = (
        _DCP_RANK.fullmatch(base)
        or _PREFIXED_RANK.fullmatch(base)
        or _ARCHIVE_RANK.fullmatch(base)
        or _HF_SHARD.fullmatch(base)
    )
    if found is None:
        return None
    rank = int(found[1])
    if found.re is _HF_SHARD:  # which counts from 1
        rank -= 1
    return rank if 0 <= rank < limits.RANKS else None


@lru_cache(maxsize=4096)
def shard_group(name: str) -> str | None:
    """For one rank's Hugging Face shard, the name of the file that it would be merged into."""
    found = _HF_SHARD.fullmatch(name)
    return found[2] if found else None


def shard_name(rank: int, group: str) -> str:
    """What torch calls a rank's part of the Hugging Face file `group`."""
    return f"shard-{rank + 1:05}-{group}"


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key that puts step_9 before step_10."""
    key = []
    for position, part in enumerate(re.split(r"([0-9]+)", name)):
        if position % 2:  # a number: fewer digits sort first
            digits = part.lstrip("0")
            key.append((len(digits), digits))
        else:
            key.append((0, part))
    return key
