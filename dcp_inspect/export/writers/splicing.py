"""Make a stored object's pickle a part of a larger one, for an export in the torch format.

Its instructions are copied, never run. Only the names of its storages and its memo slots change.
"""

from __future__ import annotations

import pickle
import pickletools
import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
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
    text: str | None = None  # if it pushes short text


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
    renamed: dict[str, str] = {}
    # The last four that put something on the stack: their positions in `parts`, and their text.
    recent: deque[tuple[int, str | None]] = deque(maxlen=4)
    for instruction in _instructions(data):
        if instruction.name == "BINPERSID":
            # A storage's id ends with its name, its device, its size and TUPLE.
            if len(recent) < 4:
                raise ValueError("a storage is named in an unusual way")
            (name_at, name), (device_at, device), *_ = recent
            if name is None or device is None:
                raise ValueError("a storage is named in an unusual way")
            renamed.setdefault(name, str(first_storage + len(renamed)))
            parts[name_at], parts[device_at] = dump(renamed[name]), dump("cpu")
        if instruction.name != "LONG_BINPUT":
            recent.append((len(parts), instruction.text))
        parts.append(instruction.data)
        kinds.add(instruction.name)
    return parts, kinds, renamed


def _instructions(data: bytes) -> Iterator[_CopiedOp]:
    """Without framing, and with explicit memo slots, which the next object simply uses again.

    Short text is spelled out at each use, since a storage's name may share its slot with a value.
    """
    short_texts: dict[int, str] = {}  # by slot
    slots: set[int] = set()
    last_text: str | None = None  # if short text is on top of the stack
    # Each instruction ends where the next begins. The last is STOP, which is left out.
    for (opcode, argument, start), (_, _, end) in pairwise(pickletools.genops(data)):
        name = opcode.name
        if name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            slot = len(slots) if argument is None else int(argument)
            slots.add(slot)
            if last_text is not None:
                short_texts[slot] = last_text
            else:
                short_texts.pop(slot, None)
                yield _CopiedOp("LONG_BINPUT", pickle.LONG_BINPUT + struct.pack("<I", slot))
        elif "BINUNICODE" in name or ("BINGET" in name and argument in short_texts):
            text = str(argument) if "BINUNICODE" in name else short_texts[int(argument or 0)]
            last_text = text if len(text) <= _SHORT_TEXT else None
            yield _CopiedOp("BINUNICODE", dump(text), last_text)
        elif name not in ("PROTO", "FRAME"):
            last_text = None
            yield _CopiedOp(name, data[start:end])
