"""The CRC-32s that our safetensors exports carry. The export writes them, the dialect reads them.

They are the first entry of `__metadata__`, which loaders ignore: eight hexadecimal digits for the
rest of the header, and then eight for each tensor, in the header's order.

Tools that change the values often copy the metadata along, which would make the CRCs wrong. So they
count only while the header begins exactly as we spell it. That spelling has two spaces before a
colon, which means nothing in JSON and is lost whenever a program writes the header again.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping

from dcp_inspect.formats.index_builder import Malformed
from dcp_inspect.storage.checksums import crc32

METADATA_KEY = "__metadata__"

_START = b'{"__metadata__":{"dcp_inspect_crc32"  :"'
_DIGITS = 8


def header_with_crcs(
    metadata: Mapping[str, str], entries: Mapping[str, object], crcs: Iterable[int]
) -> bytes:
    """A header's JSON, padded to a multiple of 8 bytes. `crcs` are in the order of `entries`."""
    plain = json.dumps(
        {METADATA_KEY: metadata, **entries}, separators=(",", ":"), ensure_ascii=False
    )
    after_our_entry = plain.removeprefix(f'{{"{METADATA_KEY}":{{')
    digits = "".join(f"{crc:08x}" for crc in crcs)
    rest = f'{digits}",{after_our_entry}'.encode()
    rest += b" " * (-(len(_START) + _DIGITS + len(rest)) % 8)
    return _START + b"%08x" % crc32(rest) + rest


def recorded_crcs(header: bytes) -> list[int] | None:
    """Each tensor's CRC, or None if this header is not as our export wrote it."""
    if not header.startswith(_START):
        return None
    rest = header[len(_START) + _DIGITS :]
    if not header.startswith(b"%08x" % crc32(rest), len(_START)):
        raise Malformed("it does not have the CRC-32 that was recorded when it was exported")
    digits = rest.partition(b'"')[0]
    return [int(digits[at : at + _DIGITS], 16) for at in range(0, len(digits), _DIGITS)]
