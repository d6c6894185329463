"""What `torch.load` would import and call for a stored item or file, and how to say so.

A deep check and an export both call this. `formats/pickle/imports.py` follows the pickles.
"""

from __future__ import annotations

import io
from collections.abc import Mapping
from functools import lru_cache

from dcp_inspect import limits
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats.index import Item
from dcp_inspect.formats.item_bytes import ItemBytes, is_encoded
from dcp_inspect.formats.pickle.imports import (
    NOT_FOLLOWED,
    NOTHING,
    Imports,
    imports_of,
    imports_of_zip,
)
from dcp_inspect.formats.torchzip.archive import Archive
from dcp_inspect.values.chunk import Chunk
from dcp_inspect.wording import byte_size, some

NOT_FOLLOWED_BECAUSE = (
    f"the pickle is malformed, or past the limit of {byte_size(limits.AUDITED_BYTES)}"
)

_SHORT_PICKLE_BYTES = 2**12
_TEXT_PICKLE_BYTES = 2**16
_MOST_HEADS = 1024

# By the bytes before a tensor's values, which include its pickle. Most tensors share a few of them.
_by_head: dict[bytes, Imports] = {}


def has_its_own_pickle(item: Item) -> bool:
    """Raw tensors have none, and the parts of a `torch.save` file share that file's."""
    return not item.inside and (is_encoded(item) or not item.transforms)


def imports_in(source: ItemBytes) -> Imports:
    """`source` is decompressed. It need not be sound, since torch verifies no checksum."""
    head = source.read_near_edge(0, min(2, source.length))
    if head == b"PK":
        return _in_archive(source)
    if head.startswith(b"\x80"):
        return imports_of(bytes(source.read(0, min(source.length, limits.AUDITED_BYTES))))
    # The oldest pickles have no mark, so whatever does not read as one is taken for other data.
    found = imports_of(bytes(source.read(0, min(source.length, _TEXT_PICKLE_BYTES))))
    return Imports(hazards_called=found.hazards_called) if found.is_partial else found


def imports_in_chunk(chunk: Chunk) -> Imports:
    """As `imports_in`, for a tensor that has an archive of its own. Few are parsed again."""
    if chunk.start > _SHORT_PICKLE_BYTES:
        return imports_in(chunk.source)
    head = chunk.source.read_near_edge(0, chunk.start)
    found = _by_head.get(head)
    if found is None:
        archive = chunk.archive or Archive(chunk.source)
        found = imports_in_archive(archive)
        if archive.record(b"data.pkl").header < chunk.start:
            if len(_by_head) >= _MOST_HEADS:
                _by_head.clear()
            _by_head[head] = found
    return found


def imports_in_archive(archive: Archive) -> Imports:
    found = NOTHING
    for name, record in archive.records.items():
        if name.lower() != b"data.pkl":  # torch's zip reader ignores case
            continue
        length = min(record.length, limits.AUDITED_BYTES)
        pickled = archive.source.read_near_edge(archive.start(record), length)
        follow = _of_short_pickle if length <= _SHORT_PICKLE_BYTES else imports_of
        found = found.joined(follow(pickled))
    return found


def _in_archive(source: ItemBytes) -> Imports:
    try:
        return imports_in_archive(Archive(source))
    except (DamageError, UnsupportedError):
        # torch also loads zips that it would not write, such as compressed ones.
        if source.length > limits.AUDITED_BYTES:
            return NOT_FOLLOWED
        return imports_of_zip(io.BytesIO(source.read(0, source.length)))


# An optimizer's flattened options are the same few values, thousands of times.
_of_short_pickle = lru_cache(maxsize=_MOST_HEADS)(imports_of)


def calls_text(what: str, imports: Imports) -> str:
    return (
        f"Loading {what} with torch would call {some(sorted(imports.hazards_called))}, which can "
        "run commands or touch files."
    )


def holds_text(what: str, imports: Imports) -> str:
    return (
        f"Loading {what} with torch would give your job {some(sorted(imports.hazards_held))}, "
        "which can run commands or touch files. The load itself does not call it."
    )


def foreign_text(imports: Mapping[str, Imports]) -> tuple[str, str]:
    """One message and fix for all of these holders, since many often have the same few classes."""
    holders = list(imports)
    what = ", ".join(holders[:3])
    if len(holders) > 3:
        what += f" and {len(holders) - 3:,} more"
    names = {name for found in imports.values() for name in found.foreign}
    return (
        f"Loading {what} with torch would import {some(sorted(names), 12)}.",
        "Install these where you load it. Importing a package runs its code.",
    )
