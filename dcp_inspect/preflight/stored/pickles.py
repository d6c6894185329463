"""What `torch.load` would need for each stored item: classes and devices. Nothing is imported."""

from __future__ import annotations

import importlib.util
import io
import os
import pickle
import re
import sys
from _compat_pickle import IMPORT_MAPPING
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

import torch

from dcp_inspect.errors import CheckpointError, DamageError
from dcp_inspect.findings import Finding
from dcp_inspect.formats.index import RAW, Item
from dcp_inspect.formats.item_bytes import is_encoded
from dcp_inspect.formats.pickle.placeholder import Placeholder
from dcp_inspect.formats.pickle.unpickle import STORAGE
from dcp_inspect.formats.torchzip.archive import Archive
from dcp_inspect.formats.torchzip.zip_records import LOCAL_HEADER, LOCAL_HEADER_MARK
from dcp_inspect.holdings.torch_private import unsafe_globals
from dcp_inspect.keys.optimizer_keys import BASE_RATES, PARAMETER_LISTS
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import EXPORT, RESTORE, Contents, Explained, Load, explained
from dcp_inspect.values.objects import ObjectCopy, StoredObject, decode, object_form, unpickled
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, scan
from dcp_inspect.wording import printable, quoted, some

_PICKLE_BYTES = 2**16
_LIST_BYTES = 2**24
_HEAD_BYTES = 2**12
_ZSTD_BLOCK_BYTES = 2**17 + 2**10
_FOREIGN_PATH = "PosixPath" if os.name == "nt" else "WindowsPath"


def _each(load: Load, items: dict[Any, Item], work: Any) -> dict[Any, Any]:
    copies = {name: ObjectCopy(load.reader.located(item)) for name, item in items.items()}
    units = [Unit([StoredObject([copy])], name) for name, copy in copies.items()]
    with scan(work, units, "Looking into items", sum(unit.nbytes for unit in units)) as answers:
        return {unit.detail: answer for unit, answer in answers}


def read_objects(load: Load) -> None:
    """Put into `load` what each object needs that is loaded, and the values that are judged."""
    index, known, plain = load.index, dict[bytes, Contents](), dict[bytes, Any]()
    valued = {load.source[key] for key in load.matched if load.wanted[key].defect("non-string-key")}
    if any("param_groups" in key for key in load.target.entries):
        valued.update(k for k in index.objects if "param_groups" in k or k.endswith(BASE_RATES))
    chosen = {*valued, *map(load.source.__getitem__, load.matched)}
    items = {key: index.items(key)[0] for key in index.objects if key in chosen}

    def look(unit: Unit[StoredObject, str], reading: Reading) -> tuple[Contents, Any] | None:
        source = unit.inputs[0].copies[0].opened(reading)
        if (form := object_form(source)) != "archive":
            return None if form == "legacy" else (Contents(form=form), ())
        archive = Archive(source)
        limit = _LIST_BYTES if PARAMETER_LISTS.search(unit.detail) else _PICKLE_BYTES
        if archive.record(b"data.pkl").length > limit:
            return None
        # An optimizer's flattened options are the same few values, thousands of times.
        if (pickled := archive.read(b"data.pkl")) not in known:
            known[pickled] = _contents(unpickled(source, pickled))
        if unit.detail not in valued or source.length > _LIST_BYTES:
            return known[pickled], ()
        if known[pickled].devices:  # the values of tensors are not in the pickle
            return known[pickled], (decode(source),)
        if pickled not in plain:
            plain[pickled] = decode(source)
        return known[pickled], (plain[pickled],)

    small = {k: i for k, i in items.items() if not is_encoded(i) or i.file_length <= _LIST_BYTES}
    for key, answer in _each(load, small, look).items():
        if isinstance(answer, DamageError):
            load.contents[key] = Contents(damage=answer)
        elif answer and not isinstance(answer, CheckpointError):  # those count as not read
            load.contents[key], values = answer
            if values:
                load.objects[key] = values[0]


def _contents(value: Any) -> Contents:
    classes, devices, seen, pending = set(), set[str](), set(), [value]
    while pending:
        part = pending.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, Placeholder) and part.class_name == STORAGE:
            identity = (part.call_args or (None,))[0]
            devices.update(map(str, identity[3:4]) if type(identity) is tuple else ())
        elif isinstance(part, Placeholder):
            classes.add(part.class_name)
            pending += [part.call_args, part.saved_state, part.contents]
        elif isinstance(part, dict):
            pending += [*part, *part.values()]
        elif isinstance(part, list | tuple | set | frozenset):
            pending += part
    return Contents(unimportable(classes), sorted(devices))


def review_objects(load: Load, keys: Iterable[str]) -> Iterator[Finding]:
    # Without trust, this package's reader hands torch values that it has decoded itself.
    as_stored = load.own_reader is None or load.own_reader.trust
    for key in keys:
        saved, wanted = load.source[key], load.wanted[key]
        contents = load.contents.get(saved, Contents())
        if contents.damage:
            yield CODES.finding("object-unreadable", str(contents.damage), RESTORE, key)
        elif as_stored and contents.form != "archive" and load.target.stock_planner:
            message = (
                f"A planner stored {quoted(key)} in its own form ({contents.form}), which "
                "torch.load refuses."
            )
            fix = (
                "Load with the planner that goes with it. Or leave the key out, and use read(key, "
                "raw=True)."
            )
            yield CODES.finding("format-unloadable", message, fix, key)
        elif as_stored and contents.absent:
            message = (
                f"{quoted(key)} holds {some(contents.absent)}, which this Python cannot import."
            )
            fix = "Install or define that. Or leave the key out, and look at it with read(key)."
            yield CODES.finding("module-missing", message, fix, key)
        elif as_stored and (devices := [d for d in contents.devices if not _is_present(d)]):
            message = (
                f"{quoted(key)} is an object with tensors on {some(devices)}. torch puts them back "
                "there, and this machine has no such device, so the load raises."
            )
            fix = "Leave the key out of the target, and take it from read(key), which uses the CPU."
            yield CODES.finding("device-missing", message, fix, key)
        elif wanted.defect("non-string-key"):
            simple = wanted.form in ("bool", "int", "float", "str", "bytes", "NoneType")
            yield _odd_key(key, simple and repr(load.objects.get(saved, ...)) == repr(wanted.value))


def _is_present(location: str) -> bool:
    kind, _, number = location.partition(":")
    if kind in ("cpu", "meta"):
        return True
    if device_count := getattr(vars(torch).get(kind), "device_count", None):
        return bool(device_count() > (int(number) if number.isdecimal() else 0))
    return f"torch_{kind}" in sys.modules


def _odd_key(key: str, unchanged: bool) -> Finding:
    effect = "It has the saved value already" if unchanged else "It will keep its present value"
    return CODES.finding(
        "non-string-key",
        f"{quoted(key)} is an object under a dict key that is not a string, so torch stores what "
        f"it loads under a new, string key. {effect}.",
        f"Spell the dict keys in {printable(key, 100)} as strings in the target.",
        key,
        severity="info" if unchanged else "error",
    )


def review_tensors(load: Load, keys: Iterable[str]) -> Iterator[Explained]:
    """torch reads tensors with weights_only=True, which refuses most subclasses.

    A subclass makes an item longer, so one look at each length does for a shape and a dtype.
    """
    index, forms = load.index, defaultdict(list)
    plain = [not transforms for transforms in index.transform_sets]
    for key in keys:
        if (tensor := load.tensor(key)) and len(tensor.chunks) and load.wanted[key].chunks:
            row = tensor.first_row
            is_plain = plain[index.transform.item(row)]
            length = index.file_length.item(row) if is_plain else re.sub(r"\d+", "", key)
            forms[tensor.dtype, tensor.shape, length].append(key)
    firsts = {form: index.items(load.source[own[0]])[0] for form, own in forms.items()}
    items = {
        form: item
        for form, item in firsts.items()
        if RAW not in item.transforms and all(item.sizes)
    }
    refused: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for form, answer in _each(load, items, _unsafe_classes).items():
        if isinstance(answer, DamageError):
            yield explained("corrupt-item", str(answer), RESTORE, forms[form][:1])
        elif answer and not isinstance(answer, CheckpointError):
            refused[answer] += forms[form]
    for classes, own in refused.items():
        message = (
            f"{some(own, 3)} was saved as a tensor subclass. torch's reader refuses "
            f"{some(classes)}, as it is no safe global, so the load raises."
        )
        fix = (
            "If you trust it, import it and pass it to torch.serialization.add_safe_globals([...])."
        )
        yield explained(
            "class-refused", message, f"{fix} Or, unless it is quantized: {EXPORT}", own
        )


def _unsafe_classes(unit: Unit[StoredObject, Any], reading: Reading) -> tuple[str, ...]:
    """From the start of the item alone, since its pickle is the archive's first record."""
    source = reading.bytes_of(unit.inputs[0].copies[0].stored)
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


def unimportable(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if "." in name and not _importable(name))


def _importable(name: str) -> bool:
    top, *rest = name.split(".")
    if top in IMPORT_MAPPING:  # pickle's own table of Python 2 names
        return True
    if top == "pathlib" and rest[-1] == _FOREIGN_PATH:
        return False
    if top in sys.modules:
        return _inside(top, getattr(sys.modules[top], "__path__", None), rest)
    spec = importlib.util.find_spec(top) if top.isidentifier() else None
    return spec is not None and _inside(top, spec.submodule_search_locations, rest)


def _inside(module: str, folders: Iterable[str] | None, rest: list[str]) -> bool:
    """What a module defines can be seen only if it is loaded. Otherwise it is taken on trust."""
    for part in rest[:-1]:
        child = f"{module}.{part}"
        if child in sys.modules:
            module, folders = child, getattr(sys.modules[child], "__path__", None)
        elif folders and part.isidentifier() and (spec := PathFinder.find_spec(part, [*folders])):
            module, folders = child, spec.submodule_search_locations
        elif module in sys.modules:
            return part in vars(sys.modules[module])  # a class inside a class
        else:
            return not folders
    loaded = sys.modules.get(module)
    return type(loaded) is not ModuleType or not {rest[-1], "__getattr__"}.isdisjoint(vars(loaded))
