"""Healthy and damaged checkpoints, for tests and tutorials.

Each function that takes `source` and `dest` copies the former to the latter, damages the copy and
returns its path. The source is only read. `source` is a local folder or an open checkpoint, and
`dest` must not exist yet, or be empty. Changing the metadata writes it anew, without what a
framework has added. Values cannot be changed in compressed items.
"""

from dcp_inspect.testing._files import (
    copy,
    delete_file,
    keep_ranks,
    lfs_pointers,
    overwrite,
    swap_files,
    take_file,
    truncate_file,
    unfinished_metadata,
    zero_bytes,
)
from dcp_inspect.testing._healthy import healthy
from dcp_inspect.testing._items import flip_bit, reorder_blocks, set_values, take_values
from dcp_inspect.testing._metadata import change_chunk, change_dtype, drop_chunk, drop_storage_entry

__all__ = [
    "change_chunk",
    "change_dtype",
    "copy",
    "delete_file",
    "drop_chunk",
    "drop_storage_entry",
    "flip_bit",
    "healthy",
    "keep_ranks",
    "lfs_pointers",
    "overwrite",
    "reorder_blocks",
    "set_values",
    "swap_files",
    "take_file",
    "take_values",
    "truncate_file",
    "unfinished_metadata",
    "zero_bytes",
]
