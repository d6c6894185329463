"""Reads a whole `torch.save` file: its pickle, and where its storages are. No tensor is read.

`Collector` calls `read_saved`. If the zip directory is lost, as in a truncated file, the records
are walked from the start, so that what lies before the damage can still be read.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from dcp_inspect import limits
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats import names, signatures
from dcp_inspect.formats.dialect import COPY_AGAIN
from dcp_inspect.formats.index import Item, Storage, Unreadable
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.formats.pickle.unpickle import BadPickle, Machine, storage_of
from dcp_inspect.formats.torchzip.archive import Archive
from dcp_inspect.formats.torchzip.zip_records import (
    DESCRIPTOR,
    DESCRIPTOR64,
    DESCRIPTOR_MARK,
    DIRECTORY_ENTRY_MARK,
    END_MARK,
    LOCAL_HEADER,
    LOCAL_HEADER_MARK,
)
from dcp_inspect.storage.checksums import crc32
from dcp_inspect.storage.store import Store, files_kept_open
from dcp_inspect.wording import byte_size, quoted

_NAME_LENGTH_FIELD = slice(26, 28)  # of a local header
_FIRST_READ = 4096


class RecordSpan(NamedTuple):
    start: int
    length: int
    crc: int


@dataclass
class SavedFile:
    """What was found in one file. `fault` says why its zip directory could not be used."""

    name: str
    size: int
    root: Any
    classes: set[str]
    pickle: RecordSpan
    storages: dict[str, Storage]
    fault: DamageError | None = None

    def storage(self, name: str) -> Storage | Unreadable:
        if name in self.storages:
            return self.storages[name]
        if self.fault:
            return Unreadable(str(self.fault.reason), self.fault.code)
        return Unreadable(f"its archive has no storage {quoted(name)}", "corrupt-item")


class _WholeFile(ItemBytes):
    def describe(self) -> str:
        return self.store.quoted(self.item.file)

    def damage(self, reason: str, code: str = "corrupt-item") -> DamageError:
        error = DamageError(f"{self.describe()} is damaged: {reason}. {COPY_AGAIN}", code)
        error.reason, error.file = reason, self.item.file
        return error


def whole_file(store: Store, name: str, size: int) -> ItemBytes:
    return _WholeFile(store, Item.of_file(name, size))


def read_saved(store: Store, name: str, size: int) -> SavedFile:
    source = whole_file(store, name, size)
    with files_kept_open():
        _require_zip(source)
        try:
            return _by_directory(source)
        except DamageError as error:
            if error.code == "checksum-mismatch":
                raise
        return _by_walking(source)


def _require_zip(source: ItemBytes) -> None:
    head = source.read_near_edge(0, min(source.length, signatures.POINTER_BYTES))
    signatures.refuse_pointer(head, source.describe())
    if signatures.is_legacy_torch_save(head):
        raise UnsupportedError(
            f"{source.describe()} is in the format of torch 1.5 and older, which is no zip and has "
            "no checksums (later releases write it with _use_new_zipfile_serialization=False). If "
            "you trust it, torch.save(torch.load(old), new) converts it."
        )
    if not head:
        raise source.damage("it is empty", "file-truncated")
    if not LOCAL_HEADER_MARK.startswith(head[:4]):
        raise source.damage("it does not begin as a torch.save file does, and may be none")
    # torch names the archive's folder after the file that it wrote, so a renamed file shows.
    name_length = int.from_bytes(head[_NAME_LENGTH_FIELD], "little")
    first_name = head[LOCAL_HEADER.size :][:name_length].decode("latin-1")
    folder = first_name.partition("/")[0]
    writer = names.writing_rank(f"{folder}.pt")
    expected = names.writing_rank(source.item.key)
    if writer is not None and expected is not None and writer != expected:
        raise source.damage(f"rank {writer} wrote it, as {quoted(folder)}", "item-mismatch")


def _by_directory(source: ItemBytes) -> SavedFile:
    archive = Archive(source)
    if b"constants.pkl" in archive.records:
        raise UnsupportedError(
            f"{source.describe()} is a TorchScript program, and no saved state. Save the state of "
            "torch.jit.load(path), if you trust it."
        )
    record = archive.record(b"data.pkl")
    _require_within_limit(source, record.length)
    root, machine = _unpickled(source, archive.read(b"data.pkl"))
    starts, big_endian = archive.starts(), archive.is_big_endian()
    storages = {}
    for name in _storage_lengths(machine):
        found = archive.storage(name)
        crc = found.crc if archive.has_crcs else None
        storages[name] = Storage(starts[found.name], found.length, crc, big_endian)
    pickled = RecordSpan(starts[record.name], record.length, record.crc)
    return SavedFile(source.item.key, source.length, root, machine.names, pickled, storages)


def _by_walking(source: ItemBytes) -> SavedFile:
    """Read the records one after another. The pickle comes first, and has the storages' lengths."""
    position = 0
    is_cut = False
    big_endian = False
    saved: SavedFile | None = None
    lengths: dict[str, int] = {}
    spans: dict[str, RecordSpan] = {}
    try:
        header = _read(source, position, LOCAL_HEADER.size)
        while header.startswith(LOCAL_HEADER_MARK):
            *_, name_length, extra_length = LOCAL_HEADER.unpack(header)
            whole_name = _read(source, position + len(header), name_length)
            name = whole_name.partition(b"/")[2].decode("utf-8", "replace")
            start = position + len(header) + name_length + extra_length
            stored = name.removeprefix("data/") if name.startswith("data/") else None
            length = lengths[stored] if stored in lengths else _length(source, start)
            crc, position = _descriptor(source, start, length)
            if stored is not None:
                spans[stored] = RecordSpan(start, length, crc)
            elif name == "byteorder":
                big_endian = length == len("big")
            elif name == "data.pkl":
                data = _read(source, start, length)
                if crc and crc32(data) != crc:
                    raise source.damage("its pickle has another CRC-32", "checksum-mismatch")
                root, machine = _unpickled(source, data)
                lengths = _storage_lengths(machine)
                pickled = RecordSpan(start, length, crc)
                saved = SavedFile(source.item.key, source.length, root, machine.names, pickled, {})
            header = _read(source, position, LOCAL_HEADER.size)
        is_cut = header.startswith(DIRECTORY_ENTRY_MARK) and END_MARK not in _tail(source)
    except EOFError:
        is_cut = True
    except LookupError:  # a descriptor is not where it should be
        pass
    if is_cut:
        fault = source.damage(f"it is truncated, after {source.length:,} bytes", "file-truncated")
    else:
        fault = source.damage(f"its zip structure is broken from byte {position:,} on")
    if saved is None:
        raise fault
    saved.fault = fault
    for name, (start, length, crc) in spans.items():
        saved.storages[name] = Storage(start, length, crc if saved.pickle.crc else None, big_endian)
    return saved


def _read(source: ItemBytes, start: int, length: int) -> bytes:
    if start + length > source.length:
        raise EOFError
    return source.read_near_edge(start, length)


def _tail(source: ItemBytes) -> bytes:
    return _read(source, max(0, source.length - _FIRST_READ), min(source.length, _FIRST_READ))


def _length(source: ItemBytes, start: int) -> int:
    """The length of a record that is no storage, which only its descriptor tells.

    The search reads growing blocks, for the first descriptor that gives its distance from `start`.
    """
    at = start
    block = _FIRST_READ
    while at + DESCRIPTOR.size <= source.length:
        _require_within_limit(source, at - start)
        data = _read(source, at, min(block, source.length - at))
        last_whole = len(data) - DESCRIPTOR.size
        found = data.find(DESCRIPTOR_MARK)
        while 0 <= found <= last_whole:
            _, _, stated_length, _ = DESCRIPTOR.unpack_from(data, found)
            length = at + found - start
            if stated_length == length % 2**32:
                return length
            found = data.find(DESCRIPTOR_MARK, found + 1)
        at += last_whole + 1
        block = min(4 * block, 2**24)
    raise EOFError


def _descriptor(source: ItemBytes, start: int, length: int) -> tuple[int, int]:
    """The CRC that follows a record's bytes, and where the next record begins."""
    end = start + length
    if not length and _read(source, end, 4) != DESCRIPTOR_MARK:
        return 0, end
    for form in (DESCRIPTOR, DESCRIPTOR64):
        signature, crc, *sizes = form.unpack(_read(source, end, form.size))
        if signature == DESCRIPTOR_MARK and sizes == [length, length]:
            return crc, end + form.size
    raise LookupError


def _require_within_limit(source: ItemBytes, pickle_bytes: int) -> None:
    if pickle_bytes > limits.METADATA_BYTES:
        raise source.unsupported(
            f"its pickle is past the limit of {byte_size(limits.METADATA_BYTES)}"
        )


def _unpickled(source: ItemBytes, data: bytes) -> tuple[Any, Machine]:
    machine = Machine(data)
    try:
        return machine.run(), machine
    except BadPickle as error:
        raise source.damage(f"its pickle is corrupt: {error}", "metadata-corrupt") from None
    except UnsupportedError as error:
        raise source.unsupported(error) from None


def _storage_lengths(machine: Machine) -> dict[str, int]:
    return dict(filter(None, map(storage_of, machine.persistent_ids)))
