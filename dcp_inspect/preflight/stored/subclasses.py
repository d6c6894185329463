"""Tensors that were saved as a subclass which torch's reader refuses. For `matched.py`."""

from __future__ import annotations

import io
import pickle
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress

from dcp_inspect.errors import CheckpointError, DamageError
from dcp_inspect.formats.index import RAW
from dcp_inspect.formats.item_bytes import is_encoded
from dcp_inspect.formats.torchzip.zip_records import LOCAL_HEADER, LOCAL_HEADER_MARK
from dcp_inspect.holdings.torch_private import unsafe_globals
from dcp_inspect.preflight.load import EXPORT, RESTORE, Explained, Load, explained
from dcp_inspect.preflight.stored.items import look_into
from dcp_inspect.values.objects import ObjectCopy
from dcp_inspect.values.reading import Reading
from dcp_inspect.wording import some

_HEAD_BYTES = 2**12
_ZSTD_BLOCK_BYTES = 2**17 + 2**10


def review_subclasses(load: Load, keys: Iterable[str]) -> Iterator[Explained]:
    """torch reads tensors with weights_only=True, which refuses most subclasses."""
    alike = {group[0]: group for group in _stored_alike(load, keys)}
    items = {}
    for key in alike:
        item = load.index.chunk_item(load.index.tensor(load.source[key]), 0)
        if RAW not in item.transforms and all(item.sizes):
            items[key] = item
    refused: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for key, answer in look_into(load, items, _unsafe_classes).items():
        if isinstance(answer, DamageError):
            yield explained("corrupt-item", str(answer), RESTORE, [key])
        elif answer and not isinstance(answer, CheckpointError):
            refused[answer] += alike[key]
    for classes, affected in refused.items():
        message = (
            f"{some(affected, 3)} was saved as a tensor subclass. torch's reader refuses "
            f"{some(classes)}, as it is no safe global, so the load raises."
        )
        fix = (
            "If you trust it, import it and pass it to torch.serialization.add_safe_globals([...])."
            f" Or, unless it is quantized: {EXPORT}"
        )
        yield explained("class-refused", message, fix, affected)


def _stored_alike(load: Load, keys: Iterable[str]) -> Iterable[list[str]]:
    """A subclass makes an item longer, so one look at each length does for a shape and a dtype."""
    index = load.index
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for key in keys:
        tensor = load.tensor(key)
        if not tensor or not len(tensor.chunks) or not load.wanted[key].chunks:
            continue
        if index.transform_sets[index.transform.item(tensor.first_row)]:
            # A compressed length tells nothing, so one look does for all layers.
            groups[tensor.dtype, tensor.shape, re.sub(r"\d+", "", key)].append(key)
        else:
            groups[tensor.dtype, tensor.shape, index.file_length.item(tensor.first_row)].append(key)
    return groups.values()


def _unsafe_classes(key: str, copy: ObjectCopy, reading: Reading) -> tuple[str, ...]:
    """From the start of the item alone, since its pickle is the archive's first record."""
    source = reading.bytes_of(copy.stored)
    encoded = is_encoded(source.item)
    head = bytes(source.read(0, min(source.length, _ZSTD_BLOCK_BYTES if encoded else _HEAD_BYTES)))
    if encoded:
        import zstandard

        try:
            head = zstandard.ZstdDecompressor().stream_reader(head).read(_HEAD_BYTES)
        except zstandard.ZstdError as error:
            raise source.damage(f"it does not decompress ({error})") from None
    if len(head) < LOCAL_HEADER.size or not head.startswith((LOCAL_HEADER_MARK, b"\x80")):
        raise source.damage("there is no torch.save archive where the metadata says")
    *_, name_length, extra_length = LOCAL_HEADER.unpack_from(head)
    pickled = head[LOCAL_HEADER.size + name_length + extra_length :]
    with suppress(pickle.UnpicklingError, EOFError, ValueError, IndexError):
        return tuple(unsafe_globals(io.BytesIO(pickled)))
    return ()
