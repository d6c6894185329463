"""Make a stored object's pickle a part of a larger one. Its instructions are copied, never run."""

from __future__ import annotations

import pickle
import pickletools
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dcp_inspect.errors import UnsupportedError
from dcp_inspect.formats import dtypes
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.formats.pickle.unpickle import BadPickle, Machine
from dcp_inspect.formats.torchzip.archive import Archive
from dcp_inspect.values.objects import object_form
from dcp_inspect.writing.pickling import Pickled, dump

# What torch.load(weights_only=True) accepts in every release from 2.6 on.
_PLAIN_NAMES = frozenset(
    {
        *("collections.OrderedDict", "collections.Counter", "_codecs.encode"),
        *("torch.Size", "torch.device", "torch.storage.UntypedStorage"),
        *(f"torch._utils._rebuild_{kind}" for kind in ("tensor_v2", "tensor_v3", "parameter")),
        *(f"torch.{name}" for name in dtypes.BY_STORAGE_CLASS),
        *(f"torch.{name}" for name in (*dtypes.BY_SAFETENSORS_TAG.values(), "complex128")),
        *(f"{m}.{n}" for m in ("__builtin__", "builtins") for n in ("set", "bytearray", "complex")),
    }
)
_PLAIN_INSTRUCTIONS = frozenset(
    "GLOBAL REDUCE BUILD APPEND APPENDS SETITEM SETITEMS MARK TUPLE TUPLE1 TUPLE2 TUPLE3 NONE "  # noqa: SIM905
    "NEWTRUE NEWFALSE EMPTY_TUPLE EMPTY_LIST EMPTY_DICT BININT BININT1 BININT2 LONG1 BINFLOAT "
    "BINUNICODE BINPERSID BINGET LONG_BINGET LONG_BINPUT".split()
)
_SHORT_TEXT = 24


@dataclass(frozen=True)
class Spliced:
    pickled: Pickled
    storages: dict[str, tuple[int, int]]  # by new name: the start and length in the item
    obstacles: tuple[str, ...]  # what weights_only=True would refuse


class _CopiedOp(NamedTuple):
    name: str
    data: bytes
    text: str | None = None


def splice(source: ItemBytes, first_storage: int) -> Spliced | None:
    """None if the object can only be carried as bytes. Storages are numbered from the one given."""
    form = object_form(source)
    if form in ("json", "legacy"):
        return None
    archive = Archive(source) if form == "archive" else None
    if archive and archive.is_big_endian():
        return None
    data = archive.read(b"data.pkl") if archive else bytes(source.read(0, source.length))
    machine = Machine(data)
    try:
        machine.run()
        # Anything left over would become part of the state dict around it.
        if machine.end != len(data) or machine.outer:
            return None
        parts, kinds, renamed = _rewritten(data, first_storage)
    except BadPickle as error:
        raise source.damage(f"its pickle is corrupt: {error}") from None
    except (UnsupportedError, ValueError):
        return None
    if renamed and archive is None:
        return None
    storages = {}
    for old, new in renamed.items():
        assert archive
        record = archive.record(b"data/" + old.encode("utf-8", "replace"))
        storages[new] = archive.start(record), record.length
    obstacles = sorted(machine.names - _PLAIN_NAMES) or sorted(kinds - _PLAIN_INSTRUCTIONS)
    return Spliced(Pickled(b"".join(parts)), storages, tuple(obstacles))


def _rewritten(data: bytes, first_storage: int) -> tuple[list[bytes], set[str], dict[str, str]]:
    """The instructions, their kinds, and the new name of each storage."""
    parts: list[bytes] = []
    kinds: set[str] = set()
    recent: list[tuple[int, _CopiedOp]] = []
    renamed: dict[str, str] = {}
    for instruction in _instructions(data):
        if instruction.name == "BINPERSID":
            # The id ends with the storage's name, its device, its size and TUPLE.
            if len(recent) < 4 or recent[0][1].text is None or recent[1][1].text is None:
                raise ValueError("a storage is named in an unusual way")
            name = renamed.setdefault(recent[0][1].text, str(first_storage + len(renamed)))
            parts[recent[0][0]], parts[recent[1][0]] = dump(name), dump("cpu")
        if instruction.name != "LONG_BINPUT":
            recent = [*recent[-3:], (len(parts), instruction)]
        parts.append(instruction.data)
        kinds.add(instruction.name)
    return parts, kinds, renamed


def _instructions(data: bytes) -> Iterator[_CopiedOp]:
    """Without framing, and with explicit memo slots, which the next object simply uses again.

    Short text is spelled out at each use, since a storage's name may share its slot with a value.
    """
    short: dict[int, str] = {}
    slots: set[int] = set()
    text: str | None = None
    operations = pickletools.genops(data)
    opcode, argument, start = next(operations)
    for following in operations:
        name, raw = opcode.name, data[start : following[2]]
        if name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            slot = len(slots) if argument is None else int(argument)
            slots.add(slot)
            short.pop(slot, None)
            if text is not None and len(text) <= _SHORT_TEXT:
                short[slot] = text
            else:
                yield _CopiedOp("LONG_BINPUT", pickle.LONG_BINPUT + struct.pack("<I", slot))
        elif "BINUNICODE" in name or ("BINGET" in name and argument in short):
            text = str(argument) if "BINUNICODE" in name else short[int(argument or 0)]
            yield _CopiedOp("BINUNICODE", dump(text), text if len(text) <= _SHORT_TEXT else None)
        elif name not in ("PROTO", "FRAME"):
            text = None
            yield _CopiedOp(name, raw)
        opcode, argument, start = following
