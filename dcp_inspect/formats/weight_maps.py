"""Which files make up a sharded Hugging Face model: by its index, or else by their numbers."""

from __future__ import annotations

import json
import re
from collections.abc import Container

from dcp_inspect import limits
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats.index_builder import BAD_JSON
from dcp_inspect.formats.signatures import refuse_pointer
from dcp_inspect.storage.store import Store
from dcp_inspect.wording import byte_size

NUMBERED = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})((?:\.\w+)+)")


def numbered_files(listing: Container[str], name: str) -> set[str]:
    """The file and, if it is like "model-00002-of-00003", the others that its name promises."""
    found = NUMBERED.fullmatch(name)
    if not found:
        return {name}
    files = [f"{found[1]}-{n:05}-of-{found[3]}{found[4]}" for n in range(int(found[3]) + 1)]
    if files[0] in listing:  # numbered from 0, so the end is unknown
        return {name, *(file for file in files if file in listing)}
    return {name, *files[1:]}


def read_weight_map(store: Store, name: str, size: int) -> dict[str, str]:
    where = store.quoted(name)
    if size > limits.HEADER_BYTES:
        raise UnsupportedError(f"{where} is past the limit of {byte_size(limits.HEADER_BYTES)}.")
    data = store.read(name, 0, size)
    refuse_pointer(data, where)
    try:
        return {
            key: file.removeprefix("./") for key, file in json.loads(data)["weight_map"].items()
        }
    except BAD_JSON as error:
        reason = error if isinstance(error, ValueError) else "it maps no keys to files"
        raise DamageError(
            f"{where} is corrupt: {reason}. Copy it again, or open a copy of the folder "
            "without it.",
            "metadata-corrupt",
        ) from None
