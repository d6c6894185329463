"""The fixed parts of a zip as torch writes it, for all code that reads or writes one.

A zip is a run of records, each with a local header before its bytes and a descriptor after them.
Then come the directory, with an entry for each record, and the ending.
"""

import struct

LOCAL_HEADER = struct.Struct("<4s5H3I2H")
DESCRIPTOR = struct.Struct("<4s3I")
DESCRIPTOR64 = struct.Struct("<4sI2Q")
DIRECTORY_ENTRY = struct.Struct("<4s6H3I5H2I")
END64 = struct.Struct("<4sQ2H2I4Q")
END64_LOCATOR = struct.Struct("<4sIQI")
END = struct.Struct("<4s4H2IH")
EXTRA_HEAD = struct.Struct("<2sH")

LOCAL_HEADER_MARK = b"PK\x03\x04"
DESCRIPTOR_MARK = b"PK\x07\x08"
DIRECTORY_ENTRY_MARK = b"PK\x01\x02"
END64_MARK = b"PK\x06\x06"
END64_LOCATOR_MARK = b"PK\x06\x07"
END_MARK = b"PK\x05\x06"

ENDING_BYTES = END64.size + END64_LOCATOR.size + END.size
ALIGNMENT = 64
"""torch pads each local header, so that the record's bytes begin at a multiple of this."""
IN_ZIP64 = 0xFFFFFFFF
"""Stands in a 32-bit field whose value is in the zip64 extra field."""
HAS_DESCRIPTOR = 0x08
CRC_IN_DESCRIPTOR = 4
CRC_IN_DIRECTORY_ENTRY = 16

_MINIZ_VERSIONS = 0x031E, 45  # "made by" and "needed to extract", as torch's zip library has them


def padding_field(length: int) -> bytes:
    """The extra field with which torch fills a local header."""
    return EXTRA_HEAD.pack(b"FB", length) + b"Z" * length


def ending(count: int, start: int, length: int) -> bytes:
    """The three records that follow a directory of `count` entries, which lies at `start`."""
    end64 = END64.pack(
        END64_MARK, END64.size - 12, *_MINIZ_VERSIONS, 0, 0, count, count, length, start
    )
    locator = END64_LOCATOR.pack(END64_LOCATOR_MARK, 0, start + length, 1)
    count16 = min(count, 0xFFFF)
    end = END.pack(END_MARK, 0, 0, count16, count16, min(length, IN_ZIP64), min(start, IN_ZIP64), 0)
    return end64 + locator + end
