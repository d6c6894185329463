"""The format of a seal, and which files of a folder hold one. docs/formats.md describes both.

`writing/seals.py` writes seals. `check` and `values/sealed.py` hold a checkpoint against one.
"""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcp_inspect import limits
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats import names
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.index_builder import BAD_JSON
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.storage.store import FileInfo, Store, stays_inside
from dcp_inspect.wording import printable, rank_list

NAME = "dcp_inspect.seal.json"
VERSION = 2
ROLES = ("metadata", "data", "side")

STATISTICS = np.dtype(
    [
        ("norm", "<f8"),  # these three are of the finite values, and 0 if there is none
        ("max_abs", "<f8"),
        ("min", "<f8"),
        ("nan", "<i8"),
        ("inf", "<i8"),
        ("zeros", "<i8"),
    ]
)
Statistics = NDArray[np.void]
"""An array of `STATISTICS`."""
NOT_MEASURED = (0.0, 0.0, 0.0, -1, -1, -1)

_PART = np.dtype([("end", "<i8"), ("crc", "<u4")])
_ANY_NAME = re.compile(r"dcp_inspect\.seal(\.rank_[0-9]+|\.save_[0-9a-f-]+)?\.json")


@dataclass(frozen=True, eq=False)
class SealedFile:
    """A file cut into parts, with the CRC-32 of each. Every item is a part of its own.

    `statistics` has a row for each part, if they were taken while the file was written.
    """

    role: str
    sample: int
    ends: Ints
    crcs: Ints
    statistics: Statistics | None = None

    @property
    def size(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0


@dataclass(frozen=True, eq=False)
class Seal:
    """`ranks` is how many took part in the save. Only a seal that the save wrote can know that."""

    save_id: str | None
    files: Mapping[str, SealedFile]
    ranks: int | None = None


def rank_name(rank: int) -> str:
    """In a rank-local save, each rank seals its own files."""
    return f"dcp_inspect.seal.rank_{rank}.json"


def provisional_name(save_id: str) -> str:
    """Of a save over an earlier one, whose seal must keep `NAME` until that is replaced."""
    return f"dcp_inspect.seal.save_{save_id}.json"


def is_seal(name: str) -> bool:
    return _ANY_NAME.fullmatch(name) is not None


def save_id(index: Index) -> str | None:
    found = index.attributes.get("save_id")
    return found if isinstance(found, str) else None


def seal_names(index: Index, listing: Mapping[str, FileInfo]) -> list[str]:
    """The files that hold this checkpoint's seal. There are none if it has no seal."""
    for name in (provisional_name(str(save_id(index))), NAME):
        if name in listing:
            return [name]
    of_ranks = [rank_name(rank) for rank in _ranks_with_metadata(index)]
    return [name for name in of_ranks if name in listing]


def read_seal(store: Store, index: Index, listing: Mapping[str, FileInfo]) -> Seal | None:
    """The messages of its errors are clauses, which go on from the seal's name."""
    found = seal_names(index, listing)
    if not found:
        return None
    if sum(listing[name].size for name in found) > limits.METADATA_BYTES:
        raise DamageError("is too large to be a seal", "seal-corrupt")
    if found[0] in (NAME, provisional_name(str(save_id(index)))):
        seal = decode(store.read(found[0], 0, listing[found[0]].size))
        is_from_manifests = save_id(index) is not None and not index.metadata_files
        return _for_unfinished_save(seal, index) if is_from_manifests else seal
    unsealed = [rank for rank in _ranks_with_metadata(index) if rank_name(rank) not in listing]
    if unsealed:
        raise DamageError(f"has no counterpart for {rank_list(unsealed)}", "seal-corrupt")

    def read(name: str) -> Seal:
        return decode(store.read(name, 0, listing[name].size))

    return _joined(list(store.map(read, found)))


def _for_unfinished_save(seal: Seal, index: Index) -> Seal | None:
    """The seal may be of the save that this one was to replace. Its own names metadata in vain."""
    if seal.save_id != save_id(index):
        return None
    files = {name: file for name, file in seal.files.items() if file.role != "metadata"}
    return Seal(seal.save_id, files, seal.ranks)


def _ranks_with_metadata(index: Index) -> list[int]:
    """The ranks of a rank-local save whose metadata is here."""
    of_ranks = filter(names.is_rank_metadata, index.metadata_files)
    return [names.writing_rank(name) or 0 for name in of_ranks]


def _joined(seals: Sequence[Seal]) -> Seal:
    """The ranks' seals as one. Files of another save are left out, and so count as foreign."""
    first = seals[0]
    files: dict[str, SealedFile] = {}
    for seal in seals:
        if seal.save_id == first.save_id:
            files.update(seal.files)
    return Seal(first.save_id, files, first.ranks)


def encode(seal: Seal) -> bytes:
    """In version 1 where that can hold it, so that older releases read it too."""
    files = {name: _encoded_file(file) for name, file in seal.files.items()}
    body: dict[str, Any] = {"version": 1, "save_id": seal.save_id, "files": files}
    if seal.ranks is not None or any("statistics" in entry for entry in files.values()):
        body.update(version=2, ranks=seal.ranks)
    return json.dumps({**body, "sha256": _digest(body)}, indent=1).encode() + b"\n"


def _encoded_file(file: SealedFile) -> dict[str, Any]:
    parts = np.empty(len(file.ends), _PART)
    parts["end"], parts["crc"] = file.ends, file.crcs
    entry = {"role": file.role, "sample": file.sample, "parts": _to_base64(parts)}
    if file.statistics is not None:
        entry["statistics"] = _to_base64(file.statistics)
    return entry


def decode(data: bytes) -> Seal:
    """The messages of its errors are clauses, which go on from the file's name."""
    try:
        body = json.loads(data)
        if type(body["version"]) is int and body["version"] > VERSION:
            raise UnsupportedError(
                f"has format version {printable(body['version'], 20)}, and this release reads "
                f"up to {VERSION}"
            )
        if body.pop("sha256") != _digest(body) or body["version"] not in (1, 2):
            raise DamageError("does not match its own checksum", "seal-corrupt")
        ranks = body.get("ranks")
        if ranks is not None and not (type(ranks) is int and 0 < ranks <= limits.RANKS):
            raise ValueError(ranks)
        files = {name: _decoded_file(name, entry) for name, entry in body["files"].items()}
        return Seal(body["save_id"], files, ranks)
    except BAD_JSON:
        raise DamageError("is truncated, or is no seal", "seal-corrupt") from None


def _decoded_file(name: str, entry: dict[str, Any]) -> SealedFile:
    parts = _from_base64(entry["parts"], _PART)
    ends, crcs = parts["end"].astype(np.int64), parts["crc"].astype(np.int64)
    starts = np.append(0, ends)[:-1]
    if not ((ends > starts).all() and stays_inside(name) and entry["role"] in ROLES):
        raise ValueError(name)
    statistics = None
    if "statistics" in entry:
        statistics = _from_base64(entry["statistics"], STATISTICS)
        if len(statistics) != len(parts):
            raise ValueError(name)
    return SealedFile(entry["role"], entry["sample"], ends, crcs, statistics)


def _digest(body: dict[str, Any]) -> str:
    """Of the content, so that a checkout which rewrites line ends does not break the seal."""
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _to_base64(rows: NDArray[np.void]) -> str:
    return base64.b64encode(rows.tobytes()).decode()


def _from_base64(text: str, dtype: np.dtype[np.void]) -> NDArray[np.void]:
    return np.frombuffer(base64.b64decode(text, validate=True), dtype)
